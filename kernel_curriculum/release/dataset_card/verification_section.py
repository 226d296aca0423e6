"""The dataset card's section on verification: the results, and exactly which checks produced them."""

from collections import Counter
from collections.abc import Iterator

from ...curriculum.layout import VERIFICATION_CONFIG
from ...defaults import DEFAULT_TOLERANCE
from ...findings.records import MODES, Environment, Mode
from ...findings.rules import DEFECT_DESCRIPTIONS, NOTE_DESCRIPTIONS
from ...findings.summary import RunConditions, VerificationCounts
from ...utils.text_format import format_count, format_truncated_list
from ..parquet.verification_export import CheckCounts, VerificationExport
from .markdown import escape_text, format_bullet_list, format_table

_MAX_DISPLAYED_TASK_IDS = 10
# Each column of unverified tasks, with the sentence that explains it.
_UNVERIFIED_COLUMNS = {
    "partly checked": "A partly checked task ran and showed no defect, but did not have every check below.",
    "skipped": "A skipped task could not be checked in the environment that was used.",
    "stale record": "A task with a stale record was edited after it was verified.",
    "missing record": "A task with a missing record was never verified.",
}


def render_verification(verification: VerificationExport | None) -> Iterator[str]:
    """Yield the section's Markdown blocks. `verification` is None if the curriculum has no records."""
    if verification is None:
        yield "Not verified: `kcur verify` has recorded no results for these tasks."
        return
    yield (
        "A task has a *defect* if a grader could accept a wrong output for it, or could not recognize a "
        f"correct one. At the tolerance used here, {DEFAULT_TOLERANCE:g}, an output passes if every element "
        f"satisfies `|actual - expected| <= {DEFAULT_TOLERANCE:g} * (1 + |expected|)`. "
        "Defective tasks are reported below and remain in their configs."
    )
    yield from _render_counts(verification.counts_by_config)
    if run_counts := verification.run_counts:
        yield "### What was checked"
        yield format_bullet_list([*_describe_runs(run_counts), *_describe_checks(verification.check_counts)])
    if verification.check_counts.fully_checked_task_count:
        yield "*No defect found* refers to these checks. A wrong program of another kind may still pass."
    for config_name, counts in verification.counts_by_config.items():
        yield from _render_findings(config_name, counts)


def _render_counts(counts_by_config: dict[str, VerificationCounts]) -> Iterator[str]:
    unverified_rows = [_get_unverified_counts(counts) for counts in counts_by_config.values()]
    yield format_table(
        ["config", "no defect found", "defective", "failed to run", *_UNVERIFIED_COLUMNS],
        [
            [f"`{name}`", counts.sound, counts.defective, counts.broken_count, *unverified_counts]
            for (name, counts), unverified_counts in zip(
                counts_by_config.items(), unverified_rows, strict=True
            )
        ],
    )
    columns = zip(_UNVERIFIED_COLUMNS.values(), *unverified_rows, strict=True)
    if sentences := [sentence for sentence, *task_counts in columns if any(task_counts)]:
        yield " ".join(["**The tasks in the last four columns are not verified.**", *sentences])


def _get_unverified_counts(counts: VerificationCounts) -> list[int]:
    status_counts = (counts.statuses.get(status, 0) for status in ("skipped", "stale", "missing"))
    return [counts.partly_checked_count, *status_counts]


def _describe_runs(run_counts: Counter[RunConditions]) -> Iterator[str]:
    task_counts: Counter[tuple[Environment, tuple[Mode, ...]]] = Counter()
    for conditions, task_count in run_counts.items():
        task_counts[conditions.environment, conditions.modes] += task_count
    for (environment, modes), task_count in task_counts.most_common():
        yield _describe_run(environment, modes, task_count)
    if task_count := sum(count for conditions, count in run_counts.items() if conditions.is_undersampled):
        yield (
            f"**The findings of {_format_task_count(task_count)} rest on too few input samples**, because "
            "the samples were taken for another tolerance."
        )


def _describe_run(environment: Environment, modes: tuple[Mode, ...], task_count: int) -> str:
    hardware = escape_text(environment.hardware) if environment.device == "cuda" else "**a CPU, not a GPU**"
    versions = {
        "driver": environment.driver,
        "CUDA": environment.cuda,
        "torch": environment.torch,
        "kcur": environment.kcur,
    }
    software = ", ".join(f"{name} {escape_text(version)}" for name, version in versions.items() if version)
    mode_phrase = f"in {' and '.join(modes)} mode"
    if len(modes) != len(MODES):
        mode_phrase = f"**{mode_phrase} only**"
    return f"{_format_task_count(task_count)} ran on {hardware}, {mode_phrase} ({software})."


def _describe_checks(counts: CheckCounts) -> Iterator[str]:
    if counts.audited_task_count:
        yield (
            f"Trivial outputs, on {_format_task_count(counts.audited_task_count)}: all zeros, the output for "
            "other inputs, and an input. The same runs looked for NaN, infinity, nondeterminism and "
            "fixed inputs."
        )
    if counts.fully_checked_task_count:
        tasks = _format_task_count(counts.fully_checked_task_count)
        sampled_tasks = _format_task_count(counts.sampled_task_count)
        yield (
            f"Mutants, on {tasks}: {counts.tested_mutant_count:,} of "
            f"{format_count(counts.mutant_count, 'mutant')} tested"
            f"{f', with only a sample for {sampled_tasks}' if counts.sampled_task_count else ''}. "
            "A mutant is the reference with part of its computation left out, such as an operator or a bias. "
            "One that passes is a defect if other inputs or weights show that it is wrong."
        )
        yield (
            f"Other correct answers, on {tasks}: another valid result of an operator that has several, such "
            f"as an eigenvector's sign. For {counts.exact_result_task_count:,} of them, a more accurate "
            "result (float64, or float32 without TF32) could be computed and was compared too."
        )
    if partly_checked_count := counts.audited_task_count - counts.fully_checked_task_count:
        yield (
            "**Mutants and other correct answers were not tested on "
            f"{_format_task_count(partly_checked_count)}**, or not in every mode. kcur 0.2.0 and earlier did "
            "not have these checks, and they cannot run on every program. Such a task has the note "
            "`partly-checked` and no safe range, and may have more defects than are listed."
        )


def _render_findings(config_name: str, counts: VerificationCounts) -> Iterator[str]:
    if not counts.findings:
        return
    yield f"### `{config_name}`"
    defect_rows: list[list[str | int]] = [
        [f"`{code}`", DEFECT_DESCRIPTIONS[code], task_count, _format_task_ids(counts.findings[code])]
        for code, task_count in counts.defect_counts.items()
    ]
    if defect_rows:
        yield format_table(["defect", "meaning", "tasks", "ids"], defect_rows)
    if counts.curable:
        yield (
            f"A different tolerance removes the defects of {counts.curable:,} of the "
            f"{format_count(counts.defective, 'defective task')}. The columns `safe_tolerance_low` and "
            f"`safe_tolerance_high` of the config `{VERIFICATION_CONFIG}` give each task's safe range."
        )
    note_rows: list[list[str | int]] = [
        [f"`{code}`", NOTE_DESCRIPTIONS[code], task_count] for code, task_count in counts.note_counts.items()
    ]
    if note_rows:
        yield format_table(["note (not a defect)", "meaning", "tasks"], note_rows)


def _format_task_ids(task_ids: list[str]) -> str:
    return format_truncated_list(list(map(escape_text, task_ids)), _MAX_DISPLAYED_TASK_IDS)


def _format_task_count(count: int) -> str:
    return format_count(count, "task")
