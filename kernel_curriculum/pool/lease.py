"""A caller's temporary use of a worker."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from ..findings.records import Failure
from ..ipc.jobs import CompiledExtension, CompileJob, Job, JobFailure, JobResult
from ..ipc.messages import CompileRequest, DeviceAccess, JobRequest, LockRequest
from .locks import DeviceLock
from .worker_handle import WorkerHandle

# This covers what does not scale with a call's duration, such as loading kernels or starting the profiler.
_MIN_HOLD_SECONDS = 5
_HOLD_MULTIPLIER = 10


def compute_hold_limit(expected_seconds: float) -> float:
    """Return the `max_hold_seconds` of a job whose calls are expected to take `expected_seconds`."""
    return _MIN_HOLD_SECONDS + _HOLD_MULTIPLIER * expected_seconds


@dataclass
class Lease:
    """A worker and the resource limits of the jobs that it runs.

    Attributes:
        memory_limit_bytes: The device memory that a job may allocate. It can be changed between jobs.
        thread_count: The number of CPU threads that a job may use.
        device_lock: The lock that all workers of the device share.
        can_increase_memory: The pool can grant a higher memory limit for a retry.
        shared_bytes: The size of the buffers that the worker shares with another worker.
    """

    worker: WorkerHandle
    memory_limit_bytes: int
    thread_count: int
    device_lock: DeviceLock = field(default_factory=DeviceLock)
    can_increase_memory: bool = False
    shared_bytes: int = 0
    _applied_limit_bytes: int | None = None
    _access: DeviceAccess = "none"
    _is_holding: bool = False
    _remaining_hold_seconds: float = math.inf

    @contextmanager
    def hold_device(self, access: DeviceAccess, max_hold_seconds: float = math.inf) -> Iterator[None]:
        """Hold the device lock across the jobs in the block. In a nested block, the outer arguments apply.

        Args:
            access: The initial access to the device lock. A job can request another access.
            max_hold_seconds: The worker is killed, and its job's status is "timeout", if it holds the lock
                exclusively for longer than this in total, or takes longer than this to pause for another job.
        """
        if self._is_holding:
            yield
            return
        self._is_holding = True
        self.worker.max_hold_seconds = self._remaining_hold_seconds = max_hold_seconds
        try:
            self._set_access(access)
            yield
        finally:
            self._is_holding = False
            self._set_access("none")

    def run_job(
        self,
        job: Job,
        timeout: float,
        *,
        access: DeviceAccess = "none",
        max_hold_seconds: float = math.inf,
        file: IO[bytes] | None = None,
        compile_extension: Callable[[CompileJob], CompiledExtension | JobFailure] | None = None,
    ) -> JobResult:
        """Run `job` on the worker and return its result.

        Args:
            job: The job to run.
            timeout: The time limit in seconds. Waiting for the device or a compiler does not count.
            access: The argument of `hold_device`.
            max_hold_seconds: The argument of `hold_device`.
            file: An open file that the job reads or writes.
            compile_extension: Serves the job's compile requests. If None, such a request counts as a crash.
        """

        def handle_request(request: LockRequest | CompileRequest) -> object:
            if isinstance(request, LockRequest):
                self._set_access(request.access)
                return request
            if compile_extension is None:
                raise EOFError
            # Other workers can use the device while the compiler runs.
            previous_access = self._access
            self._set_access("none")
            compile_result = compile_extension(request.job)
            self._set_access(previous_access)
            return compile_result

        job_request = JobRequest(
            job,
            self.memory_limit_bytes,
            self.thread_count,
            has_file=file is not None,
            can_increase_memory=self.can_increase_memory,
        )
        if self.memory_limit_bytes != self._applied_limit_bytes:
            self.worker.limit_resources(self.memory_limit_bytes, self.shared_bytes)
            self._applied_limit_bytes = self.memory_limit_bytes
        with self.hold_device(access, max_hold_seconds):
            return self.worker.execute_request(job_request, timeout, handle_request, file)

    def _set_access(self, access: DeviceAccess) -> None:
        if self._access == "exclusive":
            self._remaining_hold_seconds = self.worker.hold_deadline - time.monotonic()
        self._access, self.worker.hold_deadline = "none", math.inf
        self.device_lock.set_access(self.worker, access)
        self._access = access
        if access == "exclusive":
            self.worker.hold_deadline = time.monotonic() + self._remaining_hold_seconds


def to_job_failure(result: JobResult) -> JobFailure:
    """Convert a result that is not the job's success type to a failure.

    Untrusted code can make a worker send any message, so a result of an unexpected type counts as a crash.
    """
    if isinstance(result, JobFailure) and result.status != "ok":
        return result
    return JobFailure("crash", Failure("report", f"the worker sent an unexpected {type(result).__name__}"))
