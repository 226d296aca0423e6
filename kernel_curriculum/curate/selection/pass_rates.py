"""`--difficulty`: reading the pass rates of a training run or of `kcur grade`, and matching them to tasks."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from math import fsum
from pathlib import Path

from ...errors import KcurError, Problem
from ...sources.table_row import TableRow
from ...sources.tables import read_table
from ...utils.files import read_text_in_any_encoding
from ...utils.strict_json import InvalidJsonError, parse_json
from .task_entries import TaskEntry

_MAX_FILE_BYTES = 2**30
_ID_COLUMNS = ("task_id", "_task_id", "code_sha256", "task_sha256")
_RATE_COLUMNS = ("pass_rate", "passed")
# These outcomes of `grade` are failures of the task or the environment, not of the sample.
_UNSCORED_OUTCOMES = ("unjudgeable", "infra-error")
_HEADER_PATTERN = re.compile(r"(?=.*(task[ _]id|sha256)).*(pass[ _]rate|passed)", re.IGNORECASE)
_ROW_FORMAT_HINT = "Each row needs task_id or code_sha256, and pass_rate (0 to 1) or passed (true or false)."
_MISSING = object()


def assign_pass_rates(entries: Sequence[TaskEntry], path: Path) -> None:
    """Set each entry's `pass_rate` to the mean of its rows in the file at `path`.

    A row identifies a task by code hash, `source/id`, `config/id` or id, in that order of precedence.

    Raises:
        KcurError: The file is malformed, matches no task, or has a key that matches two different programs.
    """
    rates_by_key = _read_pass_rates(path, {entry.task.code_sha256 for entry in entries})
    first_entry_by_key: dict[str, TaskEntry] = {}
    for entry in entries:
        task = entry.task
        id_with_source, id_with_config = f"{entry.source_name}/{task.id}", f"{entry.config}/{task.id}"
        keys = (task.code_sha256, id_with_source, id_with_config, task.id)
        if key := next((key for key in keys if key in rates_by_key), None):
            if first_entry_by_key.setdefault(key, entry).task.code != task.code:
                raise KcurError(
                    f"{path} has a pass rate for {key!r}, which is the id of two different tasks. "
                    f"Write the id as {id_with_source} or {id_with_config}, or use a code_sha256 column."
                )
            entry.pass_rate = fsum(rates_by_key[key]) / len(rates_by_key[key])
    if not first_entry_by_key:
        example = " It has no row with a pass rate or a scored outcome."
        if rates_by_key:
            example = (
                f" Its first id is {next(iter(rates_by_key))!r}; the first task's is {entries[0].task.id!r}."
            )
        raise KcurError(
            f"{path} matches none of the source's tasks.{example} "
            "Check that the pass rates were measured on this source."
        )


def _read_pass_rates(path: Path, code_hashes: Container[str]) -> dict[str, list[float]]:
    """Return the pass rates in the file by task key. A row without a rate or a score is skipped.

    The key is the row's `task_sha256` if that is in `code_hashes`, because ids differ between sources.
    """
    rates_by_key = defaultdict(list)
    for row_index, row in enumerate(_iter_rows(path)):
        key, raw_rate = _get_first_value(row, _ID_COLUMNS), _get_first_value(row, _RATE_COLUMNS)
        if isinstance(task_sha256 := row.values.get("task_sha256"), str) and task_sha256 in code_hashes:
            key = task_sha256
        if type(key) not in (str, int) or raw_rate is _MISSING:
            message = f"no task id or no pass rate among the columns {', '.join(map(repr, row.values))}"
        elif raw_rate in (None, "") or row.values.get("outcome") in _UNSCORED_OUTCOMES:
            continue
        elif (rate := _parse_pass_rate(raw_rate)) is None:
            message = f"{raw_rate!r} is not a pass rate"
        else:
            rates_by_key[str(key).strip()].append(rate)
            continue
        raise _create_read_error(path, row.create_problem(row_index, "pass-rate", message, _ROW_FORMAT_HINT))
    return rates_by_key


def _get_first_value(row: TableRow, columns: Sequence[str]) -> object:
    return next((row.values[column] for column in columns if column in row.values), _MISSING)


def _parse_pass_rate(value: object) -> float | None:
    """Parse a fraction, percentage or boolean. Return None if `value` is invalid or outside [0, 1]."""
    text = str(value).strip().lower().replace(",", ".")
    try:
        rate = float({"true": "1", "false": "0"}.get(text, text.removesuffix("%")))
    except ValueError:
        return None
    rate /= 100 if text.endswith("%") else 1
    return rate if 0 <= rate <= 1 else None


def _iter_rows(path: Path) -> Iterator[TableRow]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        yield from _iter_csv_rows(path)
    elif suffix == ".json":
        yield from _read_json_rows(path)
    else:
        yield from read_table(path, str(path))


def _read_json_rows(path: Path) -> list[TableRow]:
    """Read a JSON list of rows, a report of `grade`, or an object that maps task ids to pass rates."""
    try:
        document = parse_json(read_text_in_any_encoding(path, _MAX_FILE_BYTES))
    except InvalidJsonError as error:
        raise _create_read_error(path, error.to_problem(str(path))) from None
    if isinstance(document, dict) and isinstance(rows := document.get("rows"), list):
        # A report of kcur 0.2.0 names its only task at the top level.
        task_columns = {column: document[column] for column in _ID_COLUMNS if column in document}
        document = [task_columns | row if isinstance(row, dict) else row for row in rows]
    elif isinstance(document, dict):
        document = [{"task_id": task_id, "pass_rate": rate} for task_id, rate in document.items()]
    if not isinstance(document, list) or not all(isinstance(row, dict) for row in document):
        raise KcurError(f'{path} must contain a list of rows, or an object such as {{"task-1": 0.25}}.')
    return [TableRow(row, str(path), None) for row in document]


def _iter_csv_rows(path: Path) -> Iterator[TableRow]:
    """Yield the rows below the header. Any lines above the header are a title."""
    lines = io.StringIO(read_text_in_any_encoding(path, _MAX_FILE_BYTES), newline=None).readlines()
    header_index = next((index for index, line in enumerate(lines) if _HEADER_PATTERN.match(line)), 0)
    try:
        delimiter = csv.Sniffer().sniff("".join(lines[header_index:][:1]), delimiters=",;\t|").delimiter
        reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
        columns = list(map(_normalize_column_name, next(reader)))
        for raw_cells in reader:
            cells, line_number = [cell.strip() for cell in raw_cells], header_index + reader.line_num
            if any(cells[len(columns) :]):
                message = f"more cells ({len(cells)}) than columns ({len(columns)})"
                hint = "Use a decimal point: write 0.5, not 0,5."
                raise _create_read_error(path, Problem("pass-rate", message, hint, str(path), line_number))
            if any(cells):
                yield TableRow(dict(zip(columns, cells, strict=False)), str(path), line_number)
    except csv.Error as error:
        raise KcurError(
            f"Cannot read {path} as CSV: {error}. Check the header and the quotes. {_ROW_FORMAT_HINT}"
        ) from None


def _normalize_column_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _create_read_error(path: Path, problem: Problem) -> KcurError:
    return KcurError(f"Cannot read the pass rates in {path}.", [problem])
