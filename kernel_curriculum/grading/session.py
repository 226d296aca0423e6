"""Runs the jobs of one grading on its two workers, the checker and the runner."""

import math
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import UnionType
from typing import IO, Any, cast

from ..ipc.grading_jobs import (
    CheckerJob,
    CheckResult,
    CloseCheckerJob,
    OpenCheckerJob,
    OpenRunnerJob,
    RunnerJob,
    ServeCallsJob,
    TimeCallsJob,
    TimedCalls,
)
from ..ipc.jobs import CompiledExtension, CompileJob, EmptyResult, JobFailure, JobResult
from ..ipc.messages import DeviceAccess
from ..pool.lease import Lease, compute_hold_limit
from ..pool.worker_pool import Pool
from .attribution import GradingError
from .reference import Reference

# Each worker gets at least this fraction of the pool's memory per worker.
_MIN_MEMORY_FRACTION = 0.4

CompileFunction = Callable[[CompileJob], CompiledExtension | JobFailure]


class JobError(Exception):
    """A worker returned something other than its job's result.

    Attributes:
        worker_index: 0 for the checker, and 1 for the runner.
        has_run_candidate: The worker has run candidate code, so `result` is not trusted.
        has_all_memory: The pool cannot grant the workers more memory.
        condition: The perturbation that was in effect, as a phrase, or None.
    """

    condition: str | None = None

    def __init__(
        self, result: JobResult, worker_index: int, has_run_candidate: bool, has_all_memory: bool
    ) -> None:
        self.result, self.worker_index = result, worker_index
        self.has_run_candidate, self.has_all_memory = has_run_candidate, has_all_memory


class GradingSession:
    """The two leased workers of one grading. Create it with `open_session`.

    Attributes:
        runner_seconds: The part of its timeout that the runner has used.
        job_seconds: The total duration of both workers' jobs, without waits for the device.
    """

    def __init__(
        self,
        leases: tuple[Lease, Lease],
        timeouts: tuple[float, float],
        max_hold_seconds: float,
        compile_extension: CompileFunction,
        has_all_memory: bool,
    ) -> None:
        self._checker, self._runner = leases
        self._checker_timeout, self._runner_timeout = timeouts
        self._max_hold_seconds = max_hold_seconds
        self._compile_extension = compile_extension
        self._has_all_memory = has_all_memory
        self._checker_access: DeviceAccess = "shared"
        self.runner_seconds = self.job_seconds = 0.0

    def open_workers(self, reference: Reference) -> None:
        checker_job = OpenCheckerJob(
            reference.setup, reference.settings, self._has_all_memory, reference.plan.has_gpu_buffers
        )
        runner_job = OpenRunnerJob(reference.setup, self._has_all_memory)
        checker_result, runner_result = self._run_connected_jobs(
            checker_job, runner_job, self._checker_timeout
        )
        for worker_index, result in enumerate((checker_result, runner_result)):
            if not isinstance(result, EmptyResult):
                raise JobError(result, worker_index, False, self._has_all_memory)

    def close_checker(self) -> None:
        """End the checker's session. If this fails, the pool replaces the worker."""
        if self._checker.worker.is_alive:
            self._checker.run_job(CloseCheckerJob(), self._checker_timeout)

    def run_checker_job(self, job: CheckerJob, result_type: type | UnionType) -> Any:
        result = self._checker.run_job(job, self._checker_timeout, access=self._checker_access)
        return self._accept_checker_result(result, result_type)

    def run_runner_job(self, job: RunnerJob, result_type: type) -> Any:
        """Run a job that executes candidate code.

        Raises:
            GradingError: The candidate failed an integrity check, or has no time left.
        """
        result = self._runner.run_job(
            job,
            self._get_remaining_seconds(),
            access="shared",
            max_hold_seconds=self._max_hold_seconds,
            compile_extension=self._compile_extension,
        )
        self.runner_seconds += self._runner.worker.last_job_seconds
        self.job_seconds += self._runner.worker.last_job_seconds
        return self._accept_runner_result(result, result_type)

    @contextmanager
    def hold_device(self, expected_seconds: float) -> Iterator[None]:
        """Give the two workers the device to themselves, for a multiple of `expected_seconds` at most."""
        self._checker_access = "none"
        try:
            with self._runner.hold_device("exclusive", compute_hold_limit(expected_seconds)):
                yield
        finally:
            self._checker_access = "shared"

    def time_calls(self, job: TimeCallsJob, checker_seconds: float) -> TimedCalls | CheckResult:
        """Let the checker time the runner directly, which takes it about `checker_seconds` of its own."""
        timeout = self._get_remaining_seconds() + checker_seconds
        checker_result, runner_result = self._run_connected_jobs(job, ServeCallsJob(), timeout)
        self.runner_seconds += max(0, self._runner.worker.last_job_seconds - checker_seconds)
        timed_calls: TimedCalls | CheckResult = self._accept_checker_result(
            checker_result, TimedCalls | CheckResult
        )
        self._accept_runner_result(runner_result, EmptyResult)
        return timed_calls

    def _run_connected_jobs(
        self, checker_job: CheckerJob, runner_job: RunnerJob, runner_timeout: float
    ) -> tuple[JobResult, JobResult]:
        """Run two jobs at the same time, each with one end of a new socket as its file."""
        checker_socket, runner_socket = socket.socketpair()
        is_serving = isinstance(runner_job, ServeCallsJob)

        def run_job(
            lease: Lease, job: CheckerJob | RunnerJob, connection: socket.socket, **options: Any
        ) -> JobResult:
            try:
                return lease.run_job(job, file=cast("IO[bytes]", connection), **options)
            finally:
                if is_serving:  # This ends the other job, whatever has happened to this one.
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)

        with checker_socket, runner_socket, ThreadPoolExecutor(1) as executor:
            timeout = self._checker_timeout + runner_timeout
            checker_future = executor.submit(
                run_job,
                self._checker,
                checker_job,
                checker_socket,
                timeout=timeout,
                access=self._checker_access,
            )
            runner_result = run_job(
                self._runner,
                runner_job,
                runner_socket,
                timeout=runner_timeout,
                compile_extension=self._compile_extension,
            )
            return checker_future.result(), runner_result

    def _get_remaining_seconds(self) -> float:
        if self.runner_seconds >= self._runner_timeout:
            raise GradingError("timeout", f"no result after {self._runner_timeout:.3g} s")
        return self._runner_timeout - self.runner_seconds

    def _accept_checker_result(self, result: JobResult, result_type: type | UnionType) -> Any:
        if not isinstance(result, result_type):
            raise JobError(result, 0, False, self._has_all_memory)
        self.job_seconds += self._checker.worker.last_job_seconds
        return result

    def _accept_runner_result(self, result: JobResult, result_type: type) -> Any:
        if isinstance(result, CheckResult) and result.mismatch_message:
            raise GradingError("mismatch", result.mismatch_message)
        if not isinstance(result, result_type):
            raise JobError(result, 1, True, self._has_all_memory)
        return result


