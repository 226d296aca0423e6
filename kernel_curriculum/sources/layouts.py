"""Converts a table's rows to tasks, by finding the columns that contain the program and the id."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import orjson

from ..errors import KcurError
from ..tasks.task import Task
from ..utils.strict_json import JsonObject
from .kernelbook import convert_to_standard_form
from .table_row import TableRow

_VERL_CODE_COLUMN = "reward_model.ground_truth"
CODE_COLUMNS = (
    "code",  # kcur and KernelBench
    "python_code",  # KernelBook
    _VERL_CODE_COLUMN,  # Dr. Kernel and other verl data
)
_MAX_DISPLAYED_PROBLEMS = 20
_MAX_DISPLAYED_COLUMNS = 100


def convert_rows(rows: Sequence[TableRow], code_column: str) -> tuple[list[Task], int]:
    """Convert the rows of one config to tasks.

    Each task's row has a `code` column. It has a `_task_id` column only if the source provides an id.

    Returns:
        The tasks, and the number of programs that were rewritten to the standard form.

    Raises:
        KcurError: A row has no program, an invalid id or a duplicate id.
    """
    tasks, problems, converted_count = [], [], 0
    first_index_by_id: dict[str, int] = {}
    for index, (row, source_id) in enumerate(zip(rows, _get_source_ids(rows), strict=True)):
        values = row.values
        code = _get_column_value(values, code_column)
        task_id = str(index if source_id is None else source_id)
        if code_column in row.base64_columns:
            raise KcurError(
                f"The binary column `{code_column}` of {row.file} is not UTF-8 text. "
                "Store the programs' source code in it, uncompressed."
            )
        if not isinstance(code, str):
            message, hint = f"`{code_column}` is not a string", "Set it to the program's source code."
        elif code_column == _VERL_CODE_COLUMN and _is_malformed_object(values.get("extra_info")):
            message, hint = "`extra_info` is not a valid JSON object", "Write it with `json.dumps`."
        elif not (source_id is None or (type(source_id) in (str, int) and task_id.strip())):
            message, hint = f"the id {source_id!r} is invalid", "Set `_task_id` to a non-empty string."
        elif (first_index := first_index_by_id.setdefault(task_id, index)) != index:
            first_line = rows[first_index].line
            location = f"line {first_line}" if first_line else f"row {first_index}"
            message, hint = f"the id {task_id!r} is also on {location}", "Give each row a unique id."
        else:
            if code_column != "code" or "entry_point" in values:
                values = _normalize_row(values, code_column, code)
                converted_count += values["code"] != code
            if source_id is not None and values.get("_task_id") != task_id:
                values = {**values, "_task_id": task_id}  # Copied, because a `ParseCache` may share the row.
            tasks.append(Task(task_id, values["code"], values))
            continue
        problems.append(row.create_problem(index, "bad-row", message, hint))
    if problems:
        raise KcurError(
            f"{len(problems):,} of the rows cannot be read as tasks.", problems[:_MAX_DISPLAYED_PROBLEMS]
        )
    return tasks, converted_count


def find_code_column(rows: Sequence[TableRow], requested_column: str | None) -> str:
    """Return the first of `requested_column` and `CODE_COLUMNS` that contains a string in any row."""
    for column in filter(None, (requested_column, *CODE_COLUMNS)):
        if any(isinstance(_get_column_value(row.values, column), str) for row in rows):
            return column
    columns: dict[str, None] = {}
    for row in rows:
        for name, value in row.values.items():
            columns |= dict.fromkeys([f"{name}.{key}" for key in _get_object(value) or ()] or [name])
    cause = (
        f"has no text in a column `{requested_column}`"
        if requested_column
        else "has no recognized code column"
    )
    raise KcurError(
        f"Cannot read {rows[0].file}: it {cause}. "
        f"Its columns are: {', '.join([*columns][:_MAX_DISPLAYED_COLUMNS]) or 'none'}. "
        "Pass the column that contains the PyTorch program as --code-column."
    )


def _get_source_ids(rows: Sequence[TableRow]) -> list[object]:
    """Return each row's `_task_id`. If no row has one, use the ids of a known layout if they are unique."""
    task_ids: list[object] = [row.values.get("_task_id") for row in rows]
    if any(task_id is not None for task_id in task_ids):
        return task_ids
    layout_ids = [_get_layout_id(row.values) for row in rows]
    return [*layout_ids] if None not in layout_ids and len(set(layout_ids)) == len(layout_ids) else task_ids


def _get_layout_id(values: JsonObject) -> str | None:
    if values.keys() >= {"level", "name", "problem_id"}:
        # This matches the id of the same KernelBench task when it is read from a directory of programs.
        return f"level{values['level']}/{str(values['name']).removesuffix('.py')}"
    uuid = values.get("uuid", _get_column_value(values, "extra_info.uuid"))
    return str(uuid) if type(uuid) in (str, int) and uuid != "" else None


def _normalize_row(values: JsonObject, code_column: str, code: str) -> JsonObject:
    """Return a copy of the row with the program in the standard form, in the `code` column."""
    row = {name: value for name, value in values.items() if name != code_column}
    if "code" in row:
        row["original_code"] = row["code"]
    entry_point = values.get("entry_point", _get_column_value(values, "extra_info.entry_point"))
    # If the class is already called `Model`, a list and a dict mean `[args, kwargs]` only in KernelBook.
    if isinstance(entry_point, str) and (entry_point != "Model" or code_column == "python_code"):
        code = convert_to_standard_form(code, entry_point)
        row["entry_point"] = "Model"
    if "ops" not in row and (ops := _get_column_value(values, "extra_info.ops")) is not None:
        row["ops"] = ops
    return {**row, "code": code}


def _get_column_value(values: JsonObject, column: str) -> object:
    """Return the value of `column`, or None. A dotted name selects a key of a nested object."""
    if column in values:
        return values[column]
    outer_key, _, inner_column = column.partition(".")
    nested = values.get(outer_key)
    if type(nested) is not dict and (nested is None or (nested := _get_object(nested)) is None):
        return None
    return nested[inner_column] if inner_column in nested else _get_column_value(nested, inner_column)


def _get_object(value: object) -> JsonObject | None:
    """Return `value` if it is an object, the object that it encodes if it is text, and otherwise None."""
    if isinstance(value, str):
        return _parse_object(value) if value.lstrip().startswith("{") else None
    return value if isinstance(value, dict) else None


def _is_malformed_object(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("{") and _parse_object(value) is None


@lru_cache(maxsize=4)  # Several keys of one row's object are read in succession.
def _parse_object(text: str) -> JsonObject | None:
    """Parse JSON, or the `repr` of a dict, which pandas writes to CSV."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # The round trip rejects values that a row cannot contain, such as sets and lone surrogates.
            value = orjson.loads(orjson.dumps(parse(text.strip())))
            return value if isinstance(value, dict) else None
    return None
