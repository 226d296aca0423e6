"""Helpers that run small programs on a pool, and inspect the processes that the pool started."""

import time
from contextlib import suppress

import psutil

from kernel_curriculum.ipc.jobs import TimingJob
from tests.support import make_program

IMPORTS = "import ctypes, mmap, os, resource, signal, subprocess, tempfile, threading, time\n"


def make_job(preamble="", forward="return x * 3"):
    """Return a job that runs `preamble` unlocked, and `forward` once in shared mode and then exclusively."""
    return TimingJob(make_program(forward, preamble=IMPORTS + preamble), 0, "train", compile=False)


def run_job(pool, job, timeout=60, **options):
    with pool.lease_worker(new_process=True) as lease:
        return lease.run_job(job, timeout, **options)


def wait_until(get_value, timeout=30):
    """Return the first true result of `get_value`."""
    deadline = time.monotonic() + timeout
    while not (value := get_value()):
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.01)
    return value


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
