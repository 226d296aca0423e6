"""The `kcur` command. Each subcommand is one module that parses arguments, calls the library and prints."""

import atexit
import errno
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import click

from ..errors import KcurError, UnavailableError, UsageError
from ..version import __version__
from .output import escape_line, print_error, print_json

COMMANDS = {
    "add": "Copy JSONL files into a curriculum and record their hashes.",
    "validate": "Check a curriculum's hashes, row schema and task ids.",
    "verify": "Run every task and find those that accept incorrect output.",
    "repair": "Change the inputs or initial weights of defective tasks to fix them.",
    "select": "Filter and sample tasks from any sources into a new config.",
    "patch": "Replace a task's code, or remove the task.",
    "diff": "Show the tasks that differ between two sources or commits.",
    "build": "Build a release: Parquet files, a dataset card and a manifest.",
    "report": "Write an HTML report of the tasks and their findings.",
    "publish": "Upload a release to the Hugging Face Hub as one commit.",
    "download": "Download a release, or one config, from a commit on the Hub.",
    "grade": "Check and time candidate kernels against a task.",
    "serve": "Grade candidate kernels over HTTP, for trainers on other machines.",
    "env": "Show versions, GPUs and whether the sandbox works.",
}
"""Each subcommand's summary, in workflow order. `kcur --help` prints it without importing any of them."""

_INVALID_PATH_ERRNOS = {
    errno.ENOENT,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
}
_INTERRUPTED_EXIT_CODE = 130


class KcurGroup(click.Group):
    """A command group that imports subcommands on demand and handles the errors of all of them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f".{cmd_name}", __name__).command
        command.short_help = COMMANDS[cmd_name]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, args: Sequence[str] | None = None, *extra_args: Any, **kwargs: Any) -> NoReturn:
        # The raw arguments are checked because a usage error is raised before any option is parsed.
        as_json = "--json" in (sys.argv[1:] if args is None else args)
        # Python's final garbage collection of all imported modules takes about 10% of a short run.
        atexit.register(gc.freeze)
        try:
            sys.exit(super().main(args, *extra_args, **{**kwargs, "standalone_mode": False}) or 0)
        except click.ClickException as error:
            if type(error) is click.UsageError:
                # Unlike its subclasses, it includes the user's arguments without escaping them.
                error = click.UsageError(escape_line(error.message), error.ctx)
            error.show()
            _exit_with_error(UsageError(error.format_message()), as_json)
        except click.Abort:
            kcur_error = KcurError("Interrupted. Run the same command again to finish.")
            kcur_error.exit_code = _INTERRUPTED_EXIT_CODE
        except KcurError as error:
            kcur_error = error
        except OSError as error:
            kcur_error = _translate_os_error(error)
        print_error(kcur_error)
        _exit_with_error(kcur_error, as_json)


def _translate_os_error(error: OSError) -> KcurError:
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.errno in _INVALID_PATH_ERRNOS:
        return KcurError(f"{cause}. Check the path.")
    hint = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Fix this error"
    return UnavailableError(f"{cause}. {hint}, then run the command again.")


def _exit_with_error(error: KcurError, as_json: bool) -> NoReturn:
    if as_json:
        print_json({"ok": False, "error": error.message, "problems": error.problems})
    sys.exit(error.exit_code)


@click.group(
    cls=KcurGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="kcur")
def main() -> None:
    """Validate, audit, curate and publish the tasks that train models to write GPU kernels.

    A task is a PyTorch reference program. A config is a named list of tasks, and a curriculum is a directory
    of configs with a manifest of their hashes.

    Exit codes: 0 success; 1 a check failed or the request was rejected; 2 invalid usage; 3 an environment
    error, such as a missing GPU or an unreachable Hub.
    """
    # Rows and records have no reference cycles, and the default threshold spends a third of their processing
    # time on collection. A server does create cycles, which can hold the bodies of requests.
    if click.get_current_context().invoked_subcommand != "serve":
        gc.set_threshold(100_000)
