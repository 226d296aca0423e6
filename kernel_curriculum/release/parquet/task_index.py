"""The derived config `task_index`, which lists the position, code hash and level of every task."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from ...curriculum.layout import TASK_INDEX_CONFIG, get_parquet_path
from ...curriculum.rows.column_types import ColumnType
from ...curriculum.rows.jsonl_reader import RowBatch
from ...curriculum.rows.scanner import ConfigScanner
from ...tasks.task import get_level, hash_code
from .table_writer import ColumnBatch

STRING_COLUMN, INT_COLUMN = ColumnType("string"), ColumnType("int")
TASK_KEY_COLUMNS = {
    "config": STRING_COLUMN,
    "position": INT_COLUMN,
    "_task_id": STRING_COLUMN,
    "code_sha256": STRING_COLUMN,
}
INDEX_ROW_TYPE = ColumnType(
    "struct", fields={**TASK_KEY_COLUMNS, "n_ops": INT_COLUMN, "level": STRING_COLUMN}
)

_READ_BATCH_ROW_COUNT = 4096


class IndexedTask(Struct, frozen=True, gc=False):
    """A task without its code, which is sufficient for `evaluate_records`."""

    id: str
    code_sha256: str
    ops: list[str] | None


def build_index_batch(config_name: str, scanner: ConfigScanner, batch: RowBatch) -> ColumnBatch:
    """Return the index rows for `batch`, which must be the last batch that `scanner` yielded."""
    start = len(scanner.task_ids) - len(batch.rows)
    op_counts = scanner.op_counts[start:]
    return {
        "config": [config_name] * len(op_counts),
        "position": list(range(start, len(scanner.task_ids))),
        "_task_id": scanner.task_ids[start:],
        "code_sha256": [hash_code(row["code"]) for row in batch.rows],
        "n_ops": op_counts,
        "level": list(map(get_level, op_counts)),
    }


def iter_derived_rows(
    release_directory: Path, config_name: str, column_names: Sequence[str]
) -> Iterator[tuple[Any, ...]]:
    """Yield the values of `column_names` for each row of a derived config."""
    with pa.OSFile(bytes(release_directory / get_parquet_path(config_name))) as file:
        for batch in pq.ParquetFile(file).iter_batches(_READ_BATCH_ROW_COUNT, columns=column_names):
            yield from zip(*(batch[name].to_pylist() for name in column_names), strict=True)


def read_code_hashes(release_directory: Path) -> dict[str, list[str]]:
    """Return the code hashes of each config, in task order."""
    hashes_by_config: dict[str, list[str]] = {}
    rows = iter_derived_rows(release_directory, TASK_INDEX_CONFIG, ["config", "code_sha256"])
    for config_name, code_sha256 in rows:
        hashes_by_config.setdefault(config_name, []).append(code_sha256)
    return hashes_by_config
