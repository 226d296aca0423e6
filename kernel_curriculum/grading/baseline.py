"""Measures a task once for all of its candidates: its audit, its checks and its time."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ..errors import UnavailableError
from ..findings.records import Record
from ..findings.rules import SafeRange, compute_safe_range
from ..ipc.grading_jobs import CheckPlan, PlanChecksJob, Precision
from ..ipc.jobs import AuditJob, AuditResult, JobResult
from ..pool.options import COMPILE_TIMEOUT_MULTIPLIER
from ..pool.worker_handle import WorkerKilled
from ..pool.worker_pool import Pool, is_out_of_memory
from ..tasks.task import hash_code
from ..verification.local_runner import Attempt
from ..verification.run import build_record
from .attribution import GradingError, classify_task_failure
from .evaluation import CandidateEvaluation
from .reference import (
    Reference,
    create_plan_job,
    create_reference,
    estimate_checker_bytes,
    find_blocking_defect,
)
from .results import Baseline, Grade

_logger = logging.getLogger(__name__)

EvaluationFactory = Callable[[Reference, float], CandidateEvaluation]
"""Creates an evaluation against a reference, with a timeout."""


class TaskMeasurement(NamedTuple):
    """A task's baseline. `reference` is None if the task cannot be used for grading."""

    baseline: Baseline
    reference: Reference | None


