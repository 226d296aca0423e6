"""The `kcur verify` command."""

from __future__ import annotations

import sys
import textwrap
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from ..defaults import DEFAULT_SEED
from ..findings.record_store import RECORDS_FILE
from ..findings.records import MODES
from ..utils.text_format import format_count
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
from .output import print_json, print_line, print_table, show_progress

if TYPE_CHECKING:
    from ..findings.records import Audit
    from ..verification.results import TaskResult, VerifyResult

_MAX_DISPLAYED_EXAMPLES = 3
_MAX_DISPLAYED_FAILURES = 5
_MAX_DISPLAYED_LEAVES = 8
_MAX_DISPLAYED_MUTANTS = 8
_MAX_FAILURE_MESSAGE_LENGTH = 140


@click.command("verify")
@click.argument("source", required=False, type=click.Path())
@click.option("--gpu", is_flag=True, help="Run on all visible GPUs.")
@cpu_option
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    metavar="FILE",
    help="The file that stores the measurements, as one record per program.  "
    f"[default: {RECORDS_FILE}, if SOURCE is a local curriculum]",
)
@click.option(
    "--config", "configs", metavar="NAME", multiple=True, help="Verify only this config. Repeatable."
)
@click.option("--task", "tasks", metavar="ID", multiple=True, help="Verify only this task. Repeatable.")
@click.option("--limit", type=int, metavar="N", help="Verify only the first N tasks.")
@code_column_option
@create_tolerance_option()
@click.option("--mode", type=click.Choice(MODES), help="Verify only in this PyTorch mode.  [default: both]")
@click.option(
    "--seed", type=int, default=DEFAULT_SEED, show_default=True, help="The seed for weights and inputs."
)
@click.option("--time", is_flag=True, help="Also time each task in eager mode.")
@click.option("--compile", is_flag=True, help="Also time each task in eager mode and with torch.compile.")
@create_timeout_option("The time limit per task.")
@create_workers_option()
@click.option(
    "--isolate", is_flag=True, help="Run each task in a new process, and generate inputs on the CPU."
)
@no_sandbox_option
@ray_option
@click.option("--rerun", is_flag=True, help="Also run the tasks that already have a record.")
@click.option(
    "--strict", is_flag=True, help="Exit with code 1 unless all checks ran on every task and found no defect."
)
@json_option
def command(gpu: bool, cpu: bool, no_sandbox: bool, as_json: bool, **options: Any) -> int:
    """Run every task in SOURCE in a sandbox, and report those that are broken or defective.

    A broken task fails to run, which makes the exit code 1. A defective task cannot tell a correct kernel
    from an incorrect one, for example because a kernel that skips an operator is within the tolerance. SOURCE
    defaults to the current directory.

    Without --gpu or --cpu, the command does a dry run that checks only shapes. Run the same command again to
    resume after an interruption. Changing --tolerance re-evaluates the stored records, and runs only the
    tasks that need more samples for it.

    \b
    Example:
      kcur verify tasks.parquet --gpu -o records.jsonl
    """
    from .. import verify

    options = drop_unset_options(**options, device=parse_device_flags(gpu, cpu))
    # Ray prints messages about lost nodes to stdout, which is reserved for the result.
    with show_progress() as progress, redirect_stdout(sys.stderr):
        result = verify(**options, sandbox=not no_sandbox, progress=progress)
    if as_json:
        print_json(result)
    else:
        _print_totals(result)
        _print_failures(result)
        _print_findings(result)
        if len(result.tasks) == 1:
            _print_task_details(result.tasks[0])
        print_line()
        _print_next_steps(result, is_strict=options["strict"])
    return 0 if result.ok else 1


def _print_totals(result: VerifyResult) -> None:
    summary = result.summary
    tasks = format_count(summary.tasks, "task")
    programs = format_count(summary.programs, "distinct program")
    if summary.reused:
        programs += f", {summary.reused:,} from earlier records"
    device = f"on {result.environment.gpu or 'the CPU'}" if summary.judged_values else "in a dry run"
    print_line(f"Checked {tasks} ({programs}) {device} in {summary.seconds:g} s")
    print_line(", ".join(f"{count:,} {status}" for status, count in summary.statuses.items()))


def _print_failures(result: VerifyResult) -> None:
    failures = [(task.task_id, task.status, task.failure) for task in result.tasks if task.failure]
    failures.sort(key=lambda failure: failure[1] == "skipped")
    failures += [(task_id, "not timed", failure) for task_id, failure in result.untimed.items()]
    for task_id, status, failure in failures[:_MAX_DISPLAYED_FAILURES]:
        message = textwrap.shorten(str(failure), _MAX_FAILURE_MESSAGE_LENGTH, placeholder=" ...")
        print_line(f"  {task_id}: {status} in {message}")
    if len(failures) > _MAX_DISPLAYED_FAILURES:
        print_line(f"  and {len(failures) - _MAX_DISPLAYED_FAILURES:,} more")


