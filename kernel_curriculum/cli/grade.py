"""The `kcur grade` command."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from ..defaults import DEFAULT_GRADING_MODE
from ..errors import UnavailableError
from ..findings.records import MODES
from ..utils.text_format import format_count, format_truncated_list
from .options import (
    code_column_option,
    cpu_option,
    create_timeout_option,
    create_tolerance_option,
    create_workers_option,
    drop_unset_options,
    json_option,
    no_sandbox_option,
    parse_device_flags,
    ray_option,
)
from .output import print_json, print_line, print_lines, print_table, show_progress

if TYPE_CHECKING:
    from ..grading.report import GradeReport, Metrics
    from ..grading.results import Grade

_MAX_DISPLAYED_ERRORS = 8
_MAX_DISPLAYED_ERROR_LINES = 12
_MAX_DISPLAYED_TASK_IDS = 5
_DISPLAYED_K_VALUES = (1, 5, 10, 100)


@click.command("grade")
@click.argument("source", type=click.Path())
@click.argument("candidates", metavar="SAMPLES...", nargs=-1, required=True, type=click.Path())
@click.option("--task", metavar="ID", help="Grade only this task. Candidates without a task_id use it.")
@click.option("--config", metavar="NAME", help="The config that contains the tasks.")
@code_column_option
@click.option("--gpu", is_flag=True, help="Run on all visible GPUs.  [default]")
@cpu_option
@click.option(
    "--mode",
    type=click.Choice(MODES),
    default=DEFAULT_GRADING_MODE,
    show_default=True,
    help="Run the reference and the candidates in this PyTorch mode.",
)
@create_tolerance_option(
    "The atol and rtol for comparing outputs. It is lowered if it would accept a trivial output, such as "
    "zeros."
)
@click.option(
    "--require-kernel",
    type=float,
    metavar="FRACTION",
    help="Fail a candidate that spends less than this fraction of its time in its own kernels.",
)
@click.option(
    "--sweep",
    metavar="NAME=V1,V2",
    multiple=True,
    help="Grade once for each value of a module-level constant of the task or candidate. Repeatable.",
)
@click.option("--compile", is_flag=True, help="Also report the speedup over torch.compile.")
@click.option("--energy", is_flag=True, help="Also measure the energy per call.")
@click.option("--seed", type=int, help="The seed for weights and inputs.  [default: random per candidate]")
@create_timeout_option("The time limit per candidate, excluding the time to build its extensions.")
@create_workers_option()
@no_sandbox_option
@ray_option
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    metavar="FILE",
    help="Save each result as it finishes, and resume from FILE. A .jsonl file gets one row per sample, and "
    "any other file the whole report as JSON.",
)
@click.option("--rerun", is_flag=True, help="Also grade the samples that already have a result in FILE.")
@json_option
def command(
    gpu: bool, cpu: bool, no_sandbox: bool, sweep: tuple[str, ...], as_json: bool, **options: Any
) -> int:
    """Check each sample's output against its task in SOURCE, and time the samples that are correct.

    A sample defines the class `ModelNew`. SAMPLES are Python files, KernelBench run directories, or JSONL
    files whose rows have `task_id` and either `kernel_code` or `completion`, a model's whole reply.

    \b
    Examples:
      kcur grade tasks.parquet samples.jsonl -o results.jsonl
      kcur grade task.py softmax.py --sweep WARPS=4,8,16 --sweep width=256,4096
    """
    from .. import grade
    from ..grading.sweeps import parse_sweeps

    options = drop_unset_options(**options, device=parse_device_flags(gpu, cpu))
    # Ray reports a lost node on stdout, where it would corrupt the result.
    with show_progress() as progress, redirect_stdout(sys.stderr):
        report = grade(**options, sweep=parse_sweeps(sweep), sandbox=not no_sandbox, progress=progress)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if any(row.outcome == "infra-error" for row in report.rows):
        return UnavailableError.exit_code
    return 0 if report.ok else 1


def _print_report(report: GradeReport) -> None:
    subject = f"Task {report.task_id}" if report.task_id else format_count(len(report.rows), "sample")
    print_line(f"{subject}, in {report.mode} mode, on {report.environment.gpu or 'the CPU'}")
    for size in report.references:
        _print_size_table(report, size)
    if report.metrics and (len(report.rows) > 1 or not report.task_id):
        _print_metrics(report.metrics)
        _print_denominator(report, report.metrics)
    _print_errors(report)
    if report.selected and len(report.rows) > 1:
        print_line("\nFastest: " + "; ".join(row.variant for row in report.selected.values()))
    if report.reused_count:
        reused = format_count(report.reused_count, "saved result")
        print_line(f"\nReused {reused}. To grade every sample again, pass --rerun.")
    for note in report.notes:
        print_line(f"\n{note}")


def _print_metrics(metrics: Metrics) -> None:
    """Print one column for all tasks, and one for each level if there are several."""
    columns = {"all": metrics, **(metrics.by_level if len(metrics.by_level) > 1 else {})}
    k_values = sorted({k for k in (*_DISPLAYED_K_VALUES, metrics.max_k) if 1 <= k <= metrics.max_k})
    cells_by_column = [
        {
            "tasks scored": column.task_counts["scored"],
            **{f"pass@{k}": column.pass_at_k.get(str(k)) for k in k_values},
            **{f"fast_{p}": column.fast_p.get(p) for p in metrics.fast_p},
            "geomean speedup": column.geomean_speedup,
            **{
                f"samples: {outcome}": column.outcome_counts[outcome]
                for outcome, total_count in metrics.outcome_counts.items()
                if total_count
            },
        }
        for column in columns.values()
    ]
    print_line()
    print_table(
        ["metric", *columns],
        (
            [name, *(_round_optional(cells[name], 3) for cells in cells_by_column)]
            for name in cells_by_column[0]
        ),
    )


def _print_denominator(report: GradeReport, metrics: Metrics) -> None:
    """Print each kind of task and sample that the metrics leave out."""
    lines = []
    for status, description in (
        ("no-samples", "without a sample"),
        ("unjudgeable", "that cannot judge samples (unjudgeable)"),
        ("infra-error", "with only infra-errors"),
    ):
        if task_ids := [task.task_id for task in report.tasks if task.status == status]:
            examples = format_truncated_list(task_ids, _MAX_DISPLAYED_TASK_IDS)
            lines.append(f"  {format_count(len(task_ids), 'task')} {description}: {examples}")
    if infra_error_count := metrics.outcome_counts["infra-error"]:
        samples = format_count(infra_error_count, "sample")
        lines.append(f"  {samples} with an infra-error. Fix the cause, and run the command again.")
    if lines:
        scored_count = metrics.task_counts["scored"]
        print_line(
            f"\nThe metrics cover {scored_count:,} of {format_count(len(report.tasks), 'task')}. Left out:"
        )
        print_lines(lines)
        print_line(f"If those count as failed, pass@1 is {metrics.pass_at_1_lower_bound:.3g}.")
    scored_tasks = [task for task in report.tasks if task.status == "scored"]
    if any(task.sample_count > metrics.max_k for task in scored_tasks):
        task = min(scored_tasks, key=lambda task: task.sample_count - task.infra_error_count)
        graded = format_count(metrics.max_k, "graded sample")
        print_line(
            f"\npass@k stops at k = {metrics.max_k}, because the task {task.task_id} has only {graded}."
        )


def _print_errors(report: GradeReport) -> None:
    """Print each distinct error. A run of several tasks shows only those that are not a sample's fault."""
    variants_by_error = {
        row.error: row.variant if report.task_id else f"{row.variant} (task {row.task_id})"
        for row in reversed(report.rows)
        if row.error and (report.task_id or row.outcome in ("unjudgeable", "infra-error"))
    }
    for error, variant in list(reversed(variants_by_error.items()))[:_MAX_DISPLAYED_ERRORS]:
        print_line(f"\n{variant}:")
        print_lines(f"  {line}" for line in error.splitlines()[:_MAX_DISPLAYED_ERROR_LINES])
    if (omitted_count := len(variants_by_error) - _MAX_DISPLAYED_ERRORS) > 0:
        print_line(f"\nAnd {omitted_count:,} more. Use --json or -o to see every error.")


