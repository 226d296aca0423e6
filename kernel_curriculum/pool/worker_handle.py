"""The parent process's handle on one worker."""

import math
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from ..errors import UnavailableError
from ..findings.records import Failure
from ..ipc.channel import Channel, start_countdown
from ..ipc.jobs import VARIANTS_PHASE, AuditJob, JobFailure, JobResult
from ..ipc.messages import (
    PAUSE_BYTE,
    RESUME_BYTE,
    CompileRequest,
    JobRequest,
    JobResponse,
    LockRequest,
    PhaseUpdate,
    WorkerExit,
    WorkerReady,
    WorkerStartupError,
)
from ..ipc.scratch import remove_directory
from .sandbox_policy import LimitPolicy
from .server_process import STARTUP_TIMEOUT_SECONDS, ServerProcess

_MAX_PHASE_NAME_LENGTH = 40
_VARIANTS_TIMEOUT_MULTIPLIER = 5
# Serving a request does not count against the timeout, so the number of requests is limited.
_MAX_REQUESTS_PER_JOB = 1000


class WorkerKilled(JobFailure):
    """The result of a job whose worker received a SIGKILL that kcur did not send, or lost its fork server.

    The usual sender is Linux's OOM killer, but a program can also kill its own process. This is not a member
    of `JobResult`, so a worker cannot send it.
    """


