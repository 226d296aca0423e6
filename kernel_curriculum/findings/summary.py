"""Classification and counting of task assessments, shared by every command that reports them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from .records import BROKEN_STATUSES, MODES, Environment, Mode, Record
from .rules import DEFECT_DESCRIPTIONS, NOTE_DESCRIPTIONS, SafeRange, TaskAssessment, is_fully_checked

Category = Literal["sound", "defective", "broken", "unverified"]
"""The overall result of a task.

- `sound`: it had every check and has no defect.
- `defective`: it ran on real values and has at least one defect.
- `broken`: it failed to run.
- `unverified`: it was skipped, had only a dry run or only some of the checks, or has no current record.
"""


class RunConditions(NamedTuple):
    """Where a task ran, and which checks it lacks."""

    environment: Environment
    modes: tuple[Mode, ...]
    is_partly_checked: bool
    """The task was audited, but not with mutants and other correct answers in every mode."""
    is_undersampled: bool
    """The task was audited for another tolerance, and the requested one needs more samples."""


class MutantCounts(NamedTuple):
    """The number of mutants that were tested, and the number that exist."""

    tested: int
    total: int


class VerificationCounts(Struct, frozen=True):
    """The counts of a set of task assessments. The field names are keys of `kcur build --json`."""

    statuses: dict[str, int]
    """The number of tasks with each status, including `missing` and `stale`."""
    defective: int
    """The number of tasks with at least one defect."""
    findings: dict[str, list[str]]
    """The ids of the tasks that have each defect or note."""
    curable: int
    """The number of defective tasks that had every check and have no defect at some other tolerance."""
    sound: int
    """The number of tasks that had every check and have no defect."""

    @property
    def task_count(self) -> int:
        return sum(self.statuses.values())

    @property
    def broken_count(self) -> int:
        return sum(self.statuses.get(status, 0) for status in BROKEN_STATUSES)

    @property
    def partly_checked_count(self) -> int:
        """The number of tasks that ran and have no known defect, but did not have every check."""
        return self.statuses.get("ok", 0) - self.defective - self.sound

    @property
    def defect_counts(self) -> dict[str, int]:
        return self._count_findings(DEFECT_DESCRIPTIONS)

    @property
    def note_counts(self) -> dict[str, int]:
        return self._count_findings(NOTE_DESCRIPTIONS)

    def _count_findings(self, codes: Iterable[str]) -> dict[str, int]:
        return {code: len(self.findings[code]) for code in codes if code in self.findings}


def classify_assessment(assessment: TaskAssessment) -> Category:
    if assessment.status in BROKEN_STATUSES:
        return "broken"
    if assessment.status != "ok" or assessment.record is None or assessment.record.audit is None:
        return "unverified"
    if assessment.defects:
        return "defective"
    return "unverified" if is_partly_checked(assessment) else "sound"


def is_partly_checked(assessment: TaskAssessment) -> bool:
    return any(finding.code == "partly-checked" for finding in assessment.findings)


def get_checked_safe_range(assessment: TaskAssessment) -> SafeRange | None:
    """Return the safe range, or None if the task lacks a check, since any check can narrow the range."""
    return None if is_partly_checked(assessment) else assessment.safe_range


def count_mutants(record: Record) -> MutantCounts | None:
    """Return the counts of the mode that has the most mutants, or None if mutation testing did not run."""
    margins_by_mode = record.audit.margins if record.audit else {}
    counts = (
        MutantCounts(variants.tested_mutant_count, variants.mutant_count)
        for margins in margins_by_mode.values()
        if (variants := margins.variants)
    )
    return max(counts, key=lambda each: (each.total, -each.tested), default=None)


def count_categories(assessments: Iterable[TaskAssessment]) -> dict[Category, int]:
    """Return the number of tasks in each category, including the empty categories."""
    counts = Counter(map(classify_assessment, assessments))
    return {category: counts[category] for category in get_args(Category)}


def count_assessments(assessments: Iterable[TaskAssessment]) -> VerificationCounts:
    status_counts: dict[str, int] = {}
    task_ids_by_code: dict[str, list[str]] = {}
    defective_count = fixable_count = sound_count = 0
    for assessment in assessments:
        status_counts[assessment.status] = status_counts.get(assessment.status, 0) + 1
        for finding in assessment.findings:
            task_ids_by_code.setdefault(finding.code, []).append(assessment.task_id)
        category = classify_assessment(assessment)
        sound_count += category == "sound"
        if category == "defective":
            defective_count += 1
            fixable_count += get_checked_safe_range(assessment) is not None
    return VerificationCounts(status_counts, defective_count, task_ids_by_code, fixable_count, sound_count)


def count_run_conditions(
    records: Iterable[Record | None], tolerance: float | None = None
) -> Counter[RunConditions]:
    """Count the records by their conditions. Without `tolerance`, no record counts as undersampled."""
    return Counter(_get_run_conditions(record, tolerance) for record in records if record)


def format_coverage_warnings(run_counts: Counter[RunConditions], tasks_phrase: str) -> list[str]:
    """Return a warning for each way in which tasks had less than a full verification on a GPU.

    Args:
        run_counts: The result of `count_run_conditions`.
        tasks_phrase: A noun phrase for all the tasks, such as "the 50 chosen tasks".
    """
    counts_by_predicate: Counter[str] = Counter()
    for conditions, count in run_counts.items():
        counts_by_predicate.update(dict.fromkeys(_iter_warning_predicates(conditions), count))
    return [f"{count:,} of {tasks_phrase} {predicate}" for predicate, count in counts_by_predicate.items()]


def _get_run_conditions(record: Record, tolerance: float | None) -> RunConditions:
    if (audit := record.audit) is None or not is_fully_checked(record):
        return RunConditions(record.environment, record.modes, audit is not None, False)
    is_undersampled = tolerance is not None and not audit.has_enough_samples(tolerance)
    return RunConditions(record.environment, record.modes, False, is_undersampled)


def _iter_warning_predicates(conditions: RunConditions) -> Iterator[str]:
    if conditions.environment.device == "cpu":
        yield "were verified on a CPU, not a GPU."
    for mode, other_mode in zip(MODES, reversed(MODES), strict=True):
        if conditions.modes == (mode,):
            yield f"were verified in {mode} mode only, and may fail in {other_mode} mode."
    if conditions.is_partly_checked:
        yield (
            "were not tested with mutants and other correct answers, so they may have more defects. "
            "`kcur verify` adds these checks to a record of kcur 0.2.0 or earlier."
        )
    if conditions.is_undersampled:
        yield (
            "were verified for another tolerance, and need more input samples at this one. "
            "`kcur verify` at this tolerance takes them."
        )
