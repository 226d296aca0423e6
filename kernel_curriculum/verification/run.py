"""One run of `verify`: reuses existing records, runs the other programs, and stores their records."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import UNSET
from msgspec.structs import replace

from ..findings.record_writer import RecordWriter
from ..findings.records import Audit, Environment, Failure, Mode, Record, Timing
from ..findings.rules import find_audit_defects
from ..ipc.jobs import AuditJob, AuditResult, JobResult, TimingJob, TimingResult
from ..pool.lease import to_job_failure
from ..pool.options import COMPILE_TIMEOUT_MULTIPLIER
from ..pool.worker_pool import GIB
from ..progress import ProgressCallback
from ..tasks.syntax import hash_syntax
from ..tasks.task import hash_code
from .local_runner import Attempt, ProgramResult, Runner


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The arguments of `verify` that determine how programs run and which records are reusable."""

    seed: int
    modes: tuple[Mode, ...]
    tolerance: float
    timeout: float
    isolate: bool
    rerun: bool


class VerificationRun:
    """Produces one record for each distinct program.

    Attributes:
        records_by_code: The current record of each program that has one so far.
        reused_count: The number of programs whose existing record was reused.
        timing_failures: The failure of each program that passed its audit but could not be timed. The key is
            the id of the program's first task.
    """

    def __init__(
        self,
        task_ids_by_code: Mapping[str, list[str]],
        settings: RunSettings,
        runner: Runner,
        record_writer: RecordWriter,
        progress: ProgressCallback,
    ) -> None:
        self._task_ids_by_code = task_ids_by_code
        self._settings = settings
        self._runner = runner
        self._record_writer = record_writer
        self._progress = progress
        self.records_by_code: dict[str, Record] = {}
        self.reused_count = 0
        self.timing_failures: dict[str, Failure] = {}

    def audit_programs(self) -> None:
        """Audit each program that has no reusable record."""
        self._reuse_records()
        settings = self._settings
        jobs_by_code = {
            code: AuditJob(code, settings.seed, settings.modes, settings.tolerance)
            for code in self._task_ids_by_code
            if code not in self.records_by_code
        }
        program_count = len(self._task_ids_by_code)
        self._progress("Verifying", self.reused_count, program_count)
        attempts = [
            Attempt(job, settings.timeout, isolated=settings.isolate) for job in jobs_by_code.values()
        ]
        for completed in self._runner.run_attempts(attempts):
            record = build_record(jobs_by_code[completed.code], completed.result, completed.environment)
            self._store_record(completed.code, self._merge_record(completed.code, record))
            self._progress("Verifying", len(self.records_by_code), program_count)

    def time_programs(self, *, compiled: bool) -> None:
        """Add an eager or `torch.compile` timing to each `ok` record that has no current one.

        A program is timed in the environment of its record, so that one record never mixes GPU models.
        """
        settings = self._settings
        timeout = settings.timeout * (COMPILE_TIMEOUT_MULTIPLIER if compiled else 1)
        attempts_by_environment: dict[Environment, list[Attempt]] = defaultdict(list)
        for code, record in self.records_by_code.items():
            timing = record.compiled if compiled else record.eager
            is_timed = (timing and timing.environment is UNSET) or (compiled and record.compile_failure)
            if record.status == "ok" and (settings.rerun or not is_timed):
                job = TimingJob(code, settings.seed, record.modes[0], compiled)
                attempts_by_environment[record.environment].append(
                    Attempt(job, timeout, _estimate_timing_memory(record), isolated=settings.isolate)
                )
        program_count = sum(map(len, attempts_by_environment.values()))
        program_results = (
            completed
            for environment, attempts in attempts_by_environment.items()
            for completed in self._runner.run_attempts(attempts, environment)
        )
        for completed_count, completed in enumerate(program_results, 1):
            self._store_timing(completed, compiled=compiled)
            self._progress("Compiling" if compiled else "Timing", completed_count, program_count)

    def _reuse_records(self) -> None:
        for code, task_ids in self._task_ids_by_code.items():
            existing_records = self._record_writer.records.get_records(hash_code(code))
            if record := next(filter(self._is_reusable, existing_records), None):
                self.records_by_code[code] = record
                if not set(task_ids) <= set(record.task_ids):
                    self._store_record(code, replace(record, task_ids=sorted({*task_ids, *record.task_ids})))
        self.reused_count = len(self.records_by_code)

    def _is_reusable(self, record: Record) -> bool:
        settings = self._settings
        covers_modes = (
            set(settings.modes) <= set(record.modes)
            if record.status == "ok"
            else settings.modes == record.modes
        )
        return (
            not settings.rerun
            and covers_modes
            and (record.seed, record.isolated) == (settings.seed, settings.isolate)
            and record.environment in self._runner.environments
            # A missing package may have been installed since, and a longer timeout may be sufficient.
            and record.status != "skipped"
            and (record.audit is None or record.audit.has_enough_samples(settings.tolerance))
            and (record.timeout_s is None or record.timeout_s >= settings.timeout)
        )

    def _merge_record(self, code: str, record: Record) -> Record:
        """Add this run's settings to a new record, with what must be kept from the existing records."""
        settings = self._settings
        existing_records = self._record_writer.records.get_records(record.code_sha256)
        existing_task_ids = (task_id for existing in existing_records for task_id in existing.task_ids)
        record = replace(
            record,
            task_ids=sorted({*self._task_ids_by_code[code], *existing_task_ids}),
            isolated=settings.isolate,
            timeout_s=settings.timeout if record.status == "timeout" else None,
        )
        hardware = record.environment.hardware
        existing_records = [each for each in existing_records if each.environment.hardware == hardware]
        return _keep_timings(_keep_other_seeds(record, existing_records), existing_records)

    def _store_timing(self, completed: ProgramResult, *, compiled: bool) -> None:
        code, result = completed.code, completed.result
        record = self.records_by_code[code]
        first_task_id = self._task_ids_by_code[code][0]
        if completed.environment != record.environment:
            self.timing_failures[first_task_id] = Failure(
                "time", f"the timing ran on {completed.environment.hardware}, not in the audit's environment"
            )
        elif isinstance(result, TimingResult):
            fields = (
                {"compiled": result.timing, "compile_failure": None} if compiled else {"eager": result.timing}
            )
            self._store_record(code, replace(record, **fields))
        elif compiled:
            failure = to_job_failure(result).failure
            self._store_record(code, replace(record, compiled=None, compile_failure=failure))
        else:
            self.timing_failures[first_task_id] = to_job_failure(result).failure

    def _store_record(self, code: str, record: Record) -> None:
        self.records_by_code[code] = record
        self._record_writer.add(record)


