"""Reads sources on disk: a curriculum, tables, or programs (`.py` files)."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..curriculum.manifest import is_curriculum
from ..curriculum.transaction import read_consistently
from ..errors import KcurError
from ..findings.record_store import RECORDS_FILE
from ..tasks.task import Task
from ..utils.files import resolve_safe_path
from .discovery import (
    SUPPORTED_FORMATS,
    find_task_files,
    group_shards_by_config,
    is_ignored,
    is_program,
    is_supported_file,
    read_program,
    strip_suffix,
)
from .layouts import convert_rows, find_code_column
from .source import ParseCache, Source
from .table_row import TableRow
from .tables import read_tables

_SOURCE_HINT = (
    f"Pass a curriculum, a {SUPPORTED_FORMATS} file, a directory of such files or from `save_to_disk`, "
    "or hf://datasets/OWNER/NAME@COMMIT."
)
_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")


def read_local_source(
    path: Path, requested_configs: Collection[str], code_column: str | None, parse_cache: ParseCache | None
) -> Source:
    """Read the file or directory at `path`. The other arguments are those of `open_source`."""
    if not path.exists():
        raise KcurError(f"{path} does not exist. {_SOURCE_HINT}")
    if not path.is_dir():
        if not path.is_file() or not is_supported_file(path.name):
            raise KcurError(f"{path} is not a supported source. {_SOURCE_HINT}")
        files = {path.name: path}
        return read_files(
            strip_suffix(path.name), files, path.parent, requested_configs, code_column, parse_cache
        )
    if is_curriculum(path):
        return read_consistently(path, lambda: read_curriculum(path, requested_configs, parse_cache))

    def locate_files(names: list[str]) -> dict[str, Path]:
        return {name: path / name for name in names}

    files = locate_files(find_task_files(list(_iter_relative_paths(path)), locate_files))
    if not files:
        raise KcurError(f"{path.absolute()} has no manifest.json, programs or tables. {_SOURCE_HINT}")
    return read_files(path.resolve().name, files, path, requested_configs, code_column, parse_cache)


def read_curriculum(
    directory: Path, requested_configs: Collection[str], parse_cache: ParseCache | None
) -> Source:
    """Read a curriculum's configs, and check each against the manifest."""
    from ..curriculum.reader import open_curriculum  # Slow to import, and other sources do not need it.

    curriculum = open_curriculum(directory)
    config_names = select_configs(curriculum.manifest.configs, requested_configs, str(directory))
    task_cache = parse_cache.tasks_by_checksums if parse_cache else None
    configs = {name: curriculum.read_tasks(name, task_cache) for name in config_names}
    records_path = resolve_safe_path(directory, RECORDS_FILE)
    return Source(
        name=directory.resolve().name,
        configs=configs,
        has_named_configs=True,
        curriculum_directory=directory,
        manifest=curriculum.manifest,
        records_path=records_path if records_path.exists() else None,
        get_attributions=curriculum.get_attributions,
    )


def read_files(
    source_name: str,
    files: Mapping[str, Path],
    root: Path | str,
    requested_configs: Collection[str],
    code_column: str | None,
    parse_cache: ParseCache | None,
) -> Source:
    """Read a set of files that are either all programs or all tables.

    Args:
        source_name: The name of the source, and of its config if it has only one.
        files: The local path of each file, keyed by its path relative to `root`.
        root: The directory or Hub URL that error messages prefix to the relative paths.
        requested_configs: The configs to read if the tables form several. Empty means all.
        code_column: The column to try first for a table's programs.
        parse_cache: Rows shared with a previously read source.
    """
    display_names = {name: str(root / name) if isinstance(root, Path) else f"{root}/{name}" for name in files}
    for display_name in display_names.values():
        # Python decodes the invalid bytes of a file name to surrogates, which no task id may contain.
        if _SURROGATE_PATTERN.search(display_name):
            raise KcurError(f"The path {display_name!a} is not UTF-8. Rename the file.")
    if is_program(next(iter(files))):
        code_by_id = {
            name.rpartition(".")[0]: read_program(path, display_names[name]) for name, path in files.items()
        }
        tasks = [
            Task(task_id, code, {"_task_id": task_id, "code": code}) for task_id, code in code_by_id.items()
        ]
        return Source(name=source_name, configs={source_name: tasks}, files=files)

    shards_by_config = group_shards_by_config(files)
    has_named_configs = len(shards_by_config) > 1
    if has_named_configs:
        config_names = select_configs(shards_by_config, requested_configs, str(root))
        shards_by_config = {name: shards_by_config[name] for name in config_names}
    else:
        shards_by_config = {source_name: list(files)}
    shard_files = {shard: files[shard] for shards in shards_by_config.values() for shard in shards}
    rows_by_file = read_tables(
        {display_names[shard]: path for shard, path in shard_files.items()},
        parse_cache.rows_by_line if parse_cache else None,
    )
    rows_by_config = {}
    for config_name, shards in shards_by_config.items():
        rows_by_config[config_name] = [row for shard in shards for row in rows_by_file[display_names[shard]]]
        if not rows_by_config[config_name]:
            raise KcurError(f"{display_names[shards[0]]} contains no tasks. Check that it is the right file.")
    source = create_table_source(
        source_name, rows_by_config, code_column, has_named_configs=has_named_configs
    )
    return replace(source, files=shard_files)


def create_table_source(
    name: str,
    rows_by_config: Mapping[str, Sequence[TableRow]],
    code_column: str | None,
    *,
    has_named_configs: bool,
) -> Source:
    """Convert the rows of each config, which must not be empty, to tasks."""
    configs, code_columns, total_converted_count = {}, set(), 0
    for config_name, rows in rows_by_config.items():
        column = find_code_column(rows, code_column)
        configs[config_name], converted_count = convert_rows(rows, column)
        code_columns.add(column)
        total_converted_count += converted_count
    return Source(
        name=name,
        configs=configs,
        has_named_configs=has_named_configs,
        converted_count=total_converted_count,
        code_columns=frozenset(code_columns),
    )


def select_configs(
    available_configs: Collection[str], requested_configs: Collection[str], display_name: str
) -> list[str]:
    """Return the requested configs that are available, or all configs if none is requested.

    Raises:
        KcurError: The source called `display_name` has none of the requested configs.
    """
    if not requested_configs:
        return list(available_configs)
    if selected_configs := [name for name in dict.fromkeys(requested_configs) if name in available_configs]:
        return selected_configs
    raise KcurError(
        f"{display_name} has no config named {' or '.join(requested_configs)}. "
        f"Choose from: {', '.join(available_configs)}."
    )


def _iter_relative_paths(directory: Path) -> Iterator[str]:
    def raise_error(error: OSError) -> None:
        raise error

    for parent, subdirectories, file_names in os.walk(directory, onerror=raise_error):
        subdirectories[:] = [name for name in subdirectories if not is_ignored(name)]
        yield from (Path(parent, name).relative_to(directory).as_posix() for name in file_names)
