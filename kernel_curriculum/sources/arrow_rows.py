"""Converts Arrow record batches, from Parquet, `save_to_disk` or memory, to rows of JSON values."""

from base64 import b64encode
from collections.abc import Iterable
from itertools import islice, repeat
from typing import Any

import msgspec
import pyarrow
from pyarrow import types

from ..errors import KcurError
from ..utils.strict_json import JsonObject
from .table_row import TableRow, check_column_names

BATCH_ROW_COUNT = 2048
_PLAIN_TYPE_CHECKS = (types.is_string, types.is_large_string, types.is_integer, types.is_boolean)
_BINARY_TYPE_CHECKS = (
    types.is_binary,
    types.is_large_binary,
    types.is_binary_view,
    types.is_fixed_size_binary,
)
_LIST_TYPE_CHECKS = (types.is_list, types.is_large_list, types.is_fixed_size_list)


def convert_batches(batches: Iterable[Any], display_name: str) -> list[TableRow]:
    """Return the rows of `batches`, which are Arrow record batches or tables with one schema.

    NaN becomes null, a time becomes ISO 8601 text, and a JSON column is parsed. A binary column becomes text
    if all of its values are UTF-8, and base64 otherwise.

    Raises:
        KcurError: A column name is duplicated, or a value cannot be converted.
    """
    converter = _ValueConverter(display_name)
    rows: list[JsonObject] = []
    pending_columns: dict[str, tuple[Any, list[Any]]] = {}
    # Converting in batches avoids having both the Arrow and the Python copy of the file in memory.
    for batch in batches:
        check_column_names(batch.column_names, display_name)
        batch_rows: list[JsonObject] = [{} for _ in range(batch.num_rows)]
        for field, column in zip(batch.schema, batch.columns, strict=True):
            try:
                values = column.to_pylist()
            except OverflowError:
                raise KcurError(
                    f"The column `{field.name}` of {display_name} contains a timestamp outside the years "
                    "1 to 9999. Store it as a string."
                ) from None
            if "binary" in str(field.type):  # The choice of text or base64 depends on every batch.
                pending_columns.setdefault(field.name, (field.type, []))[1].extend(values)
            else:
                values = converter.convert_values(values, field.type, field.name)
            _assign_column(batch_rows, field.name, values)
        rows += batch_rows
    for name, (arrow_type, values) in pending_columns.items():
        _assign_column(rows, name, converter.convert_values(values, arrow_type, name))
    base64_columns = frozenset(converter.base64_columns)
    return list(map(TableRow, rows, repeat(display_name), repeat(None), repeat(base64_columns)))


class _ValueConverter:
    def __init__(self, display_name: str) -> None:
        self.display_name = display_name
        self.base64_columns: set[str] = set()

    def convert_values(self, values: list[Any], arrow_type: Any, column: str) -> list[Any]:
        """Convert the Python `values` of the dotted `column`, which has the type `arrow_type`."""
        if any(check(arrow_type) for check in _PLAIN_TYPE_CHECKS):
            return values
        if types.is_dictionary(arrow_type):
            return self.convert_values(values, arrow_type.value_type, column)
        if isinstance(arrow_type, pyarrow.JsonType):
            return [None if text is None else self._parse_json(text, column) for text in values]
        if any(check(arrow_type) for check in _BINARY_TYPE_CHECKS):
            try:
                return [None if data is None else data.decode() for data in values]
            except UnicodeDecodeError:
                self.base64_columns.add(column)
                return [None if data is None else b64encode(data).decode() for data in values]
        present_values = [value for value in values if value is not None]
        if types.is_struct(arrow_type):
            for field in arrow_type:
                items = [value[field.name] for value in present_values]
                items = self.convert_values(items, field.type, f"{column}.{field.name}")
                _assign_column(present_values, field.name, items)
            return values
        if any(check(arrow_type) for check in _LIST_TYPE_CHECKS):
            items = [item for value in present_values for item in value]
            item_iterator = iter(self.convert_values(items, arrow_type.value_type, column))
            return [None if value is None else list(islice(item_iterator, len(value))) for value in values]
        return msgspec.json.decode(msgspec.json.encode(values, enc_hook=_format_value), type=list[Any])

    def _parse_json(self, text: str, column: str) -> Any:
        try:
            return msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise KcurError(
                f"The JSON column `{column}` of {self.display_name} contains the invalid value "
                f"{text[:60]!r}: {error}. Correct it, and write NaN as null."
            ) from None


def _assign_column(rows: list[JsonObject], name: str, values: list[Any]) -> None:
    for row, value in zip(rows, values, strict=True):
        row[name] = value


def _format_value(value: Any) -> str:
    """Format a value that msgspec cannot encode.

    pyarrow returns nanosecond timestamps and durations as pandas objects, whose `str` is not ISO 8601.
    """
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
