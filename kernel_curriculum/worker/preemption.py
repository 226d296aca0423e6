"""The thread that pauses a worker, so that another worker can time its kernels.

Stopping a process does not stop the kernels that it has already launched. This thread therefore holds the
GIL, so that Python code launches no more kernels, waits for the GPU, and only then acknowledges the request.
"""

import ctypes
import operator
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch

from ..findings.records import Device
from ..ipc.messages import PAUSE_BYTE

# Waiting for the GPU would invalidate a CUDA graph that is being captured.
_capture_lock = threading.RLock()


def start_pause_thread(descriptor: int, device: Device) -> bool:
    """Serve the pause requests that arrive on the socket `descriptor`. The device must be open.

    Returns:
        False if the CUDA driver cannot be called directly, so that this worker cannot pause.
    """
    os.set_blocking(descriptor, True)
    libc = ctypes.PyDLL(None)  # Unlike the functions of a CDLL, those of a PyDLL do not release the GIL.
    steps: list[Callable[[], object]] = [
        partial(libc.write, descriptor, PAUSE_BYTE, ctypes.c_size_t(1)),
        partial(libc.read, descriptor, ctypes.create_string_buffer(1), ctypes.c_size_t(1)),
    ]
    if device == "cuda":
        if not (driver_steps := _get_synchronization_steps()):
            return False
        steps = driver_steps + steps
        _lock_graph_captures()
    threading.Thread(target=_serve_pause_requests, args=[descriptor, steps], daemon=True).start()
    return True


def _get_synchronization_steps() -> list[Callable[[], object]]:
    """Return the driver calls with which any thread waits for this thread's context, or [] if they fail."""
    with suppress(OSError, AttributeError):
        driver, cuda_context = ctypes.PyDLL("libcuda.so.1"), ctypes.c_void_p()
        steps: list[Callable[[], object]] = [
            partial(driver.cuCtxSetCurrent, cuda_context),
            driver.cuCtxSynchronize,
            # An operator that had already released the GIL can launch a kernel during the first wait.
            driver.cuCtxSynchronize,
        ]
        # Each call returns 0 on success.
        if not driver.cuCtxGetCurrent(ctypes.byref(cuda_context)) and not any(map(operator.call, steps)):
            return steps
    return []


def _serve_pause_requests(descriptor: int, steps: list[Callable[[], object]]) -> None:
    while request := os.read(descriptor, 1):
        if request == PAUSE_BYTE:
            with _capture_lock:
                # No bytecode runs between these calls, so the interpreter cannot switch to another thread.
                list(map(operator.call, steps))


def _lock_graph_captures() -> None:
    """Make `torch.cuda.CUDAGraph` hold `_capture_lock` from the start of a capture to its end."""
    graph_class: Any = torch.cuda.CUDAGraph
    begin_capture, end_capture = graph_class.capture_begin, graph_class.capture_end

    @wraps(begin_capture)
    def begin_locked_capture(*args: Any, **kwargs: Any) -> None:
        with _capture_lock:
            begin_capture(*args, **kwargs)
            _capture_lock.acquire()

    @wraps(end_capture)
    def end_locked_capture(*args: Any, **kwargs: Any) -> None:
        try:
            end_capture(*args, **kwargs)
        finally:
            _capture_lock.release()

    graph_class.capture_begin, graph_class.capture_end = begin_locked_capture, end_locked_capture
