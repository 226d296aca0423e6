"""The rules that derive defects, notes and the safe range from a record, at any tolerance."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import Literal, Protocol

from msgspec import Struct

from ..defaults import DEFAULT_TOLERANCE
from ..errors import UsageError
from .op_labels import find_unused_labels
from .record_store import RecordStore
from .records import (
    MARGIN_CAP,
    MAX_NONDETERMINISM_MARGIN,
    MODES,
    SUBSAMPLE_FACTOR,
    Audit,
    Margins,
    Mode,
    Mutant,
    Record,
    Status,
)

DEFECT_DESCRIPTIONS = {
    "zeros-pass": "an all-zero output passes",
    "constant-passes": "a constant output that ignores the inputs passes",
    "input-passes": "returning an input, unchanged or reshaped, passes",
    "mutant-passes": "a program that leaves out part of the computation passes",
    "exact-answer-fails": "a more accurate result than the reference's fails",
    "ambiguous-output": "the reference returns one of several correct answers, and another one fails",
    "no-compute": "the output is only a view of an input",
    "nonfinite-output": "the output contains NaN, or an infinity that is not a mask's",
    "random-output": "the output depends on random numbers generated in forward",
    "unstable-output": "two runs with the same inputs and seed give different outputs",
    "fixed-inputs": "get_inputs() returns the same values on every call",
    "empty-output": "the output has no values to compare",
}
NOTE_DESCRIPTIONS = {
    "duplicate": "an earlier task is the same program",
    "label-mismatch": "the ops label names an operator that the program never uses",
    "mutates-inputs": "forward modifies its inputs",
    "nested-inputs": "the inputs contain tensors inside lists, tuples or dicts",
    "host-output": "an output is not on the GPU",
    "multi-output": "forward returns more than one value",
    "mode-dependent": "eval and train mode give different outputs",
    "redundant-op": "part of the computation can be left out, and no perturbation shows a difference",
    "near-constant": "the output varies so little that a fitted constant, which was not tested, may pass",
    "partly-checked": "mutants and other correct answers were not tested",
    "launch-bound": "launching the kernels takes as long as running them",
    "compile-failed": "torch.compile fails on the program",
}

_MAX_DESCRIBED_MUTANT_COUNT = 3
# Each defect code, with the attribute of `Margins` that it is derived from.
_TRIVIAL_OUTPUT_ATTRIBUTES = {
    "zeros-pass": "zeros",
    "constant-passes": "best_constant_margin",
    "input-passes": "input",
}
_NONDETERMINISM_ATTRIBUTES = {"random-output": "randomness", "unstable-output": "noise"}


class TaskLike(Protocol):
    """The attributes of a task that `evaluate_records` reads. The task's code is not required."""

    @property
    def id(self) -> str: ...
    @property
    def code_sha256(self) -> str: ...
    @property
    def ops(self) -> list[str] | None: ...


class Finding(Struct, frozen=True, gc=False):
    """A defect or a note about one task."""

    code: str
    """A key of `DEFECT_DESCRIPTIONS` or `NOTE_DESCRIPTIONS`."""
    detail: str
    modes: tuple[Mode, ...] = ()
    """The modes in which a defect occurs. Empty for a note."""

    @property
    def is_defect(self) -> bool:
        return self.code in DEFECT_DESCRIPTIONS


class SafeRange(Struct, frozen=True, gc=False):
    """The tolerances `low <= t < high`, which accept the correct outputs and reject the wrong ones tested."""

    low: float
    high: float


class TaskAssessment(Struct, frozen=True, gc=False):
    """The status and findings of one task at one tolerance."""

    task_id: str
    code_sha256: str
    status: Status | Literal["missing", "stale"]
    """The record's status; `missing` if the task was never verified; `stale` if its code changed since."""
    findings: list[Finding] = []
    safe_range: SafeRange | None = None
    record: Record | None = None

    @property
    def defects(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_defect]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_defect]


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < MARGIN_CAP:
        raise UsageError(
            f"tolerance must be in the range [0, 1), got {tolerance}. The default is {DEFAULT_TOLERANCE}."
        )


