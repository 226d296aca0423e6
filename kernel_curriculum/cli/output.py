"""Terminal output that the commands share. Results go to stdout; progress and messages go to stderr."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from ..errors import KcurError, Problem, UnavailableError
from ..progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from ..curriculum.rows.scanner import ConfigSummary

# C0 and C1 controls except tab and newline, bidirectional controls, Unicode line separators, and surrogates.
_CONTROL_CHARACTER_PATTERN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Escape the characters with which a task's text could reorder a line or send a terminal command."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_line(text: str) -> str:
    """Apply `escape_control_characters`, and escape newlines too."""
    return escape_control_characters(text).replace("\n", r"\n")


def apply_style(text: str, **style: Any) -> str:
    """Apply `click.style`, unless the NO_COLOR environment variable is set."""
    return text if os.environ.get("NO_COLOR") else click.style(text, **style)


def print_line(text: str = "", *, err: bool = False) -> None:
    """Print `text` as one line, to stderr if `err` is true. Each leading newline prints a blank line."""
    line = text.lstrip("\n")
    print_lines([""] * (len(text) - len(line)) + [line], err=err)


def print_lines(lines: Iterable[str], *, err: bool = False) -> None:
    """Print each of `lines` with control characters escaped, including any newline within it."""
    click.echo("\n".join(map(escape_line, lines)), err=err)


def print_problems(problems: Iterable[Problem], *, err: bool = False) -> None:
    if lines := [line for problem in problems for line in problem.format_lines()]:
        print_lines(lines, err=err)


def print_error(error: KcurError) -> None:
    message = f"Error: {error.message}"
    # Only a failure of the environment quotes output of several lines, such as a subprocess's.
    print_lines(message.split("\n") if isinstance(error, UnavailableError) else [message], err=True)
    print_problems(error.problems, err=True)


def print_json(result: object) -> None:
    from ..utils.results import encode_result

    click.echo(encode_result(result))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, with numbers right-aligned.

    Cells are never truncated or wrapped, because users copy ids and hashes from them.
    """
    table = list(rows)
    cells = [list(headers), *([_format_cell(value) for value in row] for row in table)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    is_numeric = [any(isinstance(row[index], int | float) for row in table) for index in range(len(headers))]
    for row_index, row in enumerate(cells):
        padded_cells = (
            cell.rjust(width) if align_right else cell.ljust(width)
            for cell, width, align_right in zip(row, widths, is_numeric, strict=True)
        )
        line = "  ".join(padded_cells).rstrip()
        click.echo(apply_style(line, bold=True) if row_index == 0 else line)


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    if type(value) in (int, float):
        return f"{value:,}"
    return escape_line(str(value)).replace("\t", " ")


def print_config_table(configs: Sequence["ConfigSummary"], **extra_columns: Sequence[object]) -> None:
    """Print each config's task count by level. `extra_columns` maps a header to one value per config."""
    from ..tasks.task import LEVELS

    print_table(
        ["config", "tasks", *LEVELS, "no level", *extra_columns],
        (
            [config.name, config.rows, *config.levels.values(), *extra_cells]
            for config, *extra_cells in zip(configs, *extra_columns.values(), strict=True)
        ),
    )


def print_build_blockers(problems: Sequence[Problem]) -> None:
    """Print the problems that leave a curriculum valid but make `kcur build` fail."""
    if problems:
        print_line("\nBefore `kcur build`, fix the following:", err=True)
        print_problems(problems, err=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that displays one progress bar per stage, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich import progress as rich_progress
    from rich.console import Console
    from rich.text import Text

    class RateColumn(rich_progress.ProgressColumn):
        def render(self, task: rich_progress.Task) -> Text:
            return Text(f"{task.speed:,.1f}/s" if task.speed else "")

    bar_ids: dict[str, rich_progress.TaskID] = {}
    with rich_progress.Progress(
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        RateColumn(),
        rich_progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as display:

        def update_bar(stage: str, done: int, total: int) -> None:
            if stage not in bar_ids:
                bar_ids[stage] = display.add_task(escape_line(stage), completed=done, total=total)
            display.update(bar_ids[stage], completed=done, total=total)

        yield update_bar
