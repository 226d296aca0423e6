"""The utilization and memory use of the first GPU, as NVML reports them."""

import os
import threading
from contextlib import contextmanager

import pynvml

_SAMPLE_INTERVAL_SECONDS = 0.1


def _get_gpu_handle():
    pynvml.nvmlInit()
    gpu = os.environ["CUDA_VISIBLE_DEVICES"]
    return (
        pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        if gpu.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(gpu)
    )


def get_used_gpu_bytes():
    return pynvml.nvmlDeviceGetMemoryInfo(_get_gpu_handle()).used


@contextmanager
def sample_gpu_utilization(device):
    """Yield a list that receives samples of the fraction of time in which a kernel ran, if on a GPU."""
    samples, stop_event = [], threading.Event()

    def append_samples():
        handle = _get_gpu_handle()
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            samples.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)

    if device == "cuda":
        threading.Thread(target=append_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()
