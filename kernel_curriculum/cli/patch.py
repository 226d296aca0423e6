"""The `kcur patch` command."""

import sys
from pathlib import Path

import click

from .options import PATH_TYPE, directory_option, drop_unset_options, json_option
from .output import print_json, print_line, print_lines, print_table


@click.command("patch")
@click.argument("file", metavar="[FILE.py]", type=PATH_TYPE, required=False)
@click.option(
    "--task",
    "task_ids",
    required=True,
    multiple=True,
    metavar="ID",
    help="The id of the task to patch. Repeatable with --drop.",
)
@click.option("--drop", is_flag=True, help="Remove the task instead of replacing its code.")
@click.option("--show", is_flag=True, help="Print the task's current code, and change nothing.")
@click.option("--reason", help="The reason for the change, which the manifest and the dataset card record.")
@click.option("--config", metavar="NAME", help="Patch only this config.")
@directory_option
@json_option
def command(
    file: Path | None,
    task_ids: tuple[str, ...],
    drop: bool,
    show: bool,
    reason: str | None,
    config: str | None,
    directory: Path | None,
    as_json: bool,
) -> None:
    """Replace a task's code with FILE.py, or remove the task, in every config that contains it.

    All other rows stay byte for byte the same. The manifest and the dataset card record the reason and the
    hash of the old code.

    \b
    Example:
      kcur patch --task level1-0015 --show > fix.py
      kcur patch --task level1-0015 fix.py --reason "The input was already normalized."
    """
    from .. import patch, task_code

    scope = drop_unset_options(folder=directory, config=config)
    if show:
        if file or drop:
            raise click.UsageError("--show changes nothing, so it cannot be used with FILE.py or --drop.")
        if len(task_ids) > 1:
            raise click.UsageError(f"--show prints one task, got {len(task_ids)} values of --task.")
        _print_task_code(task_ids[0], task_code(task_ids[0], **scope), as_json)
        return
    result = patch(task_ids, file, reason=reason or "", drop=drop, **scope)
    if as_json:
        print_json(result)
    else:
        print_line(f"{'Dropped' if drop else 'Replaced the code of'} {', '.join(result.task_ids)}.")
        print_table(
            ["config", "tasks", "jsonl_sha256"],
            [(summary.name, summary.rows, summary.jsonl_sha256) for summary in result.configs],
        )
    for config_name, copy_ids in result.copies.items():
        print_line(f"{config_name} still contains the old code, as {', '.join(copy_ids)}.", err=True)
    if not drop:
        print_line("The new code has not been run. Run `kcur verify` to check it.", err=True)


def _print_task_code(task_id: str, code: str, as_json: bool) -> None:
    if as_json:
        print_json({"task_id": task_id, "code": code})
    elif sys.stdout.isatty():
        print_lines(code.replace("\r\n", "\n").rstrip("\n").split("\n"))
    else:
        click.echo(code.encode(), nl=False)  # Redirected output gets the exact bytes, with nothing escaped.
