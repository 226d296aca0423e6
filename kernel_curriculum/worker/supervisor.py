"""Enforcement of the workers' resource limits, and the termination of their processes.

An unprivileged process cannot rely on a cgroup, and rlimits apply to one process or to all processes of a
user, so the fork server samples the usage instead. A worker's descendants are the members of its process
group, which the sandbox does not let them leave.
"""

import os
import re
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import psutil

from ..ipc.messages import ResourceLimits, WorkerExit
from ..ipc.scratch import BLOCK_BYTES, measure_directory

POLL_INTERVAL_SECONDS = 0.01
"""The interval at which `Supervisor.check_workers` must be called. Most calls read only one counter."""
_CHECK_INTERVAL_SECONDS = 0.1
# A fork bomb grows too fast for that interval, so this many new threads on the host cause a check at once.
_THREAD_COUNT_JUMP = 128
# Files are more expensive to measure than processes, and they cannot grow exponentially.
_FILE_CHECK_INTERVAL_SECONDS = 0.3
_FILE_CHECK_INTERVAL_PER_DURATION = 5
_REAP_INTERVAL_SECONDS = 0.005
_STATUS_FIELD_PATTERN = re.compile(rb"^(RssAnon|RssShmem|VmSwap|Threads):\s*(\d+)", re.M)


@dataclass
class _Worker:
    """A worker's limits and latest measurements.

    Attributes:
        limits: None until the worker's first job.
        unnamed_file_bytes: The size of the open files that count as host memory.
        was_over_memory_limit: The previous sample exceeded `limits.host_memory_bytes`.
    """

    directory: Path
    limits: ResourceLimits | None = None
    unnamed_file_bytes: int = 0
    was_over_memory_limit: bool = False
    next_file_check_time: float = 0
    violation: str | None = None
    exit_code: int | None = None


class Supervisor:
    """The workers of this process. A worker's pid stays reserved until `reap_worker` reports its exit."""

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._next_check_time = self._max_host_thread_count = 0.0
        if sys.platform == "linux":
            import pyprctl

            # Orphans then become children of this process, which can wait until they have exited.
            pyprctl.set_child_subreaper(True)

    def add_worker(self, pid: int, directory: Path) -> None:
        self._workers[pid] = _Worker(directory.resolve())

    def set_limits(self, pid: int, limits: ResourceLimits) -> None:
        self._workers[pid].limits = limits

    def check_workers(self) -> None:
        """Kill the process group of each worker that has exited or exceeds a limit."""
        if sys.platform != "linux":
            return
        host_thread_count = _count_host_threads()
        if time.monotonic() < self._next_check_time and host_thread_count < self._max_host_thread_count:
            return
        self._next_check_time = time.monotonic() + _CHECK_INTERVAL_SECONDS
        self._max_host_thread_count = host_thread_count + _THREAD_COUNT_JUMP
        pids_by_group = _list_process_groups()
        for pid, worker in self._workers.items():
            # A surviving child would keep the worker's socket open, so the parent would not notice the exit.
            has_exited = worker.exit_code is not None or os.waitid(
                os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
            )
            if worker.limits and not has_exited and not worker.violation:
                worker.violation = _find_violation(worker, worker.limits, pids_by_group[pid])
            if has_exited or worker.violation:
                _kill_process_group(pid)

    def reap_worker(self, pid: int) -> WorkerExit | None:
        """Kill a worker and its descendants. Return None until all of them have exited."""
        worker = self._workers[pid]
        _kill_process_group(pid)
        with suppress(ChildProcessError):
            while True:
                exited_pid, wait_status = os.waitpid(-pid, os.WNOHANG)
                if not exited_pid:
                    return None
                if exited_pid == pid:
                    worker.exit_code = os.waitstatus_to_exitcode(wait_status)
        del self._workers[pid]
        return WorkerExit(worker.exit_code or 0, worker.violation)

    def reap_all_workers(self) -> None:
        while self._workers:
            for pid in list(self._workers):
                self.reap_worker(pid)
            time.sleep(_REAP_INTERVAL_SECONDS)


