"""Runs audit and timing jobs on this machine, and retries each failure that an optimization could cause."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ..findings.records import Environment, Failure
from ..ipc.jobs import VARIANTS_PHASE, AuditJob, InsufficientMemory, JobFailure, JobResult, TimingJob
from ..ipc.messages import DeviceAccess
from ..pool.dispatcher import Dispatcher
from ..pool.worker_pool import GIB, Pool, is_out_of_memory
from ..tasks.syntax import find_slow_imports

_IMPORT_BATCH_SIZE = 16
# A model that creates more than this on the host takes seconds to construct.
_SLOW_INIT_HOST_BYTES = GIB // 2


class Attempt(Struct, frozen=True):
    """A job and the conditions under which it runs.

    Attributes:
        timeout: The time limit in seconds.
        memory_bytes: The requested memory limit, or 0 for the pool's default.
        isolated: Run in a new process, and generate the inputs on the host.
        exclusive: Run in a new process with the entire device.
        has_slow_init: Constructing the model takes seconds on the host.
    """

    job: AuditJob | TimingJob
    timeout: float
    memory_bytes: int = 0
    isolated: bool = False
    exclusive: bool = False
    has_slow_init: bool = False

    @property
    def priority(self) -> float:
        """The position in the queue. Lower values start first."""
        if self.exclusive:
            return math.inf
        if self.has_slow_init:
            return -1  # Its time on the host then overlaps with the other jobs.
        # Consecutive jobs then need similar amounts of memory, so workers can keep their cached memory.
        return self.memory_bytes

    def run_job(self, pool: Pool, access: DeviceAccess = "none") -> JobResult:
        """Run the job once, with `access` as its initial access to the device lock."""
        job = replace(self.job, host_inputs=self.isolated and pool.device != "meta")
        if isinstance(job, AuditJob):
            job = replace(job, estimate_memory=not (self.memory_bytes or self.exclusive))
        with pool.lease_worker(
            self.memory_bytes, new_process=self.isolated, exclusive=self.exclusive
        ) as lease:
            result = lease.run_job(job, self.timeout, access=access)
        # A GPU may fit more than its pool when the job runs alone. A host would swap or be killed instead.
        if (
            pool.device == "cpu"
            and isinstance(result, InsufficientMemory)
            and result.required_bytes > pool.max_memory_bytes
        ):
            required, available = (
                f"{size / GIB:,.1f} GiB" for size in (result.required_bytes, pool.max_memory_bytes)
            )
            message = f"needs about {required} of memory, and {available} is available"
            return JobFailure("skipped", Failure("start", message))
        return result

    def plan_retry(self, result: JobResult, pool: Pool) -> "Attempt | None":
        """Return the attempt that follows `result`, or None if `result` is final."""
        if is_out_of_memory(result) and not self.exclusive:
            memory_bytes = pool.escalate_memory_limit(self.memory_bytes, result)
            if memory_bytes is None:
                return replace(self, exclusive=True)
            has_slow_init = (
                isinstance(result, InsufficientMemory) and result.host_bytes > _SLOW_INIT_HOST_BYTES
            )
            return replace(self, memory_bytes=memory_bytes, has_slow_init=self.has_slow_init or has_slow_init)
        status = result.status if isinstance(result, JobFailure) else None
        if status in ("timeout", "crash") and not self.exclusive:
            return replace(self, exclusive=True)
        is_variant_failure = isinstance(result, JobFailure) and result.failure.phase == VARIANTS_PHASE
        if is_variant_failure and isinstance(self.job, AuditJob) and self.job.run_variants:
            return replace(self, job=replace(self.job, run_variants=False))
        if status == "error" and not self.isolated and pool.device != "meta":
            return replace(self, isolated=True)
        return None


class ProgramResult(Struct, frozen=True):
    """The result of a program's last attempt, and the environment in which that attempt ran."""

    code: str
    result: JobResult
    environment: Environment


class Runner(Protocol):
    """Runs attempts on the devices of this machine or of a cluster."""

    @property
    def environments(self) -> Sequence[Environment]: ...

    def run_attempts(
        self, attempts: Sequence[Attempt], required_environment: Environment | None = None
    ) -> Iterator[ProgramResult]:
        """Run and retry `attempts`, and yield one result per program in order of completion.

        Args:
            attempts: The first attempt of each program.
            required_environment: Use only devices with this environment. If None, use all devices.
        """


class LocalRunner:
    """The `Runner` for the pools of this machine."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._pools = pools
        self.environments = [pool.environment for pool in pools]

    def run_attempts(
        self, attempts: Sequence[Attempt], required_environment: Environment | None = None
    ) -> Iterator[ProgramResult]:
        def run_attempt(pool: Pool, attempt: Attempt) -> tuple[Pool, JobResult]:
            return pool, attempt.run_job(pool)

        pools = [pool for pool in self._pools if required_environment in (None, pool.environment)]
        dispatcher = Dispatcher(pools, run_attempt)
        for batch in _group_by_slow_imports(attempts):
            dispatcher.submit_batch(batch, batch[0].priority)
        for attempt, (pool, result) in dispatcher:
            if next_attempt := attempt.plan_retry(result, pool):
                dispatcher.submit_batch([next_attempt], next_attempt.priority)
            else:
                yield ProgramResult(attempt.job.code, result, pool.environment)


def _group_by_slow_imports(attempts: Iterable[Attempt]) -> list[list[Attempt]]:
    """Batch the programs that import the same slow packages, so that few workers have to import them.

    These batches come first. Every other program is a batch of its own.
    """
    attempts_by_imports: dict[frozenset[str], list[Attempt]] = defaultdict(list)
    for attempt in attempts:
        slow_imports = frozenset() if attempt.isolated else find_slow_imports(attempt.job.code)
        attempts_by_imports[slow_imports].append(attempt)
    single_batches = [[attempt] for attempt in attempts_by_imports.pop(frozenset(), ())]
    import_batches = [
        group[start : start + _IMPORT_BATCH_SIZE]
        for group in attempts_by_imports.values()
        for start in range(0, len(group), _IMPORT_BATCH_SIZE)
    ]
    return import_batches + single_batches
