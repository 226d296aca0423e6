"""Options that several commands share.

Defaults and choices belong to the library. An option either imports its default from there, or has none and
is removed from the call by `drop_unset_options`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import click

from ..defaults import DEFAULT_TIMEOUT, DEFAULT_TOLERANCE, MAX_DEFAULT_WORKERS

_CommandFunction = TypeVar("_CommandFunction", bound=Callable[..., Any])

PATH_TYPE = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document.")
directory_option = click.option(
    "--dir",
    "directory",
    type=PATH_TYPE,
    metavar="DIR",
    help="The curriculum directory.  [default: the current directory]",
)
code_column_option = click.option(
    "--code-column",
    metavar="COLUMN",
    help="The table column that contains the programs.  [default: detected]",
)
verified_option = click.option(
    "--verified",
    type=click.Path(),
    multiple=True,
    metavar="FILE",
    help="Read the verification records that `kcur verify -o FILE` wrote. Repeatable.",
)
ray_option = click.option(
    "--ray", metavar="ADDRESS", help="Run on the Ray cluster at this address: auto or HOST:PORT."
)
cpu_option = click.option("--cpu", is_flag=True, help="Run on the CPU.")
no_sandbox_option = click.option(
    "--no-sandbox",
    is_flag=True,
    help="Let the code access your files and the network. Use this only for code that you trust.",
)


def create_tolerance_option(
    help_text: str = "The atol and rtol of your grader, which determine the tasks that are defective.",
) -> Callable[[_CommandFunction], _CommandFunction]:
    return click.option(
        "--tolerance", type=float, default=DEFAULT_TOLERANCE, show_default=True, help=help_text
    )


def create_timeout_option(help_text: str) -> Callable[[_CommandFunction], _CommandFunction]:
    return click.option(
        "--timeout", type=float, metavar="SECONDS", default=DEFAULT_TIMEOUT, show_default=True, help=help_text
    )


def create_workers_option() -> Callable[[_CommandFunction], _CommandFunction]:
    help_text = f"The number of worker processes per device.  [default: up to {MAX_DEFAULT_WORKERS}]"
    return click.option("--workers", type=int, metavar="N", help=help_text)


def parse_device_flags(gpu: bool, cpu: bool) -> Literal["cuda", "cpu"] | None:
    """Return the device that `--gpu` or `--cpu` selects, or None if neither flag is set."""
    if gpu and cpu:
        raise click.UsageError("Pass either --gpu or --cpu, not both.")
    return "cuda" if gpu else "cpu" if cpu else None


def drop_unset_options(**options: Any) -> dict[str, Any]:
    """Return the options that are not None, so that the library's defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}
