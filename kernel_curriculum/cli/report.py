"""The `kcur report` command."""

from typing import Any

import click

from ..defaults import DEFAULT_REPORT_FILE
from .options import (
    PATH_TYPE,
    code_column_option,
    create_tolerance_option,
    drop_unset_options,
    json_option,
    verified_option,
)
from .output import print_json, print_line, show_progress


@click.command("report")
@click.argument("source", required=False, type=click.Path())
@click.option(
    "-o",
    "--output",
    type=PATH_TYPE,
    metavar="FILE.html",
    default=DEFAULT_REPORT_FILE,
    show_default=True,
    help="The file to write. Only an earlier report is replaced.",
)
@click.option("--config", metavar="NAME", help="Report only this config.")
@code_column_option
@verified_option
@create_tolerance_option()
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Write an HTML report of the tasks in SOURCE, with their defects and the commands that fix them.

    SOURCE is a curriculum, by default the current directory, or any other source that `kcur select` accepts.
    The report is a single file that works offline.

    \b
    Example:
      kcur report -o report.html
    """
    from .. import report

    with show_progress() as progress:
        result = report(**drop_unset_options(**options), progress=progress)
    if as_json:
        print_json(result)
    else:
        counts = ", ".join(f"{count:,} {category}" for category, count in result.summary.items() if count)
        print_line(f"Wrote {result.output}. Tasks: {counts}.")
    for note in result.notes:
        print_line(note, err=True)
