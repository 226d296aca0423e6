"""Reads the rows of the text formats: JSONL, JSON and CSV."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from typing import IO, Any

import msgspec

from ..curriculum.rows.jsonl_reader import MAX_LINE_BYTES, read_rows
from ..errors import KcurError, Problem
from ..utils.files import decode_any_encoding, decode_text
from ..utils.strict_json import InvalidJsonError, JsonObject, parse_json
from .size_limit import check_decoded_size, measure_batch
from .table_row import TableRow, check_column_names

_CSV_HINT = "The first line must name the columns, and a cell that contains a line break must be in quotes."
_BOOLEANS = {"true": True, "false": False}
_decode_number = msgspec.json.Decoder(int | float).decode


def transcode_to_utf8(data: bytes, display_name: str) -> bytes:
    """Convert UTF-16, which Windows PowerShell's `>` writes, to UTF-8. Other data is returned unchanged."""
    encoding = json.detect_encoding(data)
    try:
        return data if encoding.startswith("utf-8") else data.decode(encoding).encode()
    except UnicodeError:
        raise KcurError(f"{display_name} is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from None


def read_jsonl(
    file: IO[bytes], display_name: str, row_cache: dict[bytes, JsonObject] | None
) -> list[TableRow]:
    """Read one object per line. `file` must be seekable."""
    is_utf8 = json.detect_encoding(file.read(4)).startswith("utf-8")
    file.seek(0)
    utf8_file = file if is_utf8 else io.BytesIO(transcode_to_utf8(file.read(), display_name))
    rows_by_line_number = read_rows(utf8_file, display_name, row_cache)
    return list(map(TableRow, rows_by_line_number.values(), repeat(display_name), rows_by_line_number))


def read_json(
    file: IO[bytes], display_name: str, row_cache: dict[bytes, JsonObject] | None
) -> list[TableRow]:
    """Read an array of rows, an object of columns, one row, or JSONL, which `Dataset.to_json` writes."""
    try:
        document = parse_json(decode_text(_read_bytes(file, display_name), display_name))
    except InvalidJsonError as error:
        if not str(error).endswith("Extra data"):
            raise KcurError(f"Cannot read {display_name}.", [error.to_problem(display_name)]) from None
        file.seek(0)
        return read_jsonl(file, display_name, row_cache)
    rows = document if type(document) is list else _transpose_columns(document)
    for index, row in enumerate(rows):
        if type(row) is not dict:
            raise KcurError(
                f"Row {index} of {display_name} is not a JSON object. "
                'Write an array of objects, such as [{"code": "..."}].'
            )
    return list(map(TableRow, rows, repeat(display_name)))


def read_csv(file: IO[bytes], display_name: str) -> list[TableRow]:
    """Read a table with a header line. Empty cells become null, and rows of only empty cells are skipped."""
    data = _read_bytes(file, display_name)
    try:
        data.decode()
    except UnicodeDecodeError:  # Converting UTF-8 too would take a third of the time to read it.
        data = decode_any_encoding(data).encode()
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data or data.isspace():
        return []
    # pyarrow accepts a file that ends inside a quoted cell.
    if data.count(b'"') % 2:
        raise KcurError(
            f"{display_name} has an unbalanced quotation mark. Check that the file is complete, and that "
            'each " inside a cell is written as "".'
        )
    columns = {}
    named_columns = [
        (_normalize_header(header), cells) for header, *cells in _iter_csv_columns(data, display_name)
    ]
    check_column_names([name for name, _ in named_columns if name], display_name)
    for index, (name, cells) in enumerate(named_columns):
        if name or any(cells):
            # pandas writes its index without a name, and `datasets` reads such a column under this one.
            columns[name or f"Unnamed: {index}"] = _convert_cells(cells, is_text=name == "_task_id")
    rows = (values for values in zip(*columns.values(), strict=True) if values.count(None) < len(values))
    return list(map(TableRow, map(dict, map(zip, repeat(tuple(columns)), rows)), repeat(display_name)))


def _read_bytes(file: IO[bytes], display_name: str) -> bytes:
    data = file.read()
    if data.startswith(b"version https://git-lfs."):
        problem = Problem("lfs-pointer", "the file is a Git LFS pointer", "Run `git lfs pull`.", display_name)
        raise KcurError(f"Cannot read {display_name}.", [problem])
    return transcode_to_utf8(data, display_name)


def _transpose_columns(document: Any) -> list[Any]:
    """Return the rows of an object of columns, as `DataFrame.to_json` and `Dataset.to_dict` produce it.

    Any other value is one row.
    """
    columns = list(document.values()) if type(document) is dict else []
    if columns and all(type(column) is dict and list(column) == list(columns[0]) for column in columns):
        columns = [list(column.values()) for column in columns]
    if columns and all(type(column) is list and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]
    return [document]


def _iter_csv_columns(data: bytes, display_name: str) -> Iterator[list[str]]:
    """Yield the cells of each column as text, starting with its header."""
    # The `csv` module rejects a cell over 128 KiB, unless a process-wide limit is changed.
    import pyarrow.csv

    header_line = data[:4096].decode("utf-8-sig", "replace").lstrip("\n").partition("\n")[0]
    delimiter = ","
    with suppress(csv.Error):  # The table has only one column.
        delimiter = csv.Sniffer().sniff(header_line, ",\t;|").delimiter
    # pyarrow's type inference would change the id 0001 to 1, and a date to a timestamp.
    column_types = {f"f{index}": pyarrow.string() for index in range(len(header_line) + 1)}
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(data if data.endswith(b"\n") else data + b"\n"),
            pyarrow.csv.ReadOptions(
                autogenerate_column_names=True, block_size=MAX_LINE_BYTES, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "skip" if row.text.isspace() else "error",
            ),
            pyarrow.csv.ConvertOptions(column_types=column_types),
        )
    except pyarrow.ArrowInvalid as error:
        cause = str(error).removeprefix("CSV parse error: ").partition("\n")[0]
        raise KcurError(f"Cannot read {display_name} as CSV: {cause}. {_CSV_HINT}") from None
    check_decoded_size(sum(map(measure_batch, table.to_batches())), display_name)
    return (column.to_pylist() for column in table.columns)


def _normalize_header(header: str) -> str:
    name = header.strip()
    return name.lower() if name.lower() in ("_task_id", "code", "ops") else name


def _convert_cells(cells: list[str], *, is_text: bool) -> list[Any]:
    """Return numbers or booleans if every non-empty cell is one. A number with a leading zero is text."""
    if not is_text:
        with suppress(msgspec.DecodeError):
            return [_decode_number(cell) if cell else None for cell in cells]
        with suppress(KeyError):
            return [_BOOLEANS[cell.lower()] if cell else None for cell in cells]
    return [cell or None for cell in cells]
