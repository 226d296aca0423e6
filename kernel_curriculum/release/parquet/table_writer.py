"""Writing rows to Parquet in batches, and checking that they read back unchanged."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ...curriculum.rows.column_types import ColumnType
from ...errors import KcurError
from ...utils.files import hash_file
from .arrow_arrays import build_arrow_array, get_arrow_type

_ROW_GROUP_BYTES = 8 * 2**20
_READ_BATCH_ROW_COUNT = 1024

ColumnBatch = Mapping[str, list[Any]]
"""A batch of rows in column-major form: the values of each column, by column name."""


class TableInfo(msgspec.Struct, frozen=True):
    """The metadata of a Parquet file that was written and read back successfully."""

    row_type: ColumnType
    row_count: int
    arrow_bytes: int
    """The uncompressed size in memory."""
    file_bytes: int
    sha256: str


def transpose_rows(row_type: ColumnType, rows: list[dict[str, Any]]) -> ColumnBatch:
    return {name: [row.get(name) for row in rows] for name in row_type.fields}


class ColumnChecksums:
    """A checksum of the types, values and order in each column. It does not depend on batch boundaries."""

    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}

    def add_json_batch(self, row_type: ColumnType, batch: ColumnBatch) -> None:
        """Add JSON values in the form in which Parquet is expected to return them."""
        self._add_batch(
            {
                name: _normalize_values(column_type, batch[name])
                for name, column_type in row_type.fields.items()
            }
        )

    def find_mismatch(self, parquet_path: Path) -> str | None:
        """Return a description of how the Parquet file differs from the added values, or None."""
        actual_checksums = ColumnChecksums()
        with pa.OSFile(bytes(parquet_path)) as file:
            try:
                for row_group in _iter_row_groups(pq.ParquetFile(file)):
                    for batch in row_group.to_batches(_READ_BATCH_ROW_COUNT):
                        actual_checksums._add_batch(batch.to_pydict())
            except (pa.ArrowException, OSError, TypeError) as error:
                return f"it is not a readable Parquet file of JSON values: {error}"
        actual, expected = actual_checksums._checksums, self._checksums
        if list(actual) != list(expected):
            return f"expected the columns {list(expected)}, got {list(actual)}"
        mismatched_columns = [name for name in expected if actual[name] != expected[name]]
        if mismatched_columns:
            return f"the columns {mismatched_columns} have different values or a different row order"
        return None

    def _add_batch(self, batch: ColumnBatch) -> None:
        for name, values in batch.items():
            # MessagePack is fast and distinguishes 1, 1.0 and true. The header is only the batch length.
            header_bytes = len(msgspec.msgpack.encode([None] * len(values))) - len(values)
            encoded_values = memoryview(msgspec.msgpack.encode(values))[header_bytes:]
            self._checksums[name] = zlib.crc32(encoded_values, self._checksums.get(name, 0))


class TableWriter:
    """A Parquet writer that compresses one row group on a background thread while the next is filled."""

    def __init__(self, path: Path, row_type: ColumnType) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._row_type = row_type
        self._schema = pa.schema(get_arrow_type(row_type))
        self._expected_checksums = ColumnChecksums()
        self._buffered_batches: list[pa.RecordBatch] = []
        self._row_count = self._arrow_bytes = self._buffered_bytes = 0
        self._file = pa.OSFile(bytes(path), "wb")
        # The Hub recommends a page index, and chunks that stay mostly unchanged when one row is edited.
        self._writer = pq.ParquetWriter(
            self._file,
            self._schema,
            compression="zstd",
            use_dictionary=False,  # Dictionary encoding is slower, and no smaller after compression.
            write_page_index=True,
            use_content_defined_chunking=True,
        )
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._executor.shutdown()
        with self._file:
            self._writer.close()

    def write_batch(self, batch: ColumnBatch) -> None:
        self._expected_checksums.add_json_batch(self._row_type, batch)
        arrays = [
            build_arrow_array(column_type, batch[name]) for name, column_type in self._row_type.fields.items()
        ]
        record_batch = pa.RecordBatch.from_arrays(arrays, schema=self._schema)
        self._buffered_batches.append(record_batch)
        self._row_count += record_batch.num_rows
        self._buffered_bytes += record_batch.nbytes
        if self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._submit_row_group()

    def finish_table(self) -> TableInfo:
        """Close the file and read it back. Raise `KcurError` if it differs from what was written."""
        self._submit_row_group()
        self._wait_for_write()
        self._writer.close()
        self._file.close()
        sha256_future = self._executor.submit(hash_file, self._path)
        if mismatch := self._expected_checksums.find_mismatch(self._path):
            raise KcurError(
                f"The Parquet file of the config {self._path.parent.name} did not read back as it was "
                f"written: {mismatch}. Check the disk, or try a pyarrow version other than {pa.__version__}."
            )
        file_bytes = self._path.stat().st_size
        return TableInfo(
            self._row_type, self._row_count, self._arrow_bytes, file_bytes, sha256_future.result()
        )

    def _wait_for_write(self) -> None:
        if self._pending_write:
            self._pending_write.result()

    def _submit_row_group(self) -> None:
        self._wait_for_write()
        if self._buffered_batches:
            row_group = pa.Table.from_batches(self._buffered_batches)
            self._pending_write = self._executor.submit(self._writer.write_table, row_group)
        self._arrow_bytes += self._buffered_bytes
        self._buffered_batches, self._buffered_bytes = [], 0


def _iter_row_groups(parquet_file: pq.ParquetFile) -> Iterator[pa.Table]:
    """Yield each row group while the next one is decompressed on a background thread."""
    with ThreadPoolExecutor(1) as executor:
        pending_reads: deque[Future[pa.Table]] = deque()
        for index in range(parquet_file.num_row_groups):
            pending_reads.append(executor.submit(parquet_file.read_row_group, index, use_threads=False))
            if len(pending_reads) > 1:
                yield pending_reads.popleft().result()
        yield from (future.result() for future in pending_reads)


def _normalize_values(column_type: ColumnType, values: list[Any]) -> list[Any]:
    """Apply Parquet's two changes to JSON values: an absent key becomes null, and 1 among floats 1.0."""
    if column_type.kind == "float":
        return [None if value is None else float(value) for value in values]
    if column_type.item and column_type.item.kind in ("float", "list", "struct"):
        items = iter(_normalize_values(column_type.item, list(chain.from_iterable(filter(None, values)))))
        return [value and list(islice(items, len(value))) for value in values]
    if column_type.kind == "struct":
        columns = [
            _normalize_values(field_type, [(value or {}).get(name) for value in values])
            for name, field_type in column_type.fields.items()
        ]
        structs = (dict(zip(column_type.fields, row, strict=True)) for row in zip(*columns, strict=True))
        return [None if value is None else struct for value, struct in zip(values, structs, strict=True)]
    return values
