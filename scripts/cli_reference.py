"""Generate docs/cli.md from each command's --help.

python scripts/cli_reference.py
"""

from pathlib import Path

import click

from kernel_curriculum.cli import COMMANDS, main

REFERENCE_PATH = Path(__file__).parent.parent / "docs/cli.md"
TERMINAL_WIDTH = 100

INTRODUCTION = """\
<!-- Generated from each command's --help. To update: python scripts/cli_reference.py -->

# Command line

Every command prints its result to stdout, and progress and messages to stderr. With `--json`, stdout contains
exactly one JSON document, even if the command fails.

`DIR` is a [curriculum](formats.md) directory, and defaults to the current directory. `SOURCE` is any
[source of tasks](sources.md).

| exit code | meaning |
| --- | --- |
| 0 | The command succeeded. |
| 1 | A check failed, or the request was rejected. |
| 2 | The arguments are invalid. |
| 3 | The environment failed: no GPU, a missing extra, an unreachable Hub or a full disk. |
| 130 | The command was interrupted. |

| command | description |
| --- | --- |
"""


def render_reference() -> str:
    root_context = click.Context(
        main, info_name="kcur", terminal_width=TERMINAL_WIDTH, **main.context_settings
    )
    index_rows, sections = [], []
    for name, summary in COMMANDS.items():
        command = main.get_command(root_context, name)
        help_text = command.get_help(click.Context(command, info_name=name, parent=root_context))
        index_rows.append(f"| [`{name}`](#kcur-{name}) | {summary} |\n")
        sections.append(f"\n## kcur {name}\n\n```text\n{help_text}\n```\n")
    return "".join([INTRODUCTION, *index_rows, *sections])


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
