"""The rows of a new config: task ids, the columns that `select` adds, and the JSONL encoding."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace

from ...curriculum.rows.column_types import MAX_COLUMNS, ColumnType, ColumnTypeError, unify_types
from ...findings.records import Record
from .task_entries import TaskEntry

_LICENSE_COLUMNS = ("licenses", "license")


def assign_task_ids(entries_by_config: Mapping[str, Sequence[TaskEntry]]) -> dict[TaskEntry, str]:
    """Return an id for each entry that is unique across all the new configs.

    An explicit id is kept, and is prefixed with the source's name or config only if it collides.
    """
    task_ids: dict[TaskEntry, str] = {}
    for config, entries in entries_by_config.items():
        task_ids |= {entry: entry.task.id for entry in entries if entry.has_explicit_id}
        # This is Kernel RLM's numbering rule, which reproduces its published ids.
        entries_without_id = sorted(
            (entry for entry in entries if not entry.has_explicit_id), key=_get_ops_text
        )
        prefix = config.replace("_", "-")
        task_ids |= {entry: f"{prefix}-{index:04d}" for index, entry in enumerate(entries_without_id)}
    _prefix_colliding_ids(task_ids, lambda entry: entry.source_name)
    _prefix_colliding_ids(task_ids, lambda entry: entry.config)
    return task_ids


def select_records(records: Iterable[Record], task_ids: Mapping[TaskEntry, str]) -> list[Record]:
    """Return the records of the selected tasks, with their new ids. Records of dry runs are omitted."""
    ids_by_sha256 = defaultdict(list)
    for entry, task_id in task_ids.items():
        ids_by_sha256[entry.task.code_sha256].append(task_id)
    return [
        replace(record, task_ids=ids_by_sha256[record.code_sha256])
        for record in records
        if record.code_sha256 in ids_by_sha256 and record.environment.device != "meta"
    ]


def find_mixed_type_columns(entries: Sequence[TaskEntry]) -> list[str]:
    """Return the columns whose values, including nested ones, have no common type that Parquet can store."""
    rows = [entry.task.row for entry in entries]
    # A table with too many columns is rejected when it is written.
    columns = islice(dict.fromkeys(chain.from_iterable(rows)), MAX_COLUMNS)
    return [column for column in columns if not _has_parquet_type(column, [row.get(column) for row in rows])]


def encode_rows(entries: Sequence[TaskEntry], task_ids: Mapping[TaskEntry, str]) -> bytes:
    """Return the JSONL file of a config. Values in a mixed-type column are converted to JSON text."""
    rows = [_build_row(entry, task_ids[entry]) for entry in entries]
    for column in find_mixed_type_columns(entries):
        for row in rows:
            if not isinstance(row.get(column), str | None):
                row[column] = json.dumps(row[column])
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def count_row_licenses(entries: Iterable[TaskEntry]) -> dict[str, int]:
    """Return the number of tasks under each license that the rows themselves declare."""
    task_counts: Counter[str] = Counter()
    for entry in entries:
        value: object = next(filter(None, map(entry.task.row.get, _LICENSE_COLUMNS)), [])
        licenses = value if isinstance(value, list) else [value]
        task_counts.update({license_id for license_id in licenses if type(license_id) is str})
    return dict(sorted(task_counts.items()))


def _has_parquet_type(column: str, values: list[Any]) -> bool:
    try:
        return not unify_types(ColumnType(), values, (column,)).find_empty_struct((column,))
    except ColumnTypeError:
        return False


def _build_row(entry: TaskEntry, task_id: str) -> dict[str, Any]:
    row, ops = dict(entry.task.row), entry.task.ops
    if ops is not None and not entry.has_explicit_id:
        row["_n_ops"] = len(ops)
    if row.get("ops") is None and entry.profile:
        row["_traced_ops"] = entry.profile.traced_ops
    row["_task_id"] = task_id
    return row


def _get_ops_text(entry: TaskEntry) -> str:
    ops = entry.task.row.get("ops") or ""
    return ops if isinstance(ops, str) else json.dumps(ops)


def _prefix_colliding_ids(task_ids: dict[TaskEntry, str], get_prefix: Callable[[TaskEntry], str]) -> None:
    """Prefix each id in `task_ids` that several entries share, if their prefixes differ."""
    entries_by_id = defaultdict(list)
    for entry, task_id in task_ids.items():
        entries_by_id[task_id].append(entry)
    for task_id, entries in entries_by_id.items():
        if len(set(map(get_prefix, entries))) > 1:
            task_ids.update((entry, f"{get_prefix(entry)}/{task_id}") for entry in entries)
