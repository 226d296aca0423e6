"""The output file of `grade`: stores each row as soon as it is graded, and provides rows to resume from."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ..curriculum.output_check import check_output_path
from ..utils.atomic_write import write_file_atomically
from ..utils.locks import lock_file
from ..utils.text_format import format_count
from .report import GradeReport, VariantGrade

_ROW_SIGNATURE = rb'\A\{"passed":\w+,"outcome":"[\w-]+","error":'
_REPORT_SIGNATURE = rb'\A\{\s*"ok":\s*\w+,\s*"task_id":'
_encode_rows = msgspec.json.Encoder().encode_lines
_decode_row = msgspec.json.Decoder(VariantGrade).decode


class _StoredReport(msgspec.Struct):
    rows: list[VariantGrade]


class ResultStore:
    """Appends rows to a journal. Create it with `open_result_store`.

    A `.jsonl` output is its own journal. Any other output gets the whole report at the end of the run, and
    its journal is `OUTPUT.partial` until then.

    Attributes:
        notes: Messages for the user about the earlier rows that this run does not use.
        lock_path: The lock file that keeps other runs from writing to the output.
    """

    def __init__(self, output: Path, inputs: Sequence[object]) -> None:
        self.notes: list[str] = []
        self._output_name = str(output)
        path = Path(os.path.realpath(output))
        self._report_path = None if output.suffix.lower() == ".jsonl" else path
        self._journal_path = Path(f"{path}.partial") if self._report_path else path
        self._archive_path = Path(f"{path}.superseded")
        signature = _REPORT_SIGNATURE if self._report_path else _ROW_SIGNATURE
        check_output_path(output, inputs=inputs, signature=signature)
        sidecar_path = self._journal_path if self._report_path else self._archive_path
        check_output_path(sidecar_path, inputs=inputs, signature=_ROW_SIGNATURE)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.lock_path = path.with_name(f".{path.name}.kcur-lock")

    def resume_rows(self, grading_hashes: Iterable[str]) -> dict[str, VariantGrade]:
        """Return the stored rows that have one of `grading_hashes`, and keep only those in the journal.

        A row with the outcome `infra-error` is dropped. The other rows of a `.jsonl` output would distort
        its pass rates, so they move to `OUTPUT.superseded`.
        """
        requested_hashes = set(grading_hashes)
        rows_by_hash = {}
        superseded_lines = []
        for line, row in self._iter_stored_rows():
            if row and row.outcome == "infra-error":
                continue
            if row and row.grading_sha256 in requested_hashes:
                rows_by_hash[row.grading_sha256] = row
            elif line.endswith(b"\n") or row:  # Anything else is the incomplete last write of a killed run.
                superseded_lines.append(line.rstrip() + b"\n")
        if superseded_lines and not self._report_path:
            with self._archive_path.open("ab") as archive:
                archive.writelines(superseded_lines)
            self.notes.append(
                f"Moved {format_count(len(superseded_lines), 'earlier row')} that this run does not use "
                f"from {self._output_name} to {self._archive_path.name}."
            )
        write_file_atomically(self._journal_path, _encode_rows(rows_by_hash.values()))
        return rows_by_hash

    def append_row(self, row: VariantGrade) -> None:
        with self._journal_path.open("ab") as journal:
            journal.write(_encode_rows([row]))

    def write_report(self, report: GradeReport) -> None:
        """Write the final output: the report, or its rows in the order of the candidates."""
        if self._report_path:
            encoded_report = msgspec.json.format(msgspec.json.encode(report), indent=1)
            write_file_atomically(self._report_path, encoded_report + b"\n")
            self._journal_path.unlink()
        else:
            write_file_atomically(self._journal_path, _encode_rows(report.rows))

    def _iter_stored_rows(self) -> Iterator[tuple[bytes, VariantGrade | None]]:
        """Yield each stored row with its line in the journal. The row is None if the line is invalid."""
        if self._report_path:
            # The report of another version of kcur has no rows to reuse.
            with suppress(FileNotFoundError, msgspec.DecodeError):
                report = msgspec.json.decode(self._report_path.read_bytes(), type=_StoredReport)
                yield from ((b"", row) for row in report.rows)
        with suppress(FileNotFoundError), self._journal_path.open("rb") as journal:
            for line in filter(bytes.strip, journal):
                try:
                    yield line, _decode_row(line)
                except (msgspec.DecodeError, UnicodeError):
                    yield line, None


@contextmanager
def open_result_store(output: str | Path | None, inputs: Sequence[object]) -> Iterator[ResultStore | None]:
    """Yield the store for `output`, or None if there is no output. Wait if another run is writing to it.

    Raises:
        UsageError: Writing to `output` would destroy a file.
        UnavailableError: The other run did not end in time.
    """
    if not output:
        yield None
        return
    store = ResultStore(Path(output), inputs)
    with lock_file(store.lock_path):
        yield store
