"""A single pass over a config's JSONL file that computes its checksums and types and validates its rows."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orjson
from msgspec import Struct

from ...errors import Problem
from ...tasks.task import LEVELS, get_level, parse_ops
from ...utils.files import hash_bytes
from ...utils.strict_json import JsonObject
from ..schemas import get_validator, iter_violations
from .column_types import ColumnType, ColumnTypeError, KeyPath, format_key_path, unify_types
from .jsonl_reader import MAX_PROBLEMS, TOO_MANY_PROBLEMS_HINT, RowBatch, iter_batches

_REQUIRED_COLUMNS_HINT = "A task needs the strings _task_id and code. `kcur select` generates missing ids."


class ConfigSummary(Struct, frozen=True):
    """Statistics of one config.

    Attributes:
        name: The config's name.
        rows: The number of tasks.
        levels: The number of tasks for each of `L1`, `L2`, `L3` and `none`.
        jsonl_sha256: The SHA-256 of the JSONL file.
    """

    name: str
    rows: int
    levels: dict[str, int]
    jsonl_sha256: str


def hash_task_ids(task_ids: list[str]) -> str:
    """Compute the manifest's `ordered_task_ids_sha256`."""
    return hash_bytes(orjson.dumps(task_ids))


class ConfigScanner:
    """A single-use reader of one JSONL file. The attributes describe the part that has been read so far.

    Attributes:
        path: The file to read.
        file_name: The name of the file in problems.
        problems: The errors in the file.
        task_ids: The id of each row.
        op_counts: The length of each row's `ops` list, or None if the row has no list.
        row_type: The struct type of the rows.
        bytes_read: The number of bytes in the batches that have been read.
        all_lines_parsed: False if a line was not a valid row. The row count and row hashes are then invalid.
    """

    def __init__(self, path: Path, file_name: str) -> None:
        self.path = path
        self.file_name = file_name
        self.problems: list[Problem] = []
        self.task_ids: list[str] = []
        self.op_counts: list[int | None] = []
        self.row_type = ColumnType()
        self.bytes_read = 0
        self.all_lines_parsed = True
        self._file_hash = hashlib.sha256()
        self._rows_hash = hashlib.sha256()
        self._first_line_by_id: dict[str, int] = {}
        # The columns that already have a problem. None represents the entire table.
        self._invalid_columns: set[str | None] = set()
        # The key path and the first line number of an object that has been empty in every row so far.
        self._empty_struct: tuple[KeyPath, int | None] | None = None

    def iter_batches(self, progress: Callable[[int, int], None] | None = None) -> Iterator[RowBatch]:
        """Scan the entire file, and yield each validated batch until the first problem occurs.

        Args:
            progress: Called with the megabytes read and the total. It is not called for a file under 1 MiB.
        """
        total_megabytes = self.path.stat().st_size >> 20
        parse_problems: list[Problem] = []
        # hashlib releases the GIL, so the hashing thread runs in parallel with the checks.
        with self.path.open("rb") as file, ThreadPoolExecutor(1) as executor:
            hash_future = executor.submit(self._rows_hash.update, b"[")
            for batch in iter_batches(file, self.file_name, parse_problems):
                hash_future.result()
                hash_future = executor.submit(self._update_hashes, batch, is_first=not self.task_ids)
                self.bytes_read += len(batch.data)
                if batch.rows:
                    self._check_batch(batch)
                    if not self.problems and not parse_problems:
                        yield batch
                if progress and total_megabytes:
                    progress(self.bytes_read >> 20, total_megabytes)
            hash_future.result()
            # The reader stops at a fatal error, but the file hash must cover every byte.
            file.seek(self.bytes_read)
            while chunk := file.read(2**20):
                self._file_hash.update(chunk)
        self._finish_scan(parse_problems)

    def scan_file(self, progress: Callable[[int, int], None] | None = None) -> "ConfigScanner":
        """Scan the entire file without keeping its rows, and return this scanner."""
        for _ in self.iter_batches(progress):
            pass
        return self

    def get_checksums(self) -> dict[str, Any]:
        """Return the row count and the three hashes, keyed as in a manifest entry."""
        rows_hash = self._rows_hash.copy()
        rows_hash.update(b"]")
        return {
            "rows": len(self.task_ids),
            "jsonl_sha256": self._file_hash.hexdigest(),
            "rows_sha256": rows_hash.hexdigest(),
            "ordered_task_ids_sha256": hash_task_ids(self.task_ids),
        }

    def get_summary(self, config_name: str) -> ConfigSummary:
        level_counts = dict.fromkeys((*LEVELS, "none"), 0)
        for op_count, task_count in Counter(self.op_counts).items():
            level_counts[get_level(op_count) or "none"] += task_count
        return ConfigSummary(config_name, len(self.task_ids), level_counts, self._file_hash.hexdigest())

    def _finish_scan(self, parse_problems: list[Problem]) -> None:
        self._first_line_by_id.clear()
        self.all_lines_parsed = not parse_problems
        problems = self.problems + parse_problems
        if len(self.problems) >= MAX_PROBLEMS:
            message = f"only the first {MAX_PROBLEMS:,} problems are listed"
            problems.append(Problem("too-many-faults", message, TOO_MANY_PROBLEMS_HINT, self.file_name))
        self.problems = sorted(problems, key=lambda problem: problem.line or float("inf"))
        if not self.task_ids and not self.problems:
            self._add_problem("empty", "the file has no tasks", "A config needs at least one row.", None)
        if self._empty_struct:
            key_path, line_number = self._empty_struct
            message = (
                f"column {format_key_path(key_path)!r}: the object is empty in every row, "
                "which Parquet cannot store"
            )
            self._add_problem("column", message, "Replace {} with null.", line_number)

    def _add_problem(self, code: str, message: str, hint: str, line_number: int | None) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(Problem(code, message, hint, self.file_name, line_number))

    def _update_hashes(self, batch: RowBatch, *, is_first: bool) -> None:
        self._file_hash.update(batch.data)
        if batch.rows:
            self._rows_hash.update(b"" if is_first else b",")
            self._rows_hash.update(memoryview(batch.canonical_json)[1:-1])

    def _check_batch(self, batch: RowBatch) -> None:
        if len(self.problems) >= MAX_PROBLEMS:
            self.task_ids += _get_task_ids(batch.rows)
            return
        self._check_schema(batch)
        self._check_task_ids(batch)
        self._check_op_counts(batch)
        self._check_column_types(batch)

    def _check_schema(self, batch: RowBatch) -> None:
        if all(map(get_validator("task").is_valid, batch.rows)):
            return
        for line_number, row in zip(batch.line_numbers, batch.rows, strict=True):
            for key_path, message in iter_violations("task", row):
                self._invalid_columns.update(map(str, key_path[:1]))
                is_optional = key_path and key_path[0] in ("ops", "_n_ops")
                hint = "Correct the value, or set it to null." if is_optional else _REQUIRED_COLUMNS_HINT
                self._add_problem("schema", message, hint, line_number)

    def _check_task_ids(self, batch: RowBatch) -> None:
        task_ids = _get_task_ids(batch.rows)
        self.task_ids += task_ids
        first_lines = list(map(self._first_line_by_id.setdefault, task_ids, batch.line_numbers))
        if first_lines == list(batch.line_numbers):
            return
        for task_id, first_line, line_number in zip(task_ids, first_lines, batch.line_numbers, strict=True):
            if task_id and first_line != line_number:
                message = f"the id {task_id!r} is also on line {first_line}"
                self._add_problem(
                    "duplicate-id", message, "Task ids must be unique in a config.", line_number
                )

    def _check_op_counts(self, batch: RowBatch) -> None:
        actual_counts = [
            None if (ops := parse_ops(row.get("ops"))) is None else len(ops) for row in batch.rows
        ]
        self.op_counts += actual_counts
        declared_counts = [row.get("_n_ops") for row in batch.rows]
        if declared_counts == actual_counts or declared_counts.count(None) == len(declared_counts):
            return
        for line_number, declared, actual in zip(
            batch.line_numbers, declared_counts, actual_counts, strict=True
        ):
            if declared != actual and actual is not None and type(declared) in (int, float):
                message = f"_n_ops is {declared}, but the length of ops is {actual}"
                self._add_problem("n-ops", message, "Correct _n_ops or ops.", line_number)

    def _check_column_types(self, batch: RowBatch) -> None:
        """Report at most one problem for each column, at its first invalid line."""
        if None not in self._invalid_columns and self._update_row_type(batch.rows):
            for line_number, row in zip(batch.line_numbers, batch.rows, strict=True):
                while None not in self._invalid_columns and (error := self._update_row_type([row])):
                    self._invalid_columns.add(error.column_name)
                    self._add_problem("column", str(error), error.hint, line_number)
        if not (key_path := self.row_type.find_empty_struct()):
            self._empty_struct = None
        elif not self._empty_struct or self._empty_struct[0] != key_path:
            self._empty_struct = key_path, _find_empty_struct_line(batch, key_path)

    def _update_row_type(self, rows: list[JsonObject]) -> ColumnTypeError | None:
        """Unify `row_type` with the valid columns of `rows`, or leave it unchanged and return the error."""
        if invalid_columns := self._invalid_columns:
            rows = [{key: row[key] for key in row if key not in invalid_columns} for row in rows]
        try:
            self.row_type = unify_types(self.row_type, rows)
        except ColumnTypeError as error:
            return error
        return None


def _find_empty_struct_line(batch: RowBatch, key_path: KeyPath) -> int | None:
    for line_number, row in zip(batch.line_numbers, batch.rows, strict=True):
        if _has_empty_object(row, key_path):
            return line_number
    return None


def _has_empty_object(value: object, key_path: KeyPath) -> bool:
    """Return whether `value` has `{}` at `key_path`, in which None matches any list item."""
    if not key_path:
        return value == {}
    if key_path[0] is None:
        return isinstance(value, list) and any(_has_empty_object(item, key_path[1:]) for item in value)
    return isinstance(value, dict) and _has_empty_object(value.get(key_path[0]), key_path[1:])


def _get_task_ids(rows: list[JsonObject]) -> list[str]:
    """Return the id of each row. A missing id becomes an empty string; the schema check reports it."""
    return [task_id if type(task_id := row.get("_task_id")) is str else "" for row in rows]
