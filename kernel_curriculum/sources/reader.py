"""The entry point for reading a source that is on disk, on the Hub or in memory."""

from collections.abc import Collection, Iterable, Sequence
from os import PathLike
from pathlib import Path

from ..errors import KcurError
from ..progress import ProgressCallback, ignore_progress
from ..utils.arguments import ensure_list
from .inputs import SourceInput
from .local import read_local_source
from .memory import read_memory_source
from .source import ParseCache, Source


def read_source(
    source: SourceInput,
    *,
    config: str | Iterable[str] | None = None,
    code_column: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Source:
    """Read the tasks of a single source.

    Args:
        source: A local path, `hf://datasets/OWNER/NAME@COMMIT[/PATH]`, or rows in memory.
        config: The config or configs to read. By default, all are read.
        code_column: The table column that contains the programs. By default, it is detected.
        progress: Receives the progress of downloads from the Hub.

    Raises:
        KcurError: The source cannot be read, or has no such `config` or `code_column`.
    """
    requested_configs = ensure_list(config)
    opened_source = open_source(source, requested_configs, code_column, progress)
    check_configs([opened_source], requested_configs)
    check_code_column([opened_source], code_column)
    return opened_source


def open_source(
    source: SourceInput,
    requested_configs: Collection[str],
    code_column: str | None,
    progress: ProgressCallback = ignore_progress,
    parse_cache: ParseCache | None = None,
) -> Source:
    """Read one of several sources that share their options, ignoring options that do not apply to it.

    After reading all of the sources, call `check_configs` and `check_code_column`.

    Args:
        source: A local path, `hf://datasets/OWNER/NAME@COMMIT[/PATH]`, or rows in memory.
        requested_configs: The configs to read if the source has named configs. Empty means all.
        code_column: The column to try first for a table's programs.
        progress: Receives the progress of downloads from the Hub.
        parse_cache: Rows shared with a previously read source, which are not parsed again.
    """
    if isinstance(source, str) and source.startswith("hf:"):
        from .remote import read_hub_source

        return read_hub_source(source, requested_configs, code_column, progress, parse_cache)
    if isinstance(source, str | PathLike):
        return read_local_source(Path(source), requested_configs, code_column, parse_cache)
    return read_memory_source(source, requested_configs, code_column)


def check_configs(sources: Sequence[Source], requested_configs: Collection[str]) -> None:
    """Raise `KcurError` if a requested config is in none of the sources."""
    available_configs = [name for source in sources for name in source.configs]
    if missing_configs := [name for name in requested_configs if name not in available_configs]:
        source_names = " or ".join(source.name for source in sources)
        raise KcurError(
            f"There is no config named {missing_configs[0]} in {source_names}. Correct --config, or omit it."
        )


def check_code_column(sources: Sequence[Source], code_column: str | None) -> None:
    """Raise `KcurError` if `code_column` is set and no source read its programs from that column."""
    if code_column is not None and not any(code_column in source.code_columns for source in sources):
        first_tasks = [task for source in sources for task in source.tasks[:1]]
        columns = ", ".join(dict.fromkeys(name for task in first_tasks for name in task.row)) or "none"
        raise KcurError(f"No table has text in a column `{code_column}`. The columns are: {columns}.")


def create_unknown_task_error(task_id: str, example_task_id: str) -> KcurError:
    return KcurError(
        f"No task has the id {task_id}. An example of an id in this source is {example_task_id}."
    )