class WorkerHandle:
    """A worker process that executes one job at a time. A crash or a timeout becomes a `JobFailure`.

    Attributes:
        device_info: The environment, free memory and GPU architecture that the worker reported at startup.
        is_asynchronous: The device continues to work while the process is stopped, so a pause waits for it.
        is_alive: False once the worker has been closed.
        needs_restart: A job may have contaminated the process, so it must not be reused.
        has_session: The last job kept state for the next one.
        last_job_seconds: The part of its timeout that the last completed job used.
        max_hold_seconds: The time within which the worker must pause on request, or it is killed.
        hold_deadline: The `time.monotonic()` value at which the worker is killed because it holds the device
            lock exclusively.
    """

    device_info: WorkerReady
    is_asynchronous: bool

    def __init__(
        self,
        server: ServerProcess,
        pid: int,
        job_socket: socket.socket,
        pause_socket: socket.socket,
        scratch_directory: Path,
        limit_policy: LimitPolicy,
    ) -> None:
        self.pid = pid
        self.scratch_directory = scratch_directory
        self.is_alive = True
        self.needs_restart = self.has_session = False
        self.last_job_seconds = 0.0
        self.max_hold_seconds = self.hold_deadline = math.inf
        self._server = server
        self._channel = Channel(job_socket)
        self._pause_socket = pause_socket
        self._pause_socket.setblocking(False)
        for connection in (job_socket, pause_socket):  # Closing a pool does not close its idle workers.
            weakref.finalize(self, connection.close)
        self._limit_policy = limit_policy
        self._unacknowledged_pause_count = 0
        self._pause_request_time: float | None = None
        self._has_ignored_pause = False
        # The total duration of the finished pauses, and the start of the current one. Other threads read
        # both, so they are replaced together.
        self._pause_times: tuple[float, float | None] = 0.0, None

    def wait_until_ready(self) -> None:
        """Receive the worker's first message.

        Raises:
            UnavailableError: The worker cannot apply the sandbox or open the device.
        """
        countdown = start_countdown(STARTUP_TIMEOUT_SECONDS)
        message = self._channel.receive(WorkerReady | WorkerStartupError, countdown)
        if isinstance(message, WorkerStartupError):
            raise UnavailableError(message.message)
        self.device_info = message
        self.is_asynchronous = message.environment.device == "cuda"

    def limit_resources(self, memory_limit_bytes: int, shared_bytes: int) -> None:
        """Set the limits of the following jobs.

        Args:
            memory_limit_bytes: The device memory that the jobs may allocate.
            shared_bytes: The size of the buffers that they share with another worker.
        """
        if not self.is_alive:
            return
        device = self.device_info.environment.device
        with suppress(EOFError):  # The server has exited, which the next job reports.
            limits = self._limit_policy.get_limits(device, memory_limit_bytes + shared_bytes)
            self._server.set_limits(self.pid, limits)
            if device != "cuda" and sys.platform == "linux":
                _limit_data_segment(self.pid, memory_limit_bytes)

    def execute_request(
        self,
        request: JobRequest,
        timeout: float,
        handle_request: Callable[[LockRequest | CompileRequest], object],
        file: IO[bytes] | None = None,
    ) -> JobResult:
        """Send a job to the worker and wait for its result.

        Args:
            request: The job and its resource limits.
            timeout: The number of seconds after which the worker is killed. Pauses do not count. The variants
                of an audit get a longer limit of their own.
            handle_request: Returns the reply to a request that the worker makes during the job. The time that
                it takes does not count against `timeout`.
            file: An open file whose descriptor is passed to the worker.
        """
        phase = PhaseUpdate("start")
        deadline = self._read_clock() + timeout
        can_extend_deadline = isinstance(request.job, AuditJob)
        request_count = 0

        def countdown() -> float:
            return min(deadline - self._read_clock(), self.hold_deadline - time.monotonic())

        def create_failure(cause: str) -> Failure:
            return Failure(phase.name[:_MAX_PHASE_NAME_LENGTH], cause, mode=phase.mode)

        try:
            if not self.is_alive:
                raise EOFError
            self._channel.send(request, countdown)
            if file:
                self._channel.send_descriptor(file.fileno(), countdown)
            while request_count < _MAX_REQUESTS_PER_JOB:
                message = self._channel.receive(
                    PhaseUpdate | LockRequest | CompileRequest | JobResponse, countdown
                )
                if isinstance(message, JobResponse):
                    self.has_session = message.has_session
                    self.needs_restart |= message.needs_restart
                    self.last_job_seconds = timeout - (deadline - self._read_clock())
                    return message.result
                if isinstance(message, PhaseUpdate):
                    phase = message
                    if phase.name == VARIANTS_PHASE and can_extend_deadline:
                        timeout, can_extend_deadline = timeout * _VARIANTS_TIMEOUT_MULTIPLIER, False
                        deadline = self._read_clock() + timeout
                    continue
                request_count += 1
                request_time = self._read_clock()
                reply = handle_request(message)
                deadline += self._read_clock() - request_time
                self._channel.send(reply, countdown)
            self.close()
            return JobFailure("crash", create_failure(f"made more than {request_count:,} requests to kcur"))
        except TimeoutError:
            has_timed_out = deadline <= self._read_clock()
            self.close()
            if has_timed_out:
                return JobFailure("timeout", create_failure(f"no result after {timeout:.3g} s"))
        except EOFError:
            worker_exit = self.close()
            if not self._has_ignored_pause:
                failure = create_failure(_describe_exit(worker_exit))
                return (WorkerKilled if _was_killed(worker_exit) else JobFailure)("crash", failure)
        cause = f"kept the device from other jobs for more than {self.max_hold_seconds:.3g} s"
        return JobFailure("timeout", create_failure(cause))

    def try_pause(self) -> bool:
        """Ask the worker to pause, without blocking, and return whether it has paused or exited."""
        paused_seconds, pause_time = self._pause_times
        if pause_time is not None:
            return True
        if self.is_asynchronous and not (self.device_info.can_pause and self._request_idle_device()):
            return False
        # This also stops the threads that run without the GIL. A compiler in a child process continues.
        self._server.signal_worker(self.pid, signal.SIGSTOP)
        self._pause_times = paused_seconds, time.monotonic()
        return True

    def resume(self) -> None:
        """End a pause, or withdraw the request for one."""
        if self._pause_times[1] is not None:
            self._pause_times = time.monotonic() - self._read_clock(), None
            self._server.signal_worker(self.pid, signal.SIGCONT)
        if self._pause_request_time is not None:
            self._pause_request_time = None
            with suppress(OSError):
                self._pause_socket.send(RESUME_BYTE)

    def close(self) -> WorkerExit | None:
        """Kill the worker and delete its files. Return how it ended, or None if that is unknown."""
        if not self.is_alive:
            return None
        self.is_alive = False
        try:
            return self._server.kill_worker(self.pid)
        finally:
            self._channel.connection.close()
            self._pause_socket.close()
            remove_directory(self.scratch_directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request_idle_device(self) -> bool:
        """Ask the worker to finish its queued kernels and launch no more, and return whether it has."""
        if self._pause_request_time is None:
            self._pause_request_time = time.monotonic()
            self._unacknowledged_pause_count += 1
            with suppress(OSError):
                self._pause_socket.send(PAUSE_BYTE)
        try:
            # A request that was withdrawn before the worker read it is acknowledged too.
            while self._unacknowledged_pause_count and self._pause_socket.recv(1):
                self._unacknowledged_pause_count -= 1
        except BlockingIOError:
            if time.monotonic() > self._pause_request_time + self.max_hold_seconds:
                self._has_ignored_pause = True
                self._server.signal_worker(self.pid, signal.SIGKILL, include_descendants=True)
            return False
        except OSError:  # The worker has exited.
            pass
        return True

    def _read_clock(self) -> float:
        """Return the time in seconds on a clock that stops while the worker is paused."""
        paused_seconds, pause_time = self._pause_times
        return (time.monotonic() if pause_time is None else pause_time) - paused_seconds


def _limit_data_segment(pid: int, limit_bytes: int) -> None:
    """Make a worker's allocations fail beyond `limit_bytes` more than it has now."""
    import psutil

    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        process = psutil.Process(pid)
        hard_limit = process.rlimit(psutil.RLIMIT_DATA)[1]
        soft_limit = limit_bytes + process.memory_info().data
        if hard_limit != psutil.RLIM_INFINITY:
            soft_limit = min(soft_limit, hard_limit)
        process.rlimit(psutil.RLIMIT_DATA, (soft_limit, hard_limit))


def _was_killed(worker_exit: WorkerExit | None) -> bool:
    return worker_exit is None or (worker_exit.exit_code == -signal.SIGKILL and not worker_exit.violation)


def _describe_exit(worker_exit: WorkerExit | None) -> str:
    if worker_exit is None:
        return "the worker's fork server was terminated"
    if worker_exit.violation:
        return f"the program {worker_exit.violation}"
    exit_code = worker_exit.exit_code
    if exit_code >= 0:
        return f"the process exited with code {exit_code}"
    hint = ", which can mean that the host ran out of memory" if exit_code == -signal.SIGKILL else ""
    return f"the process was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"
