"""What the page shows about one program: its measurements, tolerance bounds and marked source lines."""

from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from math import sqrt

from msgspec import Struct

from ..curate.repair.obstacles import OBSTACLE_DESCRIPTIONS, find_obstacle
from ..findings.records import MODES, Audit, Mode, Mutant, Record
from ..findings.rules import (
    SafeRange,
    TaskAssessment,
    describe_mutant,
    get_defect_free_interval,
    get_wrong_mutants,
)
from ..findings.summary import MutantCounts, count_mutants, get_checked_safe_range

_MAX_SIGNIFICANT_DIGITS = 17
_ROUNDING_CONTEXTS = [
    (Context(digit_count, ROUND_CEILING), Context(digit_count, ROUND_FLOOR))
    for digit_count in range(2, _MAX_SIGNIFICANT_DIGITS)
]


class Annotation(Struct, gc=False, omit_defaults=True):
    """A problem that is displayed below a line of the program."""

    line: int | None
    title: str
    detail: str = ""


class ProgramView(Struct, gc=False, omit_defaults=True, rename="camel"):
    """The code and measurements of one program, shared by all tasks that have this code."""

    code: str
    code_sha256: str
    hardware: str | None = None
    only_mode: Mode | None = None
    """Set if the program was verified in one mode only."""
    failure: str | None = None
    timeout_seconds: float | None = None
    """The time limit that the program exceeded."""
    is_outdated: bool = False
    """Whether the program was audited by kcur 0.2.0 or earlier, which had fewer checks."""
    repair_obstacle: str | None = None
    """Why `kcur repair` would not attempt the program, if it is defective."""
    annotations: list[Annotation] = []
    bounds: tuple[float, float] | None = None
    """A correct output can fail below the first tolerance, and a wrong one can pass from the second on.

    They reflect only the checks that the program had, and may be in either order. None if there is no audit.
    """
    safe_range: SafeRange | None = None
    """The range for display, as `round_safe_range` returns it. None if the program lacks a check."""
    suggested_tolerance: float | None = None
    """A round value inside `safe_range`, if the report's tolerance is outside it."""
    mutant_counts: MutantCounts | None = None
    inputs: str | None = None
    outputs: str | None = None
    operators: list[str] = []
    traced_op_count: int | None = None
    flops: int | None = None
    parameter_count: int | None = None
    peak_memory_bytes: int | None = None
    eager_us: float | None = None
    compiled_us: float | None = None


def build_program_view(code: str, assessment: TaskAssessment, tolerance: float) -> ProgramView:
    """Return the view of a program, without its timings."""
    view = ProgramView(code, assessment.code_sha256)
    if (record := assessment.record) is None:
        return view
    view.hardware = record.environment.hardware
    view.only_mode = record.modes[0] if len(record.modes) == 1 else None
    if failure := record.failure:
        view.failure, view.timeout_seconds = str(failure), record.timeout_s
        view.annotations = [Annotation(failure.line, failure.message)] if failure.line else []
    if audit := record.audit:
        view.bounds, view.mutant_counts = _get_bounds(audit, assessment.safe_range), count_mutants(record)
        view.is_outdated = audit.tolerance is None
        if assessment.defects:
            obstacle = find_obstacle(record, tolerance)
            view.repair_obstacle = OBSTACLE_DESCRIPTIONS[obstacle.code] if obstacle else None
            view.annotations = _build_annotations(record, audit, tolerance)
    if safe_range := get_checked_safe_range(assessment):
        view.safe_range = round_safe_range(safe_range, tolerance)
        if not safe_range.low <= tolerance < safe_range.high:
            view.suggested_tolerance = suggest_tolerance(view.safe_range)
    if profile := record.profile:
        view.inputs = ", ".join(map(str, profile.inputs))
        view.outputs = ", ".join(map(str, profile.outputs))
        view.operators, view.traced_op_count = profile.operators, profile.traced_ops
        view.flops, view.parameter_count = profile.flops, profile.parameters
        view.peak_memory_bytes = profile.peak_memory_bytes
    return view


def round_safe_range(safe_range: SafeRange, tolerance: float) -> SafeRange:
    """Round the bounds inward, to the fewest digits that leave a range with `tolerance` on the same side."""
    contains_tolerance = safe_range.low <= tolerance < safe_range.high
    for ceiling_context, floor_context in _ROUNDING_CONTEXTS:
        low = float(ceiling_context.create_decimal(repr(safe_range.low)))
        high = float(floor_context.create_decimal(repr(safe_range.high)))
        if low < high and (low <= tolerance < high) == contains_tolerance:
            return SafeRange(low, high)
    return safe_range


def suggest_tolerance(safe_range: SafeRange) -> float:
    """Return a round tolerance near the range's geometric middle, and at most 10 times below its top."""
    middle = sqrt(max(safe_range.low, safe_range.high / 100) * safe_range.high)
    candidates = (float(f"{middle:.{digit_count}g}") for digit_count in range(1, _MAX_SIGNIFICANT_DIGITS))
    return next((value for value in candidates if safe_range.low < value < safe_range.high), safe_range.low)


def _get_bounds(audit: Audit, safe_range: SafeRange | None) -> tuple[float, float]:
    if safe_range:  # It already has the bounds, which are slow to compute.
        return safe_range.low, safe_range.high
    low, high = get_defect_free_interval(audit)
    return max(low, audit.rounding), high


def _build_annotations(record: Record, audit: Audit, tolerance: float) -> list[Annotation]:
    """Return an annotation for each wrong mutant that passes, and for each ambiguous operator."""
    annotations_by_title: dict[str, dict[Mode, Annotation]] = {}
    for each in (audit, *(other_audit for _, other_audit in audit.other_seeds)):
        for mode, annotation in _iter_audit_annotations(each, tolerance):
            annotations_by_title.setdefault(annotation.title, {}).setdefault(mode, annotation)
    annotations = []
    for annotations_by_mode in annotations_by_title.values():
        mode, annotation = next(iter(annotations_by_mode.items()))
        if len(annotations_by_mode) < len(record.modes):
            annotation.title += f" (in {mode} mode)"
        annotations.append(annotation)
    return annotations


def _iter_audit_annotations(audit: Audit, tolerance: float) -> Iterator[tuple[Mode, Annotation]]:
    for mode in MODES:
        if (margins := audit.margins.get(mode)) is None or margins.variants is None:
            continue
        for mutant in get_wrong_mutants(audit, margins):
            if mutant.margin <= tolerance:
                title = f"A wrong kernel passes: {describe_mutant(mutant)}"
                yield mode, Annotation(mutant.line, title, _describe_errors(mutant))
        if (ambiguity := margins.variants.ambiguity) and ambiguity.margin > tolerance:
            title = f"{ambiguity.operator} has several correct results"
            detail = f"Another one has an error of {_format_error(ambiguity.margin)}."
            yield mode, Annotation(ambiguity.line, title, detail)


def _describe_errors(mutant: Mutant) -> str:
    text = f"Its error is {_format_error(mutant.margin)} in the task's own check"
    if mutant.exposed_by and mutant.perturbed_margin is not None:
        text += f", but {_format_error(mutant.perturbed_margin)} with {mutant.exposed_by}"
    return f"{text}."


def _format_error(margin: float) -> str:
    return f"{margin:.2g}" if margin < 1 else "1 or more"
