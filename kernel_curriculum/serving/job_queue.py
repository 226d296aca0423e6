"""The server's queue of gradings and its stored results. All methods are called on the event loop."""

import asyncio
import hashlib
import json
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..errors import KcurError, UnavailableError
from ..grading.protocol import COMPILED_BACKEND, EvaluationRequest, build_result
from ..grading.results import Grade

MAX_STORED_BYTES = 64 * 2**20
_JOB_OVERHEAD_BYTES = 2048

_logger = logging.getLogger(__name__)


class QueueFullError(UnavailableError):
    """The number of unfinished jobs is at the limit."""


class ShutdownError(UnavailableError):
    """The server is stopping."""

    def __init__(self) -> None:
        super().__init__("The server is stopping. Send the request again when it has restarted.")


@dataclass(eq=False)
class Job:
    """One grading, which all requests with the same id and content share.

    Attributes:
        task_id: The client's id.
        content_hash: The hash of the request's fields that affect the grade.
        use_compiled_baseline: The request asked for the speedup over `torch.compile`.
        is_running: The job has left the queue.
        finished: Set when the job is graded, cancelled or interrupted.
        grade: The result, if the job was graded.
        interrupted: The server stopped before the job was graded.
        stored_bytes: The size that counts against the limit for stored results.
    """

    task_id: str
    content_hash: bytes
    use_compiled_baseline: bool
    is_running: bool = False
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    grade: Grade | None = None
    interrupted: bool = False
    stored_bytes: int = 0

    def get_result(self, include_grade: bool = False) -> dict[str, Any]:
        """Return the result of a finished job in KernelGYM's format."""
        return build_result(
            self.task_id,
            self.grade,
            use_compiled_baseline=self.use_compiled_baseline,
            include_grade=include_grade,
        )


class JobQueue:
    """Runs gradings in threads, in the order of submission and independently of the clients' connections.

    Args:
        grade_request: Grades one request.
        thread_count: The number of concurrent gradings.
        max_queue: The maximum number of unfinished jobs.
        max_stored_bytes: The total size of the stored results. The oldest results are evicted first.

    Attributes:
        max_queue: The maximum number of unfinished jobs.
        outcome_counts: The number of gradings with each outcome.
        is_stopping: `stop` was called.
    """

    def __init__(
        self,
        grade_request: Callable[[EvaluationRequest], Grade],
        thread_count: int,
        max_queue: int,
        max_stored_bytes: int = MAX_STORED_BYTES,
    ) -> None:
        self._grade_request = grade_request
        self._executor = ThreadPoolExecutor(thread_count, thread_name_prefix="kcur-serve")
        self._thread_slots = asyncio.Semaphore(thread_count)
        self.max_queue = max_queue
        self._max_stored_bytes = max_stored_bytes
        self._stored_bytes = 0
        self._unfinished_jobs: dict[Job, asyncio.Task[None]] = {}
        self._jobs_by_id: dict[str, Job] = {}
        self._stored_jobs: OrderedDict[str, Job] = OrderedDict()
        self.outcome_counts: Counter[str] = Counter()
        self.is_stopping = False

    def get_job(self, task_id: str) -> Job | None:
        """Return the latest job with this id, unless it was evicted or the environment failed."""
        return self._jobs_by_id.get(task_id)

    def submit_request(self, request: EvaluationRequest) -> Job:
        """Return the existing job with the same id and content, or queue a new job that takes over the id.

        Raises:
            QueueFullError: A new job is needed, and the queue is full.
            ShutdownError: A new job is needed, and the server is stopping.
        """
        use_compiled_baseline = request.reference_backend == COMPILED_BACKEND
        content = [request.reference_code, request.kernel_code, request.entry_point, request.timeout]
        content_hash = hashlib.sha256(json.dumps([*content, use_compiled_baseline]).encode()).digest()
        job = self._jobs_by_id.get(request.task_id)
        is_reusable = job and (not job.finished.is_set() or (job.grade and not request.force_refresh))
        if job and is_reusable and job.content_hash == content_hash:
            return job
        # This comes first so that a client that polls after a rejection cannot read the old result.
        self._remove_id(request.task_id)
        if self.is_stopping:
            raise ShutdownError
        if len(self._unfinished_jobs) >= self.max_queue:
            raise QueueFullError(f"The queue is full, with {self.max_queue:,} requests. Retry later.")
        job = self._jobs_by_id[request.task_id] = Job(request.task_id, content_hash, use_compiled_baseline)
        task = self._unfinished_jobs[job] = asyncio.create_task(self._run_job(job, request))
        task.add_done_callback(lambda _: self._unfinished_jobs.pop(job))
        return job

    def cancel_job(self, job: Job) -> None:
        """Finish a job without a grade. A running candidate continues, but its grade is discarded."""
        if not job.is_running:
            self._unfinished_jobs[job].cancel()
        self._finish_job(job, None)

    async def stop(self, grace_period: float) -> None:
        """Interrupt the pending jobs, and those that are still running after `grace_period` seconds."""
        self.is_stopping = True
        self.interrupt_jobs(include_running=False)
        if self._unfinished_jobs:
            await asyncio.wait(self._unfinished_jobs.values(), timeout=grace_period)
        self.interrupt_jobs()
        self._executor.shutdown(wait=False)

    def interrupt_jobs(self, include_running: bool = True) -> None:
        """Finish the unfinished jobs, so that their clients retry."""
        for job, task in self._unfinished_jobs.items():
            if include_running or not job.is_running:
                task.cancel()
                self._finish_job(job, None, interrupted=True)

    async def _run_job(self, job: Job, request: EvaluationRequest) -> None:
        # Jobs wait here instead of in the executor's queue, which would retain a cancelled job's code.
        async with self._thread_slots:
            job.is_running = True
            try:
                grade = await asyncio.wrap_future(self._executor.submit(self._grade_request, request))
            except Exception as error:
                if not isinstance(error, KcurError):
                    _logger.exception("Grading the request %r raised an exception.", job.task_id)
                grade = Grade(outcome="infra-error", error=str(error) or repr(error))
        if grade.outcome == "infra-error":
            _logger.warning("The request %r could not be graded: %r", job.task_id, grade.error)
        self.outcome_counts[grade.outcome] += 1
        self._finish_job(job, grade)

    def _finish_job(self, job: Job, grade: Grade | None, *, interrupted: bool = False) -> None:
        if job.finished.is_set():
            return
        job.grade, job.interrupted = grade, interrupted
        job.finished.set()
        if self._jobs_by_id.get(job.task_id) is not job:
            return
        if interrupted or (grade and grade.outcome == "infra-error"):
            self._remove_id(job.task_id)
            return
        job.stored_bytes = _JOB_OVERHEAD_BYTES + len(job.task_id) + len(msgspec.json.encode(grade))
        self._stored_jobs[job.task_id] = job
        self._stored_bytes += job.stored_bytes
        while self._stored_bytes > self._max_stored_bytes:
            self._remove_id(next(iter(self._stored_jobs)))

    def _remove_id(self, task_id: str) -> None:
        self._jobs_by_id.pop(task_id, None)
        if job := self._stored_jobs.pop(task_id, None):
            self._stored_bytes -= job.stored_bytes
