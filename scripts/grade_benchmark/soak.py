"""Grades correct and faulty candidates while workers are killed, and checks that no resource grows."""

import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import kernel_curriculum
from kernel_curriculum.ipc.scratch import measure_directory

from .gpu_monitor import get_used_gpu_bytes
from .workloads import make_candidate

_ROUND_COUNT = 5
_TIMEOUT_SECONDS = 8
_SETTLE_SECONDS = 4
_CORRECT_FRACTION = 0.6
_KILL_INTERVAL_SECONDS = 5
_FORK_SERVER_KILL_FRACTION = 0.05
_MIB = 2**20

_TASK_TEMPLATE = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {expression}

def get_inputs():
    return [torch.randn(256, 256)]
"""
_TASK_CODES = [
    _TASK_TEMPLATE.format(expression=expression)
    for expression in ("3 * x.tanh()", "x.softmax(1) * 256", "x.cumsum(1)")
]
_FAULT_TEMPLATE = """
import ctypes, itertools, os, signal, subprocess, time

calls = itertools.count()

class ModelNew(Model):
    def forward(self, x):
        call_index = next(calls)
        {statement}
        return super().forward(x)
"""
# A statement in `forward`, and the outcome that it causes.
_FAULTS = {
    "wrong output": ("x = x.flip(1) + 1", "mismatch"),
    "exception": ("1 / 0", "runtime-error"),
    "segmentation fault": ("ctypes.string_at(0)", "runtime-error"),
    "exit": ("os._exit(0)", "runtime-error"),
    "kills itself": ("os.kill(os.getpid(), signal.SIGKILL)", "runtime-error"),
    "hang": ("time.sleep(3600)", "timeout"),
    "late hang": ("time.sleep(3600 * (call_index == 6))", "timeout"),
    "hang with the GIL": ("ctypes.PyDLL(None).sleep(3600)", "timeout"),
    "out of memory": ("x.new_empty(2**40)", "runtime-error"),
    "too many processes": (
        "[subprocess.Popen(['sleep', '60']) for _ in range(200)][0].wait()",
        "runtime-error",
    ),
    "orphan": ("call_index or os.system('sleep 3600 &')", "passed"),
    "nested directories": ("call_index or [(os.mkdir('d'), os.chdir('d')) for _ in range(1200)]", "passed"),
}
_GPU_FAULTS = {
    "illegal memory access": (
        "x.new_empty(0).set_(torch._C._construct_storage_from_data_pointer(4096, x.device, 4096)).fill_(1)",
        "runtime-error",
    ),
    "kernel that hangs": ("torch.cuda._sleep(2**60)", "timeout"),
}
# How much each measurement may exceed its maximum in the first two rounds. The number of reusable workers,
# and what their allocators cache, depend on which workers were killed last.
_ALLOWED_GROWTH = {"parent MiB": 32, "worker MiB": 1024, "disk MiB": 16, "GPU MiB": 8192}


def run_soak(device, candidate_count, rng):
    """Print the outcomes and the resource use after each round, and return whether both were as expected."""
    faults = _FAULTS | (_GPU_FAULTS if device == "cuda" else {})
    correct_workloads = ["torch", "triton"] if device == "cuda" else ["torch"]
    outcome_counts, unexpected_count, usages = Counter(), 0, []

    def make_case():
        task_code = rng.choice(_TASK_CODES)
        if rng.random() < _CORRECT_FRACTION:
            name = rng.choice(correct_workloads)
            return name, task_code, make_candidate(task_code, name, device), "passed"
        statement, expected_outcome = faults[name := rng.choice(list(faults))]
        return name, task_code, task_code + _FAULT_TEMPLATE.format(statement=statement), expected_outcome

    with (
        kernel_curriculum.Grader(device, timeout=_TIMEOUT_SECONDS) as grader,
        ThreadPoolExecutor(grader.capacity) as executor,
    ):
        for _ in range(_ROUND_COUNT):
            cases = [make_case() for _ in range(candidate_count // _ROUND_COUNT)]
            with _kill_processes(rng) as kill_counts:
                grades = list(executor.map(lambda case: grader.grade(*case[1:3]), cases))
            for (name, _, _, expected_outcome), grade in zip(cases, grades, strict=True):
                outcome_counts[name, grade.outcome] += 1
                if grade.outcome != expected_outcome:
                    unexpected_count += 1
                    print(f"unexpected outcome of {name!r}: {grade.outcome}: {grade.error}")
            # This replaces the workers that were killed, so that every round ends in the same state.
            correct_code = make_candidate(_TASK_CODES[0], "torch", device)
            list(
                executor.map(
                    lambda code: grader.grade(_TASK_CODES[0], code), [correct_code] * grader.capacity
                )
            )
            time.sleep(_SETTLE_SECONDS)
            usages.append(_measure_usage(device))
            print(f"killed {dict(kill_counts)}; {usages[-1]}", flush=True)
        allowed_growth = _ALLOWED_GROWTH | {"processes": grader.capacity, "descriptors": 2 * grader.capacity}
    for (name, outcome), count in sorted(outcome_counts.items()):
        print(f"{count:5} {name}: {outcome}")
    grown_names = [
        name
        for name, value in usages[-1].items()
        if value > max(usage[name] for usage in usages[:2]) + allowed_growth[name]
    ]
    print(f"unexpected outcomes: {unexpected_count}; resources that grew: {', '.join(grown_names) or 'none'}")
    return not unexpected_count and not grown_names


@contextmanager
def _kill_processes(rng):
    """Kill one of this process's workers, or its fork server, at intervals. Yield the counts of both."""
    kill_counts, stop_event = Counter(), threading.Event()

    def kill_periodically():
        while not stop_event.wait(_KILL_INTERVAL_SECONDS):
            with suppress(psutil.NoSuchProcess, IndexError):
                fork_server = rng.choice(psutil.Process().children())
                is_server_target = rng.random() < _FORK_SERVER_KILL_FRACTION
                (fork_server if is_server_target else rng.choice(fork_server.children())).kill()
                kill_counts["fork servers" if is_server_target else "workers"] += 1

    thread = threading.Thread(target=kill_periodically)
    thread.start()
    try:
        yield kill_counts
    finally:
        stop_event.set()
        thread.join()


def _measure_usage(device):
    parent = psutil.Process()
    # A process that lost its fork server is no longer a descendant, but it still has its environment.
    processes = [
        process
        for process in psutil.process_iter(["environ", "memory_info"])
        if (process.info["environ"] or {}).get("TMPDIR", "").startswith(tempfile.gettempdir() + "/")
    ]
    return {
        "processes": len(processes),
        "descriptors": parent.num_fds(),
        "parent MiB": parent.memory_info().rss // _MIB,
        "worker MiB": max(process.info["memory_info"].rss for process in processes) // _MIB,
        "disk MiB": measure_directory(Path(tempfile.gettempdir()), 10**6).byte_count // _MIB,
        "GPU MiB": get_used_gpu_bytes() // _MIB if device == "cuda" else 0,
    }