def _print_size_table(report: GradeReport, size: str) -> None:
    """Print the variants and baselines at one task size, fastest first, omitting empty columns."""
    from ..grading.report import DEFAULT_SIZE_LABEL

    baseline = report.references[size]
    rows = [row for row in report.rows if row.size == size]
    rows.sort(key=lambda row: (not row.passed, -(row.speedup or 0)))
    labeled_grades: list[tuple[str, Grade | None]] = [(row.variant, row) for row in rows]
    eager_label = "(eager)" if baseline.precision == "default" else f"(eager, {baseline.precision})"
    labeled_grades += [(eager_label, baseline.eager), ("(torch.compile)", baseline.compiled)]
    table = [_build_table_row(label, grade) for label, grade in labeled_grades if grade]
    headers = [header for header in table[0] if any(cells[header] is not None for cells in table)]
    title_parts = [] if size == DEFAULT_SIZE_LABEL else [size]
    if baseline.eager.tolerance is not None:
        title_parts.append(f"tolerance {baseline.eager.tolerance:.2g}")
    print_line("\n" + ", ".join(title_parts))
    print_table(headers, ([cells[header] for header in headers] for cells in table))


def _build_table_row(label: str, grade: Grade) -> dict[str, object]:
    return {
        "variant": label,
        "outcome": grade.outcome,
        "time µs": _round_optional(grade.cuda_us, 1),
        "spread µs": _round_optional(grade.spread_us, 1),
        "peak MiB": round(grade.peak_memory_bytes / 2**20, 1) if grade.peak_memory_bytes else None,
        "x eager": _round_optional(grade.speedup, 2),
        "x compile": _round_optional(grade.speedup_over_compile, 2),
        "custom fraction": _round_optional(grade.own_kernel_time_share, 2) if grade.speedup else None,
        "decoy kernel": "yes" if grade.decoy_kernel else None,
        "registers": grade.n_regs,
        "spills": grade.n_spills,
        "shared bytes": grade.shared_bytes,
        "mJ/call": round(1000 * grade.energy.joules_per_call, 2) if grade.energy else None,
    }


def _round_optional(value: float | None, digit_count: int) -> float | None:
    return None if value is None else round(value, digit_count)
