"""The `kcur repair` command."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..utils.text_format import format_count, format_truncated_list
from .options import (
    PATH_TYPE,
    cpu_option,
    create_timeout_option,
    create_tolerance_option,
    create_workers_option,
    drop_unset_options,
    json_option,
    no_sandbox_option,
    parse_device_flags,
)
from .output import print_json, print_line, print_lines, print_table, show_progress

if TYPE_CHECKING:
    from ..curate.repair.repair import RepairResult

_MAX_DETAILED_TASKS = 5
_MAX_DISPLAYED_EXAMPLES = 3


@click.command("repair")
@click.argument("directory", metavar="[DIR]", required=False, type=PATH_TYPE)
@click.option("--gpu", is_flag=True, help="Run on all visible GPUs.")
@cpu_option
@click.option("--task", "tasks", metavar="ID", multiple=True, help="Repair only this task. Repeatable.")
@create_tolerance_option()
@click.option(
    "--drop-unrepaired", is_flag=True, help="Remove the tasks that stay defective or raise an error."
)
@click.option("--dry-run", is_flag=True, help="Print the diffs, and write nothing.")
@create_timeout_option("The time limit for each version of a task.")
@create_workers_option()
@no_sandbox_option
@json_option
def command(
    directory: Path | None, gpu: bool, cpu: bool, no_sandbox: bool, as_json: bool, **options: Any
) -> None:
    """Repair the defective tasks of the curriculum in DIR, which defaults to the current directory.

    A repair is a few lines that change how a task samples its inputs or initializes its weights, so that
    wrong kernels fail in any harness. It never changes forward, a shape or a dtype. Each repair is verified,
    and recorded as a patch. Run the same command again to resume after an interruption.

    \b
    Example:
      kcur repair --gpu --dry-run
      kcur repair --gpu --drop-unrepaired
    """
    from .. import repair

    if (device := parse_device_flags(gpu, cpu)) is None:
        raise click.UsageError("Pass --gpu or --cpu. A repair runs each task on real values.")
    options = drop_unset_options(**options, folder=directory)
    with show_progress() as progress:
        result = repair(**options, device=device, sandbox=not no_sandbox, progress=progress)
    if as_json:
        print_json(result)
        return
    if result.dry_run or len(result.repaired) <= _MAX_DETAILED_TASKS:
        for task in result.repaired:
            print_line(f"{task.task_id}: {', '.join(task.defects)}")
            print_lines([*(line.rstrip("\r") for line in task.diff.split("\n")), ""])
    _print_totals(result)
    _print_unrepaired_tasks(result)
    _print_next_step(result)


def _print_totals(result: RepairResult) -> None:
    from ..curriculum.metadata.provenance import REPAIR_KIND_DESCRIPTIONS

    print_line(
        f"Checked {format_count(result.task_count, 'task')} on {result.environment.gpu or 'the CPU'} "
        f"in {result.seconds:g} s, at tolerance {result.tolerance:g}"
    )
    unchanged_count = result.task_count - len(result.repaired) - len(result.unrepaired)
    print_line(
        f"{unchanged_count:,} with no defect found, {len(result.repaired):,} "
        f"{'repairable' if result.dry_run else 'repaired'}, {len(result.unrepaired):,} not repaired"
    )
    task_ids_by_change = defaultdict(list)
    for task in result.repaired:
        task_ids_by_change[REPAIR_KIND_DESCRIPTIONS[task.kind]].append(task.task_id)
    _print_groups("repaired by changing", task_ids_by_change)


def _print_unrepaired_tasks(result: RepairResult) -> None:
    from ..curate.repair.obstacles import OBSTACLE_DESCRIPTIONS

    if len(result.unrepaired) > _MAX_DETAILED_TASKS:
        task_ids_by_reason = defaultdict(list)
        for task in result.unrepaired:
            task_ids_by_reason[OBSTACLE_DESCRIPTIONS[task.code]].append(task.task_id)
        _print_groups("not repaired because", task_ids_by_reason)
    elif result.unrepaired:
        print_line()
        for task in result.unrepaired:
            print_line(f"{task.task_id} was not repaired, because {task.reason}.")


def _print_groups(header: str, task_ids_by_label: dict[str, list[str]]) -> None:
    if task_ids_by_label:
        print_line()
        groups = sorted(task_ids_by_label.items(), key=lambda group: -len(group[1]))
        rows = [(label, len(ids), ", ".join(ids[:_MAX_DISPLAYED_EXAMPLES])) for label, ids in groups]
        print_table([header, "tasks", "examples"], rows)


def _print_next_step(result: RepairResult) -> None:
    print_line()
    if dropped_ids := [task.task_id for task in result.unrepaired if task.dropped]:
        verb = "Would drop" if result.dry_run else "Dropped"
        print_line(f"{verb} {format_truncated_list(dropped_ids, _MAX_DETAILED_TASKS)}.")
    if result.configs:
        print_line(f"Patched {', '.join(config.name for config in result.configs)}.")
    else:
        print_line("This dry run wrote nothing." if result.dry_run else "No task was changed.")
    if any(not task.dropped and (task.defects or task.code == "broken") for task in result.unrepaired):
        print_line("To remove the unrepaired tasks, add --drop-unrepaired. To edit one, use `kcur patch`.")
    if not result.dry_run:
        print_line("Next: run `kcur build`, or `kcur report` to review the tasks.")
