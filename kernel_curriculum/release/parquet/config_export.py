"""Exporting one config to a release: its JSONL file, its Parquet file and its rows of `task_index`."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from ...curriculum.layout import get_jsonl_path, get_parquet_path
from ...curriculum.manifest import ConfigEntry
from ...curriculum.rows.column_types import ColumnType
from ...curriculum.rows.jsonl_reader import iter_batches
from ...curriculum.rows.scanner import ConfigScanner, ConfigSummary
from ...curriculum.validate import create_scanner, find_config_problems
from ...errors import KcurError
from ...progress import ProgressCallback
from ...tasks.task import parse_ops
from .arrow_arrays import get_arrow_type
from .table_writer import ColumnBatch, TableInfo, TableWriter, transpose_rows
from .task_index import IndexedTask, build_index_batch


class ExportedConfig(Struct, frozen=True):
    summary: ConfigSummary
    table: TableInfo
    tasks: list[IndexedTask]
    """Empty unless `export_config` was called with `collect_tasks`."""


class SpeculativeSchema:
    """The Arrow schema of a scan's first batch, used to process rows before the scan ends.

    If the entire file has this schema, no second pass is needed.
    """

    def __init__(self, scanner: ConfigScanner) -> None:
        self._scanner = scanner
        self._first_row_type: ColumnType | None = None

    def is_still_valid(self) -> bool:
        """Return whether the rows scanned so far match the first batch's schema.

        Call this after every batch. Types only widen, so once it returns False it always does, and the caller
        must process the file again with the final schema.
        """
        self._first_row_type = row_type = self._first_row_type or self._scanner.row_type
        if row_type.find_empty_struct():
            return False
        return bool(get_arrow_type(row_type) == get_arrow_type(self._scanner.row_type))


def export_config(
    curriculum_directory: Path,
    release_directory: Path,
    config_name: str,
    entry: ConfigEntry,
    index_writer: TableWriter,
    progress: ProgressCallback,
    *,
    collect_tasks: bool,
) -> ExportedConfig:
    """Copy a config into a release, then validate it and convert it to Parquet in one pass.

    The pass reads the copy, so the validated bytes are the published bytes.

    Args:
        curriculum_directory: The curriculum that contains the config.
        release_directory: The staged release.
        config_name: The config to export.
        entry: The config's manifest entry, which has the expected hashes.
        index_writer: The writer of `task_index`, to which the config's tasks are appended.
        progress: The progress callback.
        collect_tasks: Whether to return the tasks, which `export_verification` requires.

    Raises:
        KcurError: The config has invalid rows or does not match `entry`.
    """
    jsonl_path = release_directory / get_jsonl_path(config_name)
    parquet_path = release_directory / get_parquet_path(config_name)
    shutil.copyfile(create_scanner(curriculum_directory, config_name).path, jsonl_path)
    scanner = ConfigScanner(jsonl_path, get_jsonl_path(config_name))
    schema = SpeculativeSchema(scanner)
    tasks: list[IndexedTask] = []
    with ExitStack() as stack:
        writer = None
        for batch in scanner.iter_batches(partial(progress, config_name)):
            if schema.is_still_valid():
                writer = writer or stack.enter_context(TableWriter(parquet_path, scanner.row_type))
                writer.write_batch(transpose_rows(scanner.row_type, batch.rows))
            index_batch = build_index_batch(config_name, scanner, batch)
            index_writer.write_batch(index_batch)
            if collect_tasks:
                ops = [parse_ops(row.get("ops")) for row in batch.rows]
                tasks += map(IndexedTask, index_batch["_task_id"], index_batch["code_sha256"], ops)
        if problems := find_config_problems(curriculum_directory, scanner, asdict(entry)):
            raise KcurError(f"The config {config_name} is not valid.", problems)
        if writer is None or not schema.is_still_valid():
            stack.close()
            writer = stack.enter_context(TableWriter(parquet_path, scanner.row_type))
            for column_batch in reread_batches(scanner):
                writer.write_batch(column_batch)
        return ExportedConfig(scanner.get_summary(config_name), writer.finish_table(), tasks)


def reread_batches(scanner: ConfigScanner) -> Iterator[ColumnBatch]:
    """Yield the rows of a file that `scanner` has already validated, with the final schema."""
    with scanner.path.open("rb") as file:
        for batch in iter_batches(file, scanner.path.name, []):
            if batch.rows:
                yield transpose_rows(scanner.row_type, batch.rows)
