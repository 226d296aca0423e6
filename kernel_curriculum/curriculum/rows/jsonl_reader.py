"""The batched JSONL reader. Like `parse_json`, it rejects rows that parsers would interpret differently."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import IO, NamedTuple, cast

import msgspec
import orjson

from ...errors import KcurError, Problem
from ...utils.strict_json import InvalidJsonError, JsonObject, check_finite, encode_canonical_json, parse_json

MAX_LINE_BYTES = 16 * 2**20
MAX_PROBLEMS = 1000
"""Reading stops after this many problems in one file, because it is most likely the wrong file."""
TOO_MANY_PROBLEMS_HINT = "Fix the listed problems, then run the command again."

_BATCH_BYTES = 2**20
"""Parquet row groups end at batch boundaries, so changing this value changes the bytes of a release."""
_ESCAPED_COLON_PATTERN = re.compile(rb"\\u003[aA]")
_ONE_OBJECT_PER_LINE_HINT = "Each line must be one complete JSON object."
_NOT_UTF8_MESSAGE = "the file is not UTF-8 text"
_decode_with_python_float_repr = msgspec.json.Decoder(
    float_hook=lambda text: orjson.Fragment(repr(float(text)))
).decode


class JsonlRow(msgspec.Struct, frozen=True, gc=False):
    """One parsed line.

    Attributes:
        line_number: The 1-based line number. Blank lines are counted.
        raw_line: The line's bytes, with its line ending if it has one, and without a byte order mark.
        values: The parsed object.
    """

    line_number: int
    raw_line: bytes
    values: JsonObject


class RowBatch(NamedTuple):
    """The valid rows in about one megabyte of a file.

    Attributes:
        data: All bytes that were read for this batch, including blank and invalid lines.
        line_numbers: The line number of each row.
        raw_lines: The bytes of each row.
        rows: The parsed rows.
        canonical_json: The same bytes as `encode_canonical_json(rows)`.
    """

    data: bytes
    line_numbers: Sequence[int]
    raw_lines: list[bytes]
    rows: list[JsonObject]
    canonical_json: bytes

    def iter_rows(self) -> Iterator[JsonlRow]:
        return map(JsonlRow, self.line_numbers, self.raw_lines, self.rows)


class _LineBatch(NamedTuple):
    """The non-blank lines of a `RowBatch` before they are parsed."""

    data: bytes
    line_numbers: Sequence[int]
    raw_lines: list[bytes]


def read_rows(
    file: IO[bytes], file_name: str, cache: dict[bytes, JsonObject] | None = None
) -> dict[int, JsonObject]:
    """Read all rows of a JSONL file.

    Args:
        file: The file, opened in binary mode.
        file_name: The name to use in error messages.
        cache: Parsed rows, keyed by raw line. Cached lines are not parsed again, and new lines are added.

    Returns:
        The rows in file order, keyed by line number.

    Raises:
        KcurError: The file has invalid lines. `problems` lists them.
    """
    problems: list[Problem] = []
    rows: dict[int, JsonObject] = {}
    for lines in _iter_checked_line_batches(file, file_name, problems):
        cached_rows = [cache.get(raw_line) for raw_line in lines.raw_lines] if cache else []
        if any(cached_rows):
            # Inserting every line number now preserves the order when the uncached rows are filled in.
            rows.update(zip(lines.line_numbers, cast(list[JsonObject], cached_rows), strict=True))
            is_uncached = [row is None for row in cached_rows]
            raw_lines = list(compress(lines.raw_lines, is_uncached))
            lines = _LineBatch(
                b"".join(raw_lines), list(compress(lines.line_numbers, is_uncached)), raw_lines
            )
        batch = _decode_batch(lines, file_name, problems)
        rows.update(zip(batch.line_numbers, batch.rows, strict=True))
        if cache is not None:
            cache.update(zip(batch.raw_lines, batch.rows, strict=True))
    if problems:
        raise KcurError(f"Cannot read {file_name}.", problems)
    return rows


def iter_batches(file: IO[bytes], file_name: str, problems: list[Problem]) -> Iterator[RowBatch]:
    """Yield the valid rows of `file` in batches, and append a problem to `problems` for each invalid line.

    Iteration stops early if the file is not JSONL, a line is too long, or `MAX_PROBLEMS` is reached.
    """
    for lines in _iter_checked_line_batches(file, file_name, problems):
        yield _decode_batch(lines, file_name, problems)


def iter_lines(file: IO[bytes], max_line_bytes: int = MAX_LINE_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield the line number and the bytes of each non-blank line, for a caller with its own decoder.

    Raises:
        InvalidJsonError: A line is longer than `max_line_bytes`.
    """
    for lines in _iter_line_batches(file, max_line_bytes):
        yield from zip(lines.line_numbers, lines.raw_lines, strict=True)


def find_encoding_error(raw_line: bytes) -> InvalidJsonError | None:
    """Return an error if `raw_line` shows that its file is UTF-16 or has CR line endings."""
    if raw_line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return InvalidJsonError("encoding", _NOT_UTF8_MESSAGE, "Save the file as UTF-8.")
    if b"}\r{" in raw_line:
        hint = "Save the file with LF or CRLF line endings."
        return InvalidJsonError("not-jsonl", "lines end in a bare CR", hint)
    return None