def _print_findings(result: VerifyResult) -> None:
    summary = result.summary
    if summary.defects:
        print_line()
        print_table(
            [f"defect at tolerance {summary.tolerance:g}", "tasks", "examples"],
            [(code, count, _format_examples(result.tasks, code)) for code, count in summary.defects.items()],
        )
    elif summary.judged_values and "ok" in summary.statuses:
        suffix = ", but some checks could not run" if "partly-checked" in summary.notes else ""
        print_line(f"No defects at tolerance {summary.tolerance:g}{suffix}.")
    if summary.notes:
        print_line("Notes: " + ", ".join(f"{count:,} {code}" for code, count in summary.notes.items()))


def _format_examples(tasks: list[TaskResult], finding_code: str) -> str:
    task_ids = [
        task.task_id for task in tasks if any(finding.code == finding_code for finding in task.findings)
    ]
    return ", ".join(task_ids[:_MAX_DISPLAYED_EXAMPLES])


def _print_task_details(task: TaskResult) -> None:
    if profile := task.profile:
        inputs = ", ".join(map(str, profile.inputs[:_MAX_DISPLAYED_LEAVES]))
        outputs = ", ".join(map(str, profile.outputs[:_MAX_DISPLAYED_LEAVES]))
        print_line(f"\n{inputs} -> {outputs}; {profile.parameters:,} parameters, {profile.flops:,} FLOPs")
    for name, timing in (("eager", task.eager), ("torch.compile", task.compiled)):
        if timing:
            print_line(f"{name}: {timing.median_us:,.1f} µs, spread {timing.spread_us:,.1f} µs")
    for finding in task.findings:
        mode_suffix = f" ({finding.modes[0]})" if len(finding.modes) == 1 else ""
        print_line(f"{finding.code}{mode_suffix}: {finding.detail}")
    if task.audit:
        _print_mutants(task.audit)
    if safe_range := task.safe_range:
        print_line(f"Safe range: no defects if {safe_range.low:.2g} <= tolerance < {safe_range.high:.2g}")
    elif task.audit:
        print_line("Safe range: none")


def _print_mutants(audit: Audit) -> None:
    from ..findings.rules import describe_mutant

    all_variants = {mode: margins.variants for mode, margins in audit.margins.items() if margins.variants}
    counts = [
        f"{x.tested_mutant_count:,} of {x.mutant_count:,} in {mode} mode" for mode, x in all_variants.items()
    ]
    if counts:
        print_line(f"Mutants tested: {', '.join(counts)}")
    perturbations = {
        describe_mutant(mutant): mutant.exposed_by
        for variants in all_variants.values()
        for mutant in variants.mutants
        if mutant.exposed_by
    }
    for description, perturbation in list(perturbations.items())[:_MAX_DISPLAYED_MUTANTS]:
        print_line(f"  {description}: passes, but fails with {perturbation}")


def _print_next_steps(result: VerifyResult, *, is_strict: bool) -> None:
    summary = result.summary
    if not summary.judged_values:
        suffix = ", so it cannot pass --strict" if is_strict else ""
        print_line(f"This dry run checked only shapes{suffix}. Add --gpu or --cpu to find defective tasks.")
        return
    if summary.defective:
        defective_tasks = format_count(summary.defective, "defective task")
        print_line(f"{defective_tasks}; a different tolerance fixes {summary.curable:,} of them.")
    if result.output is None:
        print_line("No records were saved. Add -o FILE to save them for resuming and for `kcur select`.")
    else:
        print_line(f"Records are in {result.output}.")
    is_in_curriculum = result.output is not None and result.output.name == RECORDS_FILE
    repair_command = f"`kcur repair {'--gpu' if result.environment.gpu else '--cpu'}`"
    if len(result.tasks) > 1 and (summary.defective or set(summary.statuses) != {"ok"}):
        print_line("To see one task's details, add --task ID.")
    if summary.defective and is_in_curriculum:
        print_line(f"Next: run {repair_command} to fix the defective tasks.")
    elif summary.defective:
        print_line(
            f"Next: run `kcur select SOURCE --verified FILE --keep-repairable`, then {repair_command}."
        )
    elif is_in_curriculum and set(summary.statuses) != {"ok"}:
        print_line("Next: run `kcur patch` to fix or drop the tasks that did not run.")
    elif is_in_curriculum:
        print_line("Next: run `kcur build` to include these results in the release and its dataset card.")
    elif result.output:
        print_line("Next: run `kcur select SOURCE --verified FILE` to create a curriculum from these tasks.")