@contextmanager
def open_session(
    pool: Pool, reference: Reference, timeouts: tuple[float, float], compile_extension: CompileFunction
) -> Iterator[GradingSession]:
    """Lease two workers, and build the reference in the checker.

    Args:
        pool: The pool that provides the workers.
        reference: The task, with the grading's seed.
        timeouts: The time limit of each of the checker's jobs, and that of all of the runner's jobs together.
        compile_extension: Serves the runner's compile requests.
    """
    *estimates, shared_bytes = reference.estimate_memory()
    min_bytes = int(_MIN_MEMORY_FRACTION * pool.memory_per_worker_bytes)
    checker_bytes, runner_bytes = (
        factor * max(estimate, min_bytes)
        for factor, estimate in zip(reference.memory_factors, estimates, strict=True)
    )
    has_all_memory = checker_bytes + runner_bytes + shared_bytes >= pool.max_memory_bytes
    hold_seconds = math.inf if reference.call_seconds is None else compute_hold_limit(reference.call_seconds)
    with pool.lease_worker_pair(
        checker_bytes, runner_bytes, shared_bytes, affinity=hash(reference.setup.code)
    ) as leases:
        for lease in leases:
            lease.can_increase_memory = not has_all_memory
            if has_all_memory:
                is_on_device = pool.device != "cuda" or reference.plan.has_gpu_buffers
                lease.memory_limit_bytes = max(pool.max_memory_bytes - is_on_device * shared_bytes, min_bytes)
        session = GradingSession(leases, timeouts, hold_seconds, compile_extension, has_all_memory)
        error = None
        try:
            session.open_workers(reference)
            yield session
        except (GradingError, JobError) as caught_error:
            error = caught_error  # Raising it through the lease would discard the checker.
        session.close_checker()
    if error:
        raise error