@dataclasses.dataclass
class BaselineMeter:
    """Measures tasks on one pool.

    Attributes:
        timeout: The time limit of each job, in seconds.
    """

    pool: Pool
    create_evaluation: EvaluationFactory
    timeout: float
    measure_energy: bool

    def measure_task(self, job: AuditJob) -> TaskMeasurement:
        """Audit a task, plan its checks, and time it by grading it against itself."""
        code_sha256, safe_range = hash_code(job.code), None
        try:
            record, host_inputs = self._audit_task(job)
            safe_range = compute_safe_range(record)
            precision, eager, reference = self._measure_audited_task(job, record, host_inputs)
        except GradingError as error:
            return reject_task(code_sha256, error, safe_range)
        except UnavailableError as error:
            return reject_task(code_sha256, GradingError("infra-error", str(error)), safe_range)
        baseline = Baseline(code_sha256=code_sha256, safe_range=safe_range, eager=eager, precision=precision)
        return TaskMeasurement(baseline, reference)

    def time_compiled_task(self, reference: Reference, precision: Precision) -> Grade:
        # Compiled code may round differently. Its timing is still valid, so any values are accepted.
        unchecked_reference = dataclasses.replace(
            reference,
            settings=replace(reference.settings, tolerance=math.inf),
            plan=replace(reference.plan, perturbations=[]),
            call_seconds=None,
        )
        evaluation = self.create_evaluation(unchecked_reference, COMPILE_TIMEOUT_MULTIPLIER * self.timeout)
        grade = evaluation.grade_candidate(
            None, precision=precision, compile=True, measure_energy=self.measure_energy
        )
        return replace(grade, tolerance=None)

    def _audit_task(self, job: AuditJob) -> tuple[Record, bool]:
        """Return the task's record, and whether its inputs had to be generated on the host."""
        attempt = Attempt(job, self.timeout)
        while True:
            result = attempt.run_job(self.pool, access="shared")
            if (next_attempt := attempt.plan_retry(result, self.pool)) is None:
                break
            attempt = next_attempt
        if not isinstance(result, AuditResult):
            raise classify_task_failure(result)
        return build_record(job, result, self.pool.environment), attempt.isolated

    def _measure_audited_task(
        self, job: AuditJob, record: Record, host_inputs: bool
    ) -> tuple[Precision, Grade, Reference]:
        if defect := find_blocking_defect(record, job.modes[0], job.tolerance):
            raise _create_defect_error(job, defect)
        plan_job = create_plan_job(record, job.code, host_inputs, job.tolerance)
        # Noise or a perturbation can crash the reference, as an assertion on a GPU does.
        noiseless_job = replace(plan_job, settings=replace(plan_job.settings, use_noise=False))
        fallback_jobs = [
            noiseless_job,
            replace(noiseless_job, add_defaults=False),
            replace(noiseless_job, add_defaults=False, perturbations=[]),
        ]
        while True:
            try:
                reference = self._plan_checks(plan_job, record)
                break
            except GradingError as error:
                if error.outcome == "infra-error" or not fallback_jobs:
                    raise
                plan_job = fallback_jobs.pop(0)
        if reference.plan.defect:
            raise _create_defect_error(job, reference.plan.defect)
        return self._time_task_with_usable_perturbations(reference, plan_job.test_trivial_outputs)

    def _time_task_with_usable_perturbations(
        self, reference: Reference, needs_all: bool
    ) -> tuple[Precision, Grade, Reference]:
        """Time the task. If it fails under its perturbations, omit those of the weights or the inputs."""
        perturbations = reference.plan.perturbations
        subsets = [
            perturbations,
            [each for each in perturbations if not each.weights],
            [each for each in perturbations if not each.inputs],
            [],
        ]
        distinct_subsets = list(dict.fromkeys(map(tuple, subsets[:1] if needs_all else subsets)))
        while True:
            plan = replace(reference.plan, perturbations=list(distinct_subsets.pop(0)))
            try:
                return self._time_task(dataclasses.replace(reference, plan=plan))
            except GradingError as error:
                if error.outcome == "infra-error" or not distinct_subsets:
                    raise
                code_sha256 = hash_code(reference.setup.code)
                _logger.warning("The task %s gets fewer perturbations: %r", code_sha256, error.message)

    def _plan_checks(self, job: PlanChecksJob, record: Record) -> Reference:
        assert record.profile is not None
        memory_bytes: int | None = estimate_checker_bytes(
            record.profile.peak_memory_bytes or 0, use_float64=True
        )
        result: JobResult | None = None
        while memory_bytes is not None:
            was_killed = isinstance(result, WorkerKilled)
            with self.pool.lease_worker(memory_bytes) as lease:
                result = lease.run_job(
                    replace(job, can_increase_memory=lease.can_increase_memory), self.timeout, access="shared"
                )
            if isinstance(result, CheckPlan):
                return create_reference(job, result, record.profile)
            if is_out_of_memory(result):
                memory_bytes = self.pool.escalate_memory_limit(memory_bytes, result)
            elif was_killed or not isinstance(result, WorkerKilled):
                break
        assert result is not None
        raise classify_task_failure(result)

    def _time_task(self, reference: Reference) -> tuple[Precision, Grade, Reference]:
        """Grade the reference against itself at each promising precision, and return the fastest."""
        grades: dict[Precision, Grade] = {}
        for precision in ("default", *reference.plan.precisions):
            evaluation = self.create_evaluation(reference, self.timeout)
            grade = evaluation.grade_candidate(None, precision=precision, measure_energy=self.measure_energy)
            if not (grade.passed or grades) and reference.plan.has_gpu_buffers:
                # A driver may share GPU memory only within a process, or a task may need torch's own memory.
                plan = replace(reference.plan, has_gpu_buffers=False)
                return self._time_task(dataclasses.replace(reference, plan=plan))
            if grade.passed:
                grades[precision], reference = grade, evaluation.reference
            elif grade.outcome == "infra-error":
                raise GradingError("infra-error", str(grade.error))
            elif precision == "default":
                raise GradingError(
                    "unjudgeable", f"the reference does not pass against itself: {grade.error}"
                )
        precision = min(grades, key=lambda precision: grades[precision].cuda_us or 0)
        return precision, grades[precision], reference


def reject_task(
    code_sha256: str, error: GradingError, safe_range: SafeRange | None = None
) -> TaskMeasurement:
    eager = Grade(outcome=error.outcome, error=error.message)
    return TaskMeasurement(Baseline(code_sha256=code_sha256, safe_range=safe_range, eager=eager), None)


def _create_defect_error(job: AuditJob, defect: str) -> GradingError:
    conditions = f"at tolerance {job.tolerance:g} in {job.modes[0]} mode"
    return GradingError(
        "unjudgeable", f"the task cannot tell correct from incorrect outputs {conditions}: {defect}"
    )