def evaluate_records(
    tasks: Iterable[TaskLike],
    records: RecordStore,
    tolerance: float = DEFAULT_TOLERANCE,
    modes: tuple[Mode, ...] = MODES,
) -> list[TaskAssessment]:
    """Return an assessment for each task of one config, in order.

    Args:
        tasks: The config's tasks. Among duplicates, all but the first get the `duplicate` note.
        records: The records in which each task is looked up by its code hash.
        tolerance: The tolerance that the margins are compared with.
        modes: The modes to evaluate. The margins of other modes are ignored.
    """
    check_tolerance(tolerance)
    assessments = []
    first_id_by_syntax: dict[str, str] = {}
    for task in tasks:
        code_sha256 = task.code_sha256
        record = records.get_best_record(code_sha256)
        if record is None:
            is_stale = records.has_task_id(task.id)
            assessments.append(TaskAssessment(task.id, code_sha256, "stale" if is_stale else "missing"))
            continue
        low, high = get_defect_free_interval(record.audit, modes) if record.audit else (0.0, inf)
        findings = [] if low <= tolerance < high else [*find_defects(record, tolerance, modes)]
        findings += _find_notes(task, record, tolerance, modes)
        if record.syntax_sha256 in first_id_by_syntax:
            findings.append(
                Finding("duplicate", f"the same program as {first_id_by_syntax[record.syntax_sha256]}")
            )
        first_id_by_syntax.setdefault(record.syntax_sha256, task.id)
        safe_range = _to_safe_range(record.audit, low, high) if record.audit else None
        assessments.append(TaskAssessment(task.id, code_sha256, record.status, findings, safe_range, record))
    return assessments


def find_defects(record: Record, tolerance: float, modes: tuple[Mode, ...] = MODES) -> Iterator[Finding]:
    """Yield each reason why a grader at `tolerance` could accept a wrong output or reject a correct one."""
    if (audit := record.audit) is None:
        return
    findings = {finding.code: finding for finding in find_audit_defects(audit, tolerance, modes)}
    for seed, other_audit in audit.other_seeds:
        for finding in find_audit_defects(other_audit, tolerance, modes):
            known = findings.get(finding.code) or Finding(
                finding.code, f"{finding.detail} (with seed {seed})"
            )
            all_modes = tuple(mode for mode in MODES if mode in known.modes + finding.modes)
            findings[finding.code] = Finding(known.code, known.detail, all_modes)
    yield from findings.values()


def find_audit_defects(audit: Audit, tolerance: float, modes: tuple[Mode, ...] = MODES) -> Iterator[Finding]:
    """Yield the defects that `audit` shows, without those that other seeds showed."""
    low, high = _get_audit_interval(audit, modes)
    if low <= tolerance < high and not audit.empty_output:
        return
    margins_by_mode = {mode: audit.margins[mode] for mode in modes if mode in audit.margins}
    if audit.empty_output:
        yield Finding("empty-output", DEFECT_DESCRIPTIONS["empty-output"], tuple(margins_by_mode))
        return
    details_by_code: dict[str, dict[Mode, str]] = {}
    for mode, margins in margins_by_mode.items():
        for code, detail in _iter_mode_defects(audit, margins, tolerance):
            details_by_code.setdefault(code, {})[mode] = detail
    for code, description in DEFECT_DESCRIPTIONS.items():
        if details := details_by_code.get(code):
            detail = next(iter(details.values()))
            yield Finding(code, f"{description}: {detail}" if detail else description, tuple(details))


def _iter_mode_defects(audit: Audit, margins: Margins, tolerance: float) -> Iterator[tuple[str, str]]:
    """Yield the code of each defect in one mode, with the text that follows its description."""
    for code, attribute in _TRIVIAL_OUTPUT_ATTRIBUTES.items():
        if (margin := getattr(margins, attribute)) <= tolerance:
            yield code, f"its largest error is {_format_comparison(margin, tolerance)}"
    for code, attribute in _NONDETERMINISM_ATTRIBUTES.items():
        if (margin := getattr(margins, attribute)) > tolerance:
            yield code, f"the largest error between two runs is {_format_comparison(margin, tolerance)}"
    if _get_nonfinite_bound(margins) <= tolerance:
        yield "nonfinite-output", ""
    if audit.fixed_inputs:
        yield "fixed-inputs", ""
    if not (variants := margins.variants):
        return
    if mutants := [mutant for mutant in get_wrong_mutants(audit, margins) if mutant.margin <= tolerance]:
        yield "mutant-passes", _describe_mutants(mutants)
    if (ambiguity := variants.ambiguity) and ambiguity.margin > tolerance:
        call = _format_call(ambiguity.operator, ambiguity.line)
        yield "ambiguous-output", f"{call} has several correct results"
    # An ambiguous or nondeterministic program gives another result in float64 for that reason.
    elif variants.exact is not None and variants.exact > tolerance >= margins.noise:
        yield "exact-answer-fails", f"its largest error is {_format_comparison(variants.exact, tolerance)}"
    if variants.only_views:
        yield "no-compute", ""