def _iter_line_batches(file: IO[bytes], max_line_bytes: int) -> Iterator[_LineBatch]:
    first_line_number = 1
    while data := file.read(_BATCH_BYTES) + file.readline(max_line_bytes + 1):
        text = data.removeprefix(codecs.BOM_UTF8) if first_line_number == 1 else data
        raw_lines = io.BytesIO(text).readlines() or [b""]
        line_numbers: Sequence[int] = range(first_line_number, first_line_number + len(raw_lines))
        first_line_number += len(raw_lines)
        if len(raw_lines[-1]) > max_line_bytes:
            message = f"the line is over the limit of {max_line_bytes >> 20} MiB"
            raise InvalidJsonError("line-too-long", message, _ONE_OBJECT_PER_LINE_HINT, line_numbers[-1])
        if not raw_lines[0] or any(map(bytes.isspace, raw_lines)):
            stripped_lines = list(map(bytes.strip, raw_lines))
            line_numbers = list(compress(line_numbers, stripped_lines))
            raw_lines = list(compress(raw_lines, stripped_lines))
        yield _LineBatch(data, line_numbers, raw_lines)


def _iter_checked_line_batches(
    file: IO[bytes], file_name: str, problems: list[Problem]
) -> Iterator[_LineBatch]:
    """Yield batches until the file has a fatal error, or the caller has filled `problems` to its limit."""
    try:
        for lines in _iter_line_batches(file, MAX_LINE_BYTES):
            starts_at_first_line = bool(lines.line_numbers) and lines.line_numbers[0] == 1
            if starts_at_first_line and (format_error := _find_format_error(lines.raw_lines[0])):
                problems.append(format_error.to_problem(file_name, 1))
                return
            yield lines
            if len(problems) >= MAX_PROBLEMS:
                del problems[MAX_PROBLEMS:]
                message = f"reading stopped after {MAX_PROBLEMS:,} problems"
                problems.append(Problem("too-many-faults", message, TOO_MANY_PROBLEMS_HINT, file_name))
                return
    except InvalidJsonError as error:
        problems.append(error.to_problem(file_name))


def _find_format_error(first_line: bytes) -> InvalidJsonError | None:
    """Detect a file in another format, so that it causes one error instead of one for each line."""
    if first_line.startswith(b"version https://git-lfs."):
        return InvalidJsonError("lfs-pointer", "the file is a Git LFS pointer", "Run `git lfs pull`.")
    if first_line.startswith(b"PAR1"):
        return InvalidJsonError("not-jsonl", "the file is Parquet, not JSONL", "`kcur select` reads Parquet.")
    if b"\0" in first_line[:16]:
        return InvalidJsonError("encoding", _NOT_UTF8_MESSAGE, "Save the file as UTF-8, uncompressed.")
    if first_line.lstrip().startswith(b"[") or first_line.strip() == b"{":
        hint = "Write one object per line: `jq -c '.[]'` converts an array, and `jq -c .` indented JSON."
        return InvalidJsonError("not-jsonl", "the file is an array or indented JSON, not JSONL", hint)
    return find_encoding_error(first_line)


def _decode_batch(lines: _LineBatch, file_name: str, problems: list[Problem]) -> RowBatch:
    return _decode_batch_fast(lines) or _decode_batch_strictly(lines, file_name, problems)


def _decode_batch_fast(lines: _LineBatch) -> RowBatch | None:
    """Decode a batch with msgspec, or return None if any of its lines might be invalid."""
    rows: list[JsonObject] = []
    # orjson formats a float as Python does, unless Python uses exponent notation for it.
    exponent_row_indices: set[int] = set()

    def parse_float(text: str) -> float:
        value = float(text)
        if value and not 1e-4 <= abs(value) < 1e16:
            exponent_row_indices.add(len(rows))
            check_finite(value, text)
        return value

    decode = msgspec.json.Decoder(dict, float_hook=parse_float).decode
    try:
        for raw_line in lines.raw_lines:
            rows.append(decode(raw_line))
        rows_to_encode = rows.copy()
        for index in exponent_row_indices:
            rows_to_encode[index] = _decode_with_python_float_repr(lines.raw_lines[index])
        canonical_json = orjson.dumps(rows_to_encode, option=orjson.OPT_SORT_KEYS)
    except (ValueError, msgspec.DecodeError, RecursionError, orjson.JSONEncodeError):
        return None
    # Decoding drops a duplicate key with its colon. Only an escaped colon could restore the count.
    if _count_colons(lines.data) != _count_colons(canonical_json) or _ESCAPED_COLON_PATTERN.search(
        lines.data
    ):
        return None
    return RowBatch(*lines, rows, canonical_json)


def _count_colons(data: bytes) -> int:
    return len(data) - len(data.replace(b":", b""))  # This is twice as fast as `bytes.count`.


def _decode_batch_strictly(lines: _LineBatch, file_name: str, problems: list[Problem]) -> RowBatch:
    """Decode each line with `parse_json`, and append a problem to `problems` for each invalid line."""
    line_numbers, raw_lines, rows = [], [], []
    for line_number, raw_line in zip(lines.line_numbers, lines.raw_lines, strict=True):
        try:
            rows.append(_parse_row(raw_line))
        except InvalidJsonError as error:
            problems.append(error.to_problem(file_name, line_number))
        else:
            line_numbers.append(line_number)
            raw_lines.append(raw_line)
        if len(problems) >= MAX_PROBLEMS:
            break
    return RowBatch(lines.data, line_numbers, raw_lines, rows, encode_canonical_json(rows))


def _parse_row(raw_line: bytes) -> JsonObject:
    try:
        row = parse_json(raw_line.decode())
    except UnicodeDecodeError:
        raise InvalidJsonError("encoding", "the line is not UTF-8 text", "Save the file as UTF-8.") from None
    if not isinstance(row, dict):
        raise InvalidJsonError("not-json", "the row is not a JSON object", _ONE_OBJECT_PER_LINE_HINT)
    return row