def _kill_process_group(group_id: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal.SIGKILL)


def _count_host_threads() -> int:
    """Return the total of the fourth field of /proc/loadavg, which is "runnable/total"."""
    return int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[2])


def _list_process_groups() -> dict[int, list[int]]:
    pids_by_group = defaultdict(list)
    for pid in psutil.pids():
        with suppress(OSError):
            pids_by_group[os.getpgid(pid)].append(pid)
    return pids_by_group


def _find_violation(worker: _Worker, limits: ResourceLimits, pids: list[int]) -> str | None:
    """Measure a worker whose processes are `pids`, and describe the first limit that it exceeds."""
    if len(pids) > limits.process_count:
        return f"exceeded the limit of {limits.process_count:,} processes"
    totals = _sum_status_fields(pids)
    if totals["Threads"] > limits.thread_count:
        return f"exceeded the limit of {limits.thread_count:,} threads"
    if (start_time := time.monotonic()) >= worker.next_file_check_time:
        if violation := _find_file_violation(worker, limits, pids):
            return violation
        # A worker with many files must not take all of this process's time.
        interval = _FILE_CHECK_INTERVAL_PER_DURATION * (time.monotonic() - start_time)
        worker.next_file_check_time = time.monotonic() + max(interval, _FILE_CHECK_INTERVAL_SECONDS)
    # A file that is both open and mapped is part of both measurements.
    shared_bytes = max(1024 * totals["RssShmem"], worker.unnamed_file_bytes)
    memory_bytes = 1024 * (totals["RssAnon"] + totals["VmSwap"]) + shared_bytes
    # Between `vfork` and `exec`, a child reports its parent's memory. Two samples exclude that moment.
    is_repeated = worker.was_over_memory_limit
    worker.was_over_memory_limit = memory_bytes > limits.host_memory_bytes
    if worker.was_over_memory_limit and is_repeated:
        return f"exceeded the limit of {limits.host_memory_bytes / 2**20:,.0f} MiB of host memory"
    return None


def _sum_status_fields(pids: list[int]) -> Counter[str]:
    """Return the sum of each field of /proc/PID/status that has a limit. Sizes are in KiB."""
    totals: Counter[str] = Counter()
    for pid in pids:
        with suppress(OSError):  # The process has exited.
            for name, value in _STATUS_FIELD_PATTERN.findall(Path(f"/proc/{pid}/status").read_bytes()):
                totals[name.decode()] += int(value)
    return totals


def _find_file_violation(worker: _Worker, limits: ResourceLimits, pids: list[int]) -> str | None:
    """Describe the limit that a worker's files exceed, and update its `unnamed_file_bytes`."""
    try:
        disk_bytes, file_count = measure_directory(worker.directory, limits.file_count)
    except OSError as error:
        return f"created a directory whose size cannot be measured ({error.strerror})"
    worker.unnamed_file_bytes = 0
    seen_inodes = set()
    for link in islice(_iter_descriptor_links(pids), limits.file_count + 1):
        file_count += 1
        with suppress(OSError):  # The file has been closed.
            if (status := link.stat()).st_nlink or (inode := (status.st_dev, status.st_ino)) in seen_inodes:
                continue
            seen_inodes.add(inode)
            if Path(link).readlink().is_relative_to(worker.directory):
                disk_bytes += status.st_blocks * BLOCK_BYTES
            else:
                worker.unnamed_file_bytes += status.st_blocks * BLOCK_BYTES
    if file_count > limits.file_count:
        return f"exceeded the limit of {limits.file_count:,} files"
    if disk_bytes > limits.disk_bytes:
        return f"exceeded the limit of {limits.disk_bytes / 2**20:,.0f} MiB of disk space"
    return None


def _iter_descriptor_links(pids: list[int]) -> Iterator[os.DirEntry[str]]:
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            yield from links
