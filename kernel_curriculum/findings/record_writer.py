"""Appending to a records file during a run. Concurrent runs, such as one per config, can share the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..curriculum.layout import RECORDS_FILE
from ..curriculum.output_check import check_output_path
from ..curriculum.transaction import lock_curriculum
from ..utils.atomic_write import write_file_atomically
from .record_store import RecordStore, encode_records, read_records
from .records import Record


class RecordWriter:
    """Appends each record as soon as it is complete, so that killing the run loses no finished work.

    Args:
        path: The records file, or None to keep the records in memory only.

    Attributes:
        records: The records that the file contained at the start, and those added since.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path and Path(os.path.realpath(path))
        self.records = read_records(self.path) if self.path else RecordStore()
        self._has_appended = False

    def add(self, record: Record) -> None:
        self.records.add(record)
        if self.path:
            with lock_curriculum(self.path.parent):
                if _has_unterminated_line(self.path):
                    _compact_file(self.path)
                with self.path.open("ab") as file:
                    file.write(encode_records([record]))
            self._has_appended = True

    def close(self) -> None:
        if self.path and self._has_appended:
            with lock_curriculum(self.path.parent):
                _compact_file(self.path)


@contextmanager
def open_record_writer(path: Path | None) -> Iterator[RecordWriter]:
    if path:
        check_output_path(path, allowed_name=RECORDS_FILE)  # `read_records` rejects any other contents.
    writer = RecordWriter(path)
    if writer.path:
        writer.path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield writer
    finally:
        writer.close()


def _compact_file(path: Path) -> None:
    """Rewrite a records file in sorted order, without superseded records or a truncated last line."""
    write_file_atomically(path, encode_records(read_records(path)))


def _has_unterminated_line(path: Path) -> bool:
    if not path.exists() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
