"""The warnings and next steps that `select` returns with a selection."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...curriculum.metadata.provenance import SelectOptions
from ...defaults import DEFAULT_TOLERANCE
from ...findings.rules import find_defects
from ...findings.summary import count_run_conditions, format_coverage_warnings
from ...utils.text_format import format_count, format_truncated_list
from .filters import Exclusion, UnanalyzedTask
from .output_rows import find_mixed_type_columns
from .task_entries import TaskEntry
from .where_expression import WhereExpression

_MAX_LISTED_TASKS = 5


def iter_repair_notes(
    entries: Sequence[TaskEntry], exclusions: Sequence[Exclusion], directory: Path, tolerance: float
) -> Iterator[str]:
    """Yield how to repair the defective tasks, whether they are among `entries` or were dropped."""
    if count := sum(exclusion.kind == "defective" for exclusion in exclusions):
        yield (
            f"Dropped {format_count(count, 'defective task')}. To fix such tasks instead, "
            "select with --keep-repairable, then run `kcur repair`."
        )
    records = [entry.record for entry in entries if entry.record]
    if defective_records := [record for record in records if any(find_defects(record, tolerance))]:
        device_flag = "--cpu" if defective_records[0].environment.device == "cpu" else "--gpu"
        tolerance_option = "" if tolerance == DEFAULT_TOLERANCE else f" --tolerance {tolerance:g}"
        yield (
            f"{len(defective_records):,} of the {len(entries):,} selected tasks are defective. Next: "
            f"kcur repair {shlex.quote(str(directory))} {device_flag}{tolerance_option} --drop-unrepaired"
        )


def iter_analysis_notes(unanalyzed_tasks: Sequence[UnanalyzedTask], *, has_exclude: bool) -> Iterator[str]:
    """Yield a warning for the evaluation tasks that could not be analyzed, and one for the other tasks."""
    consequences = {
        True: "so a rewritten copy may remain among the selected tasks",
        False: "and dropped them" if has_exclude else "so the holdout may overlap with the main config",
    }
    for is_evaluation_task, consequence in consequences.items():
        if tasks := [task for task in unanalyzed_tasks if task.is_evaluation_task == is_evaluation_task]:
            count = format_count(len(tasks), "evaluation task" if is_evaluation_task else "task")
            descriptions = [f"{task.task_id} ({task.reason})" for task in tasks]
            yield (
                f"{'--exclude' if has_exclude else '--holdout'} could not analyze {count}, {consequence}: "
                f"{format_truncated_list(descriptions, _MAX_LISTED_TASKS)}."
            )


def iter_selection_notes(
    entries: Sequence[TaskEntry],
    options: SelectOptions,
    expression: WhereExpression | None,
    *,
    has_pass_rates: bool,
) -> Iterator[str]:
    """Yield warnings about the selected `entries`."""
    selection = f"the {len(entries):,} selected tasks"
    if count := sum(entry.record is None for entry in entries):
        yield f"{count:,} of {selection} have no verification record, so they may be broken or defective."
    run_counts = count_run_conditions((entry.record for entry in entries), options.tolerance)
    yield from format_coverage_warnings(run_counts, selection)
    if count := sum(entry.task.row.get("ops") is None for entry in entries):
        yield (
            f"{count:,} of {selection} have no `ops` and therefore no level. "
            "For those with a record, the traced operator count is written to the column `_traced_ops`."
        )
    if columns := find_mixed_type_columns(entries):
        yield f"These columns have no single Parquet type and are written as text: {', '.join(columns)}."
    if expression:
        for name, count in expression.missing_value_counts.items():
            yield f"{count:,} tasks have no `{name}`, so they fail any --where comparison with it."
        if expression.timing_hardware:
            yield f"--where used the timings that were measured on {expression.timing_hardware}."
    if options.order.endswith("-first"):
        if has_pass_rates:
            if count := sum(entry.pass_rate is None for entry in entries):
                yield f"{count:,} of {selection} have no pass rate and are ordered last."
        elif count := sum(entry.profile is None for entry in entries):
            yield f"{count:,} of {selection} have no traced operators or FLOPs and are ordered by `ops` only."
