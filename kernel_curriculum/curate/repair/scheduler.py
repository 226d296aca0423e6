"""Runs the searches of many programs at once, and saves their audits so that a run can resume."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...findings.records import Record
from ...ipc.jobs import AuditJob, JobResult
from ...pool.dispatcher import Dispatcher
from ...pool.worker_pool import Pool
from ...tasks.task import hash_code
from ...utils.files import resolve_safe_path
from ...verification.local_runner import Attempt
from ...verification.run import build_record
from .search import Search, SearchOutcome, search_repair

CHECKPOINT_DIRECTORY = ".kcur-repair"

_SEARCHES_PER_WORKER = 3
# An audit that ran out of time or memory runs again in a resumed run, which may have other limits.
_REPRODUCIBLE_STATUSES = ("ok", "error")

Outcomes = Iterator[tuple[str, SearchOutcome]]


class Checkpoints:
    """The records of each program's search so far, as one file per program in the curriculum's directory.

    Args:
        curriculum_directory: The directory that contains `CHECKPOINT_DIRECTORY`.
        is_read_only: Read the files of an earlier run, but write and delete none.
    """

    def __init__(self, curriculum_directory: Path, *, is_read_only: bool) -> None:
        self._curriculum_directory, self._is_read_only = curriculum_directory, is_read_only

    def read_records(self, code: str) -> list[tuple[float, Record]]:
        """Return each record with the tolerance of its audit. A missing or truncated file has none."""
        try:
            return msgspec.json.decode(self._get_path(code).read_bytes(), type=list[tuple[float, Record]])
        except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
            return []

    def write_records(self, code: str, records: list[tuple[float, Record]]) -> None:
        if not self._is_read_only:
            path = self._get_path(code)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(msgspec.json.encode(records))

    def delete_records(self, codes: Iterable[str]) -> None:
        if not self._is_read_only:
            for code in codes:
                self._get_path(code).unlink(missing_ok=True)
            with suppress(OSError):  # It is missing, or has the files of other programs.
                (self._curriculum_directory / CHECKPOINT_DIRECTORY).rmdir()

    def _get_path(self, code: str) -> Path:
        return resolve_safe_path(self._curriculum_directory, f"{CHECKPOINT_DIRECTORY}/{hash_code(code)}.json")


@dataclass
class _RunningSearch:
    """A search, and the attempt that it is waiting for.

    Attributes:
        code: The original program.
        records: The records that the search has received, in this run or an earlier one.
    """

    code: str
    search: Search
    records: list[tuple[float, Record]]
    attempt: Attempt | None = None


class SearchScheduler:
    """Runs searches. Each queues its next audit when the previous one ends, so none waits for the others.

    Args:
        pools: The pools of this machine.
        checkpoints: Where each audit is saved, and looked up before it runs.
        tolerance: The tolerance at which a repaired program must have no defect.
        timeout: The time limit for one audit, in seconds.
    """

    def __init__(
        self, pools: Sequence[Pool], checkpoints: Checkpoints, tolerance: float, timeout: float
    ) -> None:
        self._pools, self._checkpoints = pools, checkpoints
        self._tolerance, self._timeout = tolerance, timeout
        self._dispatcher = Dispatcher(pools, _run_attempt)
        self._unstarted: Iterator[tuple[str, Record]] = iter(())

    def run_searches(self, records_by_code: Mapping[str, Record]) -> Outcomes:
        """Yield each program with the outcome of its search, in order of completion."""
        # Searches start as others end, so that the workers need not wait until every source is parsed.
        self._unstarted = iter(records_by_code.items())
        for _ in range(_SEARCHES_PER_WORKER * sum(pool.worker_count for pool in self._pools)):
            yield from self._start_search()
        for (running, attempt), (pool, result) in self._dispatcher:
            if retry := attempt.plan_retry(result, pool):
                self._submit_attempt(running, retry)
                is_active = retry.priority <= 0  # Otherwise it waits until the smaller jobs have run.
            else:
                assert isinstance(attempt.job, AuditJob)
                record = build_record(attempt.job, result, pool.environment)
                running.records.append((attempt.job.tolerance, record))
                self._checkpoints.write_records(running.code, running.records)
                is_active = yield from self._advance_search(running, record)
            if not is_active:
                yield from self._start_search()

    def _start_search(self) -> Outcomes:
        """Start searches until one needs an audit."""
        for code, original in self._unstarted:
            search = search_repair(code, original, self._tolerance)
            running = _RunningSearch(code, search, self._checkpoints.read_records(code))
            if (yield from self._advance_search(running, None)):
                return

    def _advance_search(
        self, running: _RunningSearch, record: Record | None
    ) -> Generator[tuple[str, SearchOutcome], None, bool]:
        """Send `record` and then saved records to the search. Return whether it needs a new audit."""
        environments = [pool.environment for pool in self._pools]
        saved_records = {
            (saved.code_sha256, saved.seed, tolerance): saved
            for tolerance, saved in running.records
            if saved.environment in environments and saved.status in _REPRODUCIBLE_STATUSES
        }
        try:
            job = running.search.send(record) if record else next(running.search)
            while record := saved_records.get((hash_code(job.code), job.seed, job.tolerance)):
                job = running.search.send(record)
        except StopIteration as stop:
            yield running.code, stop.value
            return False
        attempt = Attempt(job, self._timeout)
        if previous := running.attempt:
            # Every version of a program needs about the same memory, so the previous limit saves a retry.
            attempt = replace(
                attempt, memory_bytes=previous.memory_bytes, has_slow_init=previous.has_slow_init
            )
        self._submit_attempt(running, attempt)
        return True

    def _submit_attempt(self, running: _RunningSearch, attempt: Attempt) -> None:
        running.attempt = attempt
        self._dispatcher.submit_batch([(running, attempt)], attempt.priority)


def _run_attempt(pool: Pool, item: tuple[_RunningSearch, Attempt]) -> tuple[Pool, JobResult]:
    return pool, item[1].run_job(pool)
