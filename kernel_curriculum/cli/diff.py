"""The `kcur diff` command."""

from collections.abc import Sized
from typing import TYPE_CHECKING

import click

from .options import code_column_option, json_option
from .output import (
    apply_style,
    escape_control_characters,
    print_json,
    print_lines,
    print_table,
    show_progress,
)

if TYPE_CHECKING:
    from ..curate.diff import ConfigDiff

_MAX_DISPLAYED_TASKS = 20
_COLORS_BY_PREFIX = {"+": "green", "-": "red", "@": "cyan"}


@click.command("diff")
@click.argument("a", type=click.Path())
@click.argument("b", type=click.Path())
@click.option("--config", metavar="NAME", help="Compare only this config.")
@code_column_option
@click.option(
    "--all",
    "show_all",
    is_flag=True,
    help=f"List every task that differs, instead of the first {_MAX_DISPLAYED_TASKS} per kind of change.",
)
@json_option
def command(
    a: str, b: str, config: str | None, code_column: str | None, show_all: bool, as_json: bool
) -> int:
    """Show the tasks that were added, removed, changed or reordered between source A and source B.

    A source is a curriculum, a table (Parquet, JSONL, JSON, CSV or Arrow), a .py file, a directory of such
    files, or hf://datasets/OWNER/NAME@COMMIT[/PATH]. The command exits with code 1 if the sources differ.

    \b
    Example:
      kcur diff hf://datasets/OWNER/NAME@COMMIT .
    """
    from .. import diff

    with show_progress() as progress:
        result = diff(a, b, config=config, code_column=code_column, progress=progress)
    if as_json:
        print_json(result)
        return int(result.differs)
    summary_rows = []
    for name, config_diff in result.configs.items():
        if config_diff.differs:
            _print_config_diff(name, config_diff, None if show_all else _MAX_DISPLAYED_TASKS)
        task_lists: tuple[Sized, ...] = (
            config_diff.added,
            config_diff.removed,
            config_diff.changed,
            config_diff.reordered,
        )
        summary_rows.append((name, *map(len, task_lists), config_diff.unchanged))
    print_table(["config", "added", "removed", "changed", "reordered", "unchanged"], summary_rows)
    return int(result.differs)


def _print_config_diff(name: str, config_diff: "ConfigDiff", max_tasks: int | None) -> None:
    # The output is joined into two writes, because one write per line takes as long as the comparison.
    lines = [f"{name}: only in {config_diff.only_in.upper()}" if config_diff.only_in else f"{name}:"]
    tasks_by_kind = {
        "added": config_diff.added,
        "removed": config_diff.removed,
        "moved": config_diff.reordered,
        "changed": [f"{change.task_id} ({', '.join(change.columns)})" for change in config_diff.changed],
    }
    for kind, tasks in tasks_by_kind.items():
        lines += [f"  {kind:<8} {task}" for task in tasks[:max_tasks]]
        if max_tasks and len(tasks) > max_tasks:
            lines.append(f"  {kind:<8} {len(tasks) - max_tasks:,} more (use --all to list them)")
    if not any(tasks_by_kind.values()):
        lines.append("  the tasks and their order are the same, but the JSONL bytes and their hash differ")
    print_lines(lines)
    diff_lines = [
        apply_style(line, fg=_COLORS_BY_PREFIX[line[0]]) if line[:1] in _COLORS_BY_PREFIX else line
        for change in config_diff.changed[:max_tasks]
        if change.diff
        for line in escape_control_characters(change.diff).split("\n")
    ]
    click.echo("\n".join([*diff_lines, ""]))
