"""Measurement of the energy per call with NVML's energy counter."""

import time
from collections.abc import Callable

import torch

from ...ipc.grading_jobs import EnergyMeasurement

_WARM_UP_SECONDS = 0.2
_IDLE_SECONDS = 0.5
_BUSY_SECONDS = 1.5
_BATCH_US = 5_000
_COUNTER_TIMEOUT_SECONDS = 2


def measure_energy(function: Callable[[], object], call_duration_us: float) -> EnergyMeasurement | None:
    """Measure consecutive calls with a warm cache. Return None if the GPU has no counter, as before Volta."""
    import pynvml

    calls_per_batch = max(1, int(_BATCH_US / max(call_duration_us, 1)))

    def run_batch() -> int:
        for _ in range(calls_per_batch):
            function()
        torch.cuda.synchronize()
        return calls_per_batch

    def sleep_briefly() -> int:
        time.sleep(0.002)
        return 0

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")

        def read_joules() -> float:
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1000

        idle_joules, idle_seconds, _ = _measure_interval(read_joules, sleep_briefly, _IDLE_SECONDS)
        joules, seconds, call_count = _measure_interval(read_joules, run_batch, _BUSY_SECONDS)
    except pynvml.NVMLError:
        return None
    idle_watts = idle_joules / idle_seconds
    return EnergyMeasurement(
        joules_per_call=joules / call_count,
        above_idle_joules_per_call=(joules - idle_watts * seconds) / call_count,
        idle_watts=round(idle_watts, 1),
        calls=call_count,
    )


def _measure_interval(
    read_joules: Callable[[], float], run_workload: Callable[[], int], min_seconds: float
) -> tuple[float, float, int]:
    """Repeat a workload between two updates of the energy counter, which updates ten times per second.

    Args:
        read_joules: Returns the counter's value.
        run_workload: Runs the workload once, and returns the number of calls that it made.
        min_seconds: The minimum length of the interval.

    Returns:
        The interval's joules, seconds and number of calls.
    """

    def run_until_update(earliest_end: float) -> tuple[float, float, int]:
        call_count = 0
        while time.perf_counter() < earliest_end:
            call_count += run_workload()
        previous_joules = read_joules()
        while True:
            call_count += run_workload()
            joules = read_joules()
            if joules != previous_joules or time.perf_counter() > earliest_end + _COUNTER_TIMEOUT_SECONDS:
                return joules, time.perf_counter(), call_count

    # The warm-up lets the power draw stabilize.
    start_joules, start_time, _ = run_until_update(time.perf_counter() + _WARM_UP_SECONDS)
    end_joules, end_time, call_count = run_until_update(start_time + min_seconds)
    return end_joules - start_joules, end_time - start_time, call_count