def get_wrong_mutants(audit: Audit, margins: Margins) -> list[Mutant]:
    """Return the recorded mutants that failed under a perturbation, or on the task's own inputs."""
    mutants = margins.variants.mutants if margins.variants else ()
    return [mutant for mutant in mutants if mutant.exposed_by or mutant.margin > (audit.tolerance or 0)]


def describe_mutant(mutant: Mutant) -> str:
    """Return what the mutant does, as a clause that names the operator and its line."""
    call = _format_call(mutant.operator, mutant.line)
    match mutant.mutation:
        case "skip":
            return f"{call} is skipped"
        case "affine":
            slope, intercept = mutant.coefficients or (1.0, 0.0)
            return (
                f"{call} is replaced by {slope:.3g} * x {'-' if intercept < 0 else '+'} {abs(intercept):.3g}"
            )
        case "zeros":
            return f"the result of {call} is replaced by zeros"
        case "cached":
            return f"the result of {call} is replaced by its value for other inputs"
        case "ignore-weights":
            return f"{call} ignores {' and '.join(mutant.weights)}"
        case "subsample":
            return f"{call} reads only 1/{SUBSAMPLE_FACTOR} of its elements"


def is_fully_checked(record: Record, modes: tuple[Mode, ...] = MODES) -> bool:
    """Return whether mutants and other correct answers were tested in each audited mode among `modes`."""
    margins_by_mode = record.audit.margins if record.audit else {}
    for mode, margins in margins_by_mode.items():
        if mode in modes and not margins.variants:
            return False
    return bool(margins_by_mode)


def compute_safe_range(record: Record, modes: tuple[Mode, ...] = MODES) -> SafeRange | None:
    """Return the tolerances that grade the task correctly in all of `modes`, or None if there are none."""
    audit = record.audit
    return _to_safe_range(audit, *get_defect_free_interval(audit, modes)) if audit else None


def _to_safe_range(audit: Audit, correct_output_margin: float, high: float) -> SafeRange | None:
    low = max(audit.rounding, correct_output_margin)
    has_range = low < high < inf and correct_output_margin <= MAX_NONDETERMINISM_MARGIN
    return SafeRange(low, high) if has_range else None


def get_defect_free_interval(audit: Audit, modes: tuple[Mode, ...] = MODES) -> tuple[float, float]:
    """Return `(low, high)` such that there is no defect at any tolerance `low <= t < high`.

    `high` is infinite if none of `modes` was audited.
    """
    low, high = _get_audit_interval(audit, modes)
    for _, other_audit in audit.other_seeds:
        other_low, other_high = _get_audit_interval(other_audit, modes)
        low, high = max(low, other_low), min(high, other_high)
    return low, high


def _get_audit_interval(audit: Audit, modes: tuple[Mode, ...]) -> tuple[float, float]:
    low, high = 0.0, inf
    previous_margins = None
    for mode in modes:
        # Most programs have the same margins in both modes.
        if (margins := audit.margins.get(mode)) and margins != previous_margins:
            previous_margins = margins
            mode_low, mode_high = _get_mode_interval(audit, margins)
            low, high = max(low, mode_low), min(high, mode_high)
    return low, high


def _get_mode_interval(audit: Audit, margins: Margins) -> tuple[float, float]:
    low = max(margins.noise, margins.randomness)
    high = min(margins.trivial_output_margin, margins.constant_lower_bound, _get_nonfinite_bound(margins))
    if variants := margins.variants:
        low = max(low, variants.exact or 0.0, variants.ambiguity.margin if variants.ambiguity else 0.0)
        high = min([high, *(mutant.margin for mutant in get_wrong_mutants(audit, margins))])
    has_no_range = audit.empty_output or audit.fixed_inputs or (variants and variants.only_views)
    return low, 0.0 if has_no_range else high


def _get_nonfinite_bound(margins: Margins) -> float:
    """Return the lowest tolerance at which non-finite values are a defect. For a mask's it is above 0."""
    if not margins.nonfinite:
        return inf
    return (margins.variants and margins.variants.finite_variation) or 0.0


