"""The `kcur validate` command."""

from pathlib import Path

import click

from ..utils.text_format import format_count
from .options import PATH_TYPE, drop_unset_options, json_option
from .output import (
    print_build_blockers,
    print_config_table,
    print_json,
    print_line,
    print_problems,
    show_progress,
)


@click.command("validate")
@click.argument("directory", metavar="[DIR]", required=False, type=PATH_TYPE)
@json_option
def command(directory: Path | None, as_json: bool) -> int:
    """Check a curriculum's manifest, the row count and hashes of each config, and every row.

    DIR defaults to the current directory. The command reports all problems in one run, and exits with code 1
    if there are any. It does not run any task's code.

    \b
    Example:
      kcur validate my-tasks
    """
    from .. import validate

    with show_progress() as progress:
        result = validate(**drop_unset_options(folder=directory), progress=progress)
    if as_json:
        print_json(result)
    elif result.ok:
        print_config_table(result.configs)
        print_line("Valid: every config matches the manifest.")
        print_build_blockers(result.before_build)
    else:
        print_problems(result.problems)
        print_line(f"Not valid: {format_count(len(result.problems), 'problem')}.", err=True)
    return 0 if result.ok else 1
