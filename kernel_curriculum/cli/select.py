"""The `kcur select` command."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from ..curriculum.metadata.provenance import TaskOrder
from ..defaults import DEFAULT_SEED
from ..tasks.task import LEVELS
from .options import (
    PATH_TYPE,
    code_column_option,
    create_tolerance_option,
    directory_option,
    drop_unset_options,
    json_option,
    verified_option,
)
from .output import print_json, print_line, print_table, show_progress

if TYPE_CHECKING:
    from ..curate.selection.select import SelectResult

_MAX_DISPLAYED_EXCLUSIONS_PER_KIND = 5


@click.command("select")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path())
@click.option("--name", required=True, metavar="NAME", help="The name of the new config.")
@directory_option
@click.option(
    "--config",
    multiple=True,
    metavar="NAME",
    help="Read only this config from a source that has several. Repeatable.",
)
@code_column_option
@click.option(
    "--level",
    multiple=True,
    metavar="|".join(level.removeprefix("L") for level in LEVELS),
    help="Keep only tasks of this level, which depends on the length of their `ops` list. Repeatable.",
)
@click.option(
    "--where", metavar="EXPR", help="Keep only tasks for which this is true, such as 'eager_ms > 0.5'."
)
@click.option(
    "--exclude",
    type=click.Path(),
    multiple=True,
    metavar="SOURCE",
    help="Drop tasks that do the same computation as a task in this source, such as your evaluation set. "
    "Repeatable.",
)
@verified_option
@create_tolerance_option()
@click.option(
    "--keep-duplicates", is_flag=True, help="Keep programs that differ only in comments or formatting."
)
@click.option("--keep-defects", is_flag=True, help="Keep tasks that are broken, skipped or defective.")
@click.option(
    "--keep-repairable",
    is_flag=True,
    help="Keep defective tasks for `kcur repair` to fix, but drop broken and skipped ones.",
)
@click.option("--count", type=int, metavar="N", help="Sample N tasks at random.  [default: all]")
@click.option(
    "--seed", type=int, default=DEFAULT_SEED, show_default=True, help="The seed for sampling and the holdout."
)
@click.option(
    "--holdout",
    type=int,
    metavar="N",
    help="Also write the config NAME_holdout, with N other tasks that have no near-duplicate in NAME.",
)
@click.option(
    "--order",
    type=click.Choice(get_args(TaskOrder)),
    help="The order of the tasks; `drawn` is the random order of the sample.  "
    "[default: drawn with --count, otherwise source]",
)
@click.option(
    "--difficulty",
    type=PATH_TYPE,
    metavar="FILE",
    help="Read each task's pass rate from this file, such as `kcur grade`'s output, for --order and --where.",
)
@click.option("--replace", is_flag=True, help="Overwrite an existing config NAME that has different content.")
@json_option
def command(directory: Path | None, as_json: bool, **options: Any) -> None:
    """Filter and sample tasks from each SOURCE into a new config of the curriculum in DIR.

    A SOURCE is a curriculum, a table (Parquet, JSONL, JSON, CSV or Arrow), a .py file, a directory of such
    files, or hf://datasets/OWNER/NAME@COMMIT[/PATH]. The command drops duplicates, and tasks that
    `kcur verify` recorded as broken, skipped or defective. The manifest records the sources and options, so
    that the config can be reproduced. No task's code is run.

    \b
    Example:
      kcur select ops6k.parquet --verified records.jsonl --exclude KernelBench/ \\
          --name level2 --level 2 --count 500 --holdout 50 --order easy-first
    """
    from .. import select

    with show_progress() as progress:
        result = select(**drop_unset_options(**options, folder=directory), progress=progress)
    if as_json:
        print_json(result)
    else:
        _print_filter_steps(result)
        _print_exclusions(result)
        print_line()
        print_table(
            ["config", "tasks", "outcome", "jsonl_sha256"],
            [(config.name, config.rows, config.outcome, config.jsonl_sha256) for config in result.configs],
        )
    for note in result.notes:
        print_line(note, err=True)


def _print_filter_steps(result: "SelectResult") -> None:
    removed_counts = [None, *(before.left - after.left for before, after in pairwise(result.steps))]
    print_table(
        ["filter", "removed", "remaining"],
        [(step.filter, count, step.left) for step, count in zip(result.steps, removed_counts, strict=True)],
    )


def _print_exclusions(result: "SelectResult") -> None:
    counts_by_kind: Counter[str] = Counter()
    rows = []
    for exclusion in result.excluded:
        counts_by_kind[exclusion.kind] += 1
        if counts_by_kind[exclusion.kind] <= _MAX_DISPLAYED_EXCLUSIONS_PER_KIND:
            rows.append((exclusion.task_id, exclusion.reason))
    if rows:
        print_line()
        print_table(["excluded", "reason"], rows)
    if omitted_count := len(result.excluded) - len(rows):
        print_line(f"and {omitted_count:,} more (use --json to list them)")