def _find_notes(
    task: TaskLike, record: Record, tolerance: float, modes: tuple[Mode, ...]
) -> Iterator[Finding]:
    if profile := record.profile:
        if unused_labels := find_unused_labels(task.ops or (), profile.uses):
            yield Finding("label-mismatch", f"the program never uses {', '.join(unused_labels)}")
        conditions = {
            "mutates-inputs": profile.mutates_inputs,
            "nested-inputs": profile.nested_inputs,
            "host-output": profile.host_output,
            "multi-output": len(profile.outputs) > 1,
        }
        if any(conditions.values()):
            yield from (Finding(code, NOTE_DESCRIPTIONS[code]) for code in conditions if conditions[code])
    if audit := record.audit:
        if audit.mode_gap > tolerance:
            yield Finding("mode-dependent", f"eval and train mode differ by {_format_margin(audit.mode_gap)}")
        if any(
            margins.constant_lower_bound <= tolerance < margins.best_constant_margin
            for mode, margins in audit.margins.items()
            if mode in modes
        ):
            yield Finding("near-constant", NOTE_DESCRIPTIONS["near-constant"])
        yield from _find_variant_notes(record, audit, tolerance, modes)
    if (eager := record.eager) and eager.is_launch_bound:
        yield Finding("launch-bound", f"{eager.launch_us:.0f} µs to launch, {eager.median_us:.0f} µs to run")
    if record.compile_failure:
        yield Finding("compile-failed", record.compile_failure.message)


def _find_variant_notes(
    record: Record, audit: Audit, tolerance: float, modes: tuple[Mode, ...]
) -> Iterator[Finding]:
    redundant_mutants = []
    for mode, margins in audit.margins.items():
        if mode in modes and (variants := margins.variants) and variants.mutants:
            # Two results that round differently can each be off by the error of the reference.
            rounding_margin = 2 * max(audit.rounding, variants.exact or 0.0)
            # An affine mutant that nothing exposes only shows that its operator is affine.
            redundant_mutants += [
                mutant
                for mutant in variants.mutants
                if mutant.margin <= tolerance
                and mutant.perturbed_margin is not None
                and mutant.perturbed_margin <= rounding_margin
                and mutant.mutation != "affine"
            ]
    if redundant_mutants:
        wrong_descriptions = {
            describe_mutant(mutant)
            for mode, margins in audit.margins.items()
            if mode in modes
            for mutant in get_wrong_mutants(audit, margins)
        }
        if mutants := [each for each in redundant_mutants if describe_mutant(each) not in wrong_descriptions]:
            detail = f"{NOTE_DESCRIPTIONS['redundant-op']}: {_describe_mutants(mutants)}"
            yield Finding("redundant-op", detail)
    if not is_fully_checked(record, modes):
        is_outdated = audit.tolerance is None
        cause = (
            f"kcur {record.environment.kcur} did not have these checks"
            if is_outdated
            else "they could not run"
        )
        yield Finding("partly-checked", f"{NOTE_DESCRIPTIONS['partly-checked']}, because {cause}")


def _describe_mutants(mutants: list[Mutant]) -> str:
    """Describe one mutant for each of the first few calls, and count the other calls."""
    mutants_by_call: dict[object, Mutant] = {}
    for mutant in mutants:
        mutants_by_call.setdefault((mutant.line, mutant.operator, bool(mutant.weights)), mutant)
    clauses = [
        describe_mutant(mutant) for mutant in list(mutants_by_call.values())[:_MAX_DESCRIBED_MUTANT_COUNT]
    ]
    remaining_count = len(mutants_by_call) - len(clauses)
    return "; ".join(clauses) + (f"; and {remaining_count} more" if remaining_count else "")


def _format_call(operator: str, line: int | None) -> str:
    return operator.strip("_") + (f" on line {line}" if line else "")


def _format_margin(margin: float) -> str:
    return f"{margin:.2g}" if margin < MARGIN_CAP else f"{MARGIN_CAP:g} or more"


def _format_comparison(margin: float, tolerance: float) -> str:
    """Format `margin` and `tolerance`, with more digits if rounding would reverse their order."""
    margin_text = _format_margin(margin)
    if margin < MARGIN_CAP and (float(margin_text) <= tolerance) != (margin <= tolerance):
        margin_text = f"{margin:g}"
    return f"{margin_text}, and the tolerance is {tolerance:g}"