def build_record(job: AuditJob, result: JobResult, environment: Environment) -> Record:
    """Convert the result of an audit to a record without task ids."""
    record = Record(
        code_sha256=hash_code(job.code),
        syntax_sha256=hash_syntax(job.code),
        task_ids=[],
        environment=environment,
        seed=job.seed,
        modes=job.modes,
        status="ok",
    )
    if isinstance(result, AuditResult):
        audited_modes = set(result.audit.margins) if result.audit else None
        expected_modes = None if environment.device == "meta" else set(job.modes)
        if audited_modes == expected_modes:
            return replace(record, profile=result.profile, audit=result.audit)
    job_failure = to_job_failure(result)
    return replace(record, status=job_failure.status, failure=job_failure.failure)


def _keep_timings(record: Record, existing_records: list[Record]) -> Record:
    """Copy the timings of the same mode, which do not depend on the seed and cost more than the audit."""

    def keep_timing(timing: Timing | None, source: Record) -> Timing | None:
        if timing is None:
            return None
        environment = timing.environment or source.environment
        return replace(timing, environment=UNSET if environment == record.environment else environment)

    for existing in existing_records:
        if existing.modes[0] == record.modes[0]:
            compile_failure = existing.compile_failure if existing.environment == record.environment else None
            record = replace(
                record,
                eager=record.eager or keep_timing(existing.eager, existing),
                compiled=record.compiled or keep_timing(existing.compiled, existing),
                compile_failure=record.compile_failure or compile_failure,
            )
    return record


def _keep_other_seeds(record: Record, existing_records: list[Record]) -> Record:
    """Attach each audit with another seed that found a defect which the new audit does not find."""
    if (audit := record.audit) is None or audit.tolerance is None:
        return record

    def get_defects(each: Audit, tolerance: float) -> set[tuple[str, Mode, float]]:
        findings = find_audit_defects(each, tolerance, record.modes)
        return {(finding.code, mode, tolerance) for finding in findings for mode in finding.modes}

    has_mask = any(each.variants and each.variants.finite_variation for each in audit.margins.values())
    kept_audits: list[tuple[int, Audit]] = []
    for existing in existing_records:
        for seed, earlier in (
            [(existing.seed, existing.audit), *existing.audit.other_seeds] if existing.audit else ()
        ):
            # Before 0.3.0, an audit did not tell an intended infinity from NaN.
            if seed == record.seed or (has_mask and earlier.tolerance is None):
                continue
            for tolerance in {audit.tolerance, earlier.tolerance or audit.tolerance}:
                known_audits = (audit, *(kept for _, kept in kept_audits))
                if get_defects(earlier, tolerance).difference(
                    *(get_defects(x, tolerance) for x in known_audits)
                ):
                    kept_audits.append((seed, replace(earlier, other_seeds=[])))
    return replace(record, audit=replace(audit, other_seeds=kept_audits))


def _estimate_timing_memory(record: Record) -> int:
    """Return the audit's peak memory plus headroom in bytes, or 0 if the peak was not measured."""
    peak_bytes = record.profile.peak_memory_bytes if record.profile else None
    return peak_bytes * 11 // 10 + GIB // 2 if peak_bytes else 0
