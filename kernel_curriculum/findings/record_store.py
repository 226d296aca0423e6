"""Reading, merging and encoding the records of `verification.jsonl`."""

import codecs
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from ..curriculum.layout import RECORDS_FILE as RECORDS_FILE
from ..curriculum.rows.jsonl_reader import find_encoding_error, iter_lines
from ..errors import KcurError, Problem
from ..utils.strict_json import InvalidJsonError
from .records import RECORD_FORMAT, Mode, Record

_MAX_RECORD_BYTES = 32 * 2**20
_RECORD_PREFIX = b'{"format":'
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_BAD_RECORD_HINT = (
    "Check that `kcur verify` wrote this file. If it did, delete the line and run `kcur verify` again."
)
_decode_record = msgspec.json.Decoder(Record).decode


class _RecordHeader(msgspec.Struct):
    format: int


class RecordStore:
    """A set of records, in which a record replaces an earlier one with the same code, hardware and modes.

    Args:
        records: The initial records.
        include_dry_runs: Whether `get_best_record` and `has_task_id` consider the records of dry runs.
            By default they do not, because a dry run verifies no values.
    """

    def __init__(self, records: Iterable[Record] = (), *, include_dry_runs: bool = False) -> None:
        self._records_by_code: dict[str, dict[tuple[str, tuple[Mode, ...]], Record]] = {}
        self._task_ids: set[str] = set()
        self._counts_by_hardware: Counter[str] = Counter()
        self._include_dry_runs = include_dry_runs
        for record in records:
            self.add(record)

    def __iter__(self) -> Iterator[Record]:
        return (record for records in self._records_by_code.values() for record in records.values())

    def __len__(self) -> int:
        return self._counts_by_hardware.total()

    def add(self, record: Record) -> None:
        key = record.environment.hardware, record.modes
        existing_records = self._records_by_code.setdefault(record.code_sha256, {})
        self._counts_by_hardware[record.environment.hardware] += key not in existing_records
        existing_records[key] = record
        if self._is_eligible(record):
            self._task_ids.update(record.task_ids)

    def get_records(self, code_sha256: str) -> list[Record]:
        """Return a program's records, best first.

        A GPU ranks above a CPU, then both modes above one, then the hardware that has the most records.
        An audit by kcur 0.2.0 or earlier ranks last if there is a later one, which finds more defects.
        """
        records = list(self._records_by_code.get(code_sha256, {}).values())
        if len(records) > 1:
            records.sort(key=self._get_priority, reverse=True)
            if any(record.audit and not _has_outdated_audit(record) for record in records):
                records.sort(key=_has_outdated_audit)
        return records

    def get_matching_record(self, record: Record) -> Record | None:
        """Return the record that adding `record` would replace."""
        key = record.environment.hardware, record.modes
        return self._records_by_code.get(record.code_sha256, {}).get(key)

    def get_best_record(self, code_sha256: str) -> Record | None:
        return next(filter(self._is_eligible, self.get_records(code_sha256)), None)

    def get_median_time_us(
        self, code_sha256: str, hardware: str | None, kind: Literal["eager", "compiled"]
    ) -> float | None:
        """Return a program's median time on `hardware`, or None if it was not timed there."""
        for record in self.get_records(code_sha256):
            timing = record.eager if kind == "eager" else record.compiled
            if timing and record.environment.hardware == hardware:
                return timing.median_us
        return None

    def has_task_id(self, task_id: str) -> bool:
        """Return whether a task with this id has a record, even a record of different code."""
        return task_id in self._task_ids

    def _is_eligible(self, record: Record) -> bool:
        return self._include_dry_runs or record.environment.device != "meta"

    def _get_priority(self, record: Record) -> tuple[object, ...]:
        hardware = record.environment.hardware
        is_gpu = record.environment.device == "cuda"
        return is_gpu, len(record.modes), self._counts_by_hardware[hardware], hardware, record.modes


def _has_outdated_audit(record: Record) -> bool:
    return record.audit is not None and record.audit.tolerance is None


def read_records(path: Path) -> RecordStore:
    """Read a records file. A missing file has no records, and a last line truncated by a kill is ignored."""
    records = RecordStore()
    if not path.exists():
        return records
    if not path.is_file():
        raise KcurError(f"{path} is not a regular file. Pass the path of a records file.")
    with path.open("rb", buffering=2**20) as file:
        try:
            for line_number, raw_line in iter_lines(file, _MAX_RECORD_BYTES):
                # Concatenated files can have a byte order mark on any line.
                line = raw_line.removeprefix(codecs.BOM_UTF8).strip()
                if line and (record := _parse_record(line, line_number, raw_line.endswith(b"\n"))):
                    records.add(record)
        except InvalidJsonError as error:
            problem = Problem("bad-record", str(error), error.hint, str(path), error.line_number)
            raise KcurError(f"Cannot read {path}.", [problem]) from None
    return records


def encode_records(records: Iterable[Record]) -> bytes:
    """Encode records as JSONL, sorted so that the bytes do not depend on the order of completion."""
    sorted_records = sorted(
        records, key=lambda record: (record.code_sha256, record.environment.hardware, record.modes)
    )
    return msgspec.json.Encoder().encode_lines(sorted_records)


def select_timing_hardware(records: Iterable[Record]) -> str | None:
    """Return the hardware whose timings are compared: a GPU before a CPU, then the one with most timings."""
    timing_counts = Counter(
        (record.environment.device == "cuda", record.environment.hardware)
        for record in records
        if record.eager
    )
    ranking = [(is_gpu, count, hardware) for (is_gpu, hardware), count in timing_counts.items()]
    return max(ranking)[2] if ranking else None


def _parse_record(line: bytes, line_number: int, has_newline: bool) -> Record | None:
    """Return the record in `line`, or None if `line` is the start of a record whose write was interrupted."""
    try:
        record = _decode_record(line)
    except _DECODE_ERRORS as error:
        is_record_start = _RECORD_PREFIX.startswith(line[: len(_RECORD_PREFIX)]) and b"\r" not in line
        if is_record_start and not has_newline and not isinstance(error, msgspec.ValidationError):
            return None
        raise _create_record_error(line, line_number, str(error)) from None
    if record.format != RECORD_FORMAT:
        raise _create_record_error(line, line_number, f"unknown format {record.format}")
    return record


def _create_record_error(line: bytes, line_number: int, cause: str) -> InvalidJsonError:
    try:
        record_format = msgspec.json.decode(line, type=_RecordHeader).format
    except _DECODE_ERRORS:
        record_format = RECORD_FORMAT
    if record_format > RECORD_FORMAT:
        message = f"this record has format {record_format}, which is newer than this version of kcur supports"
        hint = "Upgrade kcur."
    elif encoding_error := find_encoding_error(line):
        message, hint = str(encoding_error), encoding_error.hint
    else:
        message, hint = f"this is not a verification record: {cause}", _BAD_RECORD_HINT
    return InvalidJsonError("bad-record", message, hint, line_number)
