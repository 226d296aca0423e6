"""Conversion of JSON values to Arrow arrays, by constructing the buffers directly.

`pyarrow.array` is avoided for two reasons. It imports pandas, which takes longer than an entire small build,
and it silently coerces a value that does not fit the column's type.
"""

from array import array
from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa

from ...curriculum.rows.column_types import ColumnType

_ARRAY_TYPECODES = {"int64": "q", "uint64": "Q", "float64": "d"}


def get_arrow_type(column_type: ColumnType) -> pa.DataType:
    if column_type.item:
        return pa.list_(get_arrow_type(column_type.item))
    if column_type.kind == "struct":
        return pa.struct([(name, get_arrow_type(field)) for name, field in column_type.fields.items()])
    return pa.type_for_alias(column_type.dtype)


def build_arrow_array(column_type: ColumnType, values: list[Any]) -> pa.Array:
    """Convert `values`, all of which must have been included when `column_type` was inferred."""
    arrow_type, length = get_arrow_type(column_type), len(values)
    if column_type.kind == "null":
        return pa.nulls(length)
    validity_bitmap = None
    if None in values:
        validity_bitmap = _build_bitmap([value is not None for value in values])
        placeholder = {"string": "", "list": [], "struct": {}}.get(column_type.kind, 0)
        values = [placeholder if value is None else value for value in values]
    children = None
    if column_type.item:
        buffers = [_build_offsets(values)]
        children = [build_arrow_array(column_type.item, list(chain.from_iterable(values)))]
    elif column_type.kind == "struct":
        buffers = []
        children = [
            build_arrow_array(field_type, [value.get(name) for value in values])
            for name, field_type in column_type.fields.items()
        ]
    elif column_type.kind == "string":
        encoded_values = list(map(str.encode, values))
        buffers = [_build_offsets(encoded_values), pa.py_buffer(b"".join(encoded_values))]
    elif column_type.kind == "bool":
        buffers = [_build_bitmap(values)]
    else:
        buffers = [pa.py_buffer(array(_ARRAY_TYPECODES[column_type.dtype], values))]
    return pa.Array.from_buffers(arrow_type, length, [validity_bitmap, *buffers], children=children)


def _build_offsets(values: Iterable[Any]) -> pa.Buffer:
    return pa.py_buffer(array("i", accumulate(map(len, values), initial=0)))


def _build_bitmap(flags: list[bool]) -> pa.Buffer:
    binary_digits = "".join("1" if flag else "0" for flag in reversed(flags))
    return pa.py_buffer(int(binary_digits or "0", 2).to_bytes(len(flags) // 8 + 1, "little"))
