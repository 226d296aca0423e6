"""The `kcur add` command."""

from pathlib import Path

import click

from .options import PATH_TYPE, directory_option, drop_unset_options, json_option
from .output import print_build_blockers, print_config_table, print_json


@click.command("add")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=PATH_TYPE)
@directory_option
@click.option("--replace", is_flag=True, help="Overwrite an existing config that has different content.")
@json_option
def command(files: tuple[Path, ...], directory: Path | None, replace: bool, as_json: bool) -> None:
    """Copy JSONL files unchanged into a curriculum, and record their hashes in its manifest.

    Each FILE becomes a config named after the file, and is stored under original/. Every row must have the
    columns _task_id and code. If DIR is not a curriculum yet, this command creates one, with a
    dataset_card/card.yaml for you to fill in.

    \b
    Example:
      kcur add level1.jsonl level2.jsonl --dir my-tasks
    """
    from .. import add

    result = add(files, replace=replace, **drop_unset_options(folder=directory))
    if as_json:
        print_json(result)
        return
    print_config_table(result.configs, outcome=[config.outcome for config in result.configs])
    print_build_blockers(result.before_build)
