"""Type inference for JSON values. Parquet requires a single type for each column."""

from itertools import chain
from typing import Any, Literal

from msgspec import Struct

from ...utils.strict_json import MAX_DEPTH, TOO_DEEP_HINT, TOO_DEEP_MESSAGE, JsonObject

MAX_COLUMNS = 1000
"""The limit includes nested keys. Parquet stores every key for every row, so its size is their product."""

KeyPath = tuple[str | None, ...]
"""The keys that lead from a row to a nested value. None represents the items of a list."""
TypeKind = Literal["null", "bool", "int", "float", "string", "list", "struct"]

_KIND_BY_PYTHON_TYPE: dict[type, TypeKind] = {
    type(None): "null",
    bool: "bool",
    int: "int",
    float: "float",
    str: "string",
    list: "list",
    dict: "struct",
}
_KIND_DESCRIPTIONS = {
    "bool": "a boolean",
    "int": "a number",
    "float": "a number",
    "string": "a string",
    "list": "a list",
    "struct": "an object",
}
# `datasets` reads Parquet with pyarrow.dataset, which adds columns with these names.
_ARROW_RESERVED_NAMES = {"__fragment_index", "__batch_index", "__last_in_fragment", "__filename"}


class ColumnType(Struct, frozen=True):
    """The narrowest type that represents a set of values. The type of a row is a `struct` of its columns.

    Attributes:
        kind: The kind of the values. It is `null` until there is a value other than null.
        min_value: The minimum of zero and the integer values.
        max_value: The maximum of zero and the integer values.
        item: The item type of a `list`.
        fields: The field types of a `struct`.
    """

    kind: TypeKind = "null"
    min_value: int = 0
    max_value: int = 0
    item: "ColumnType | None" = None
    fields: dict[str, "ColumnType"] = {}

    @property
    def dtype(self) -> str:
        """The name of a scalar type in both Arrow and `datasets`."""
        if self.kind == "int":
            return "uint64" if self.max_value >= 2**63 else "int64"
        return "float64" if self.kind == "float" else self.kind

    @property
    def leaf_count(self) -> int:
        """The number of physical columns that Parquet needs for this type."""
        if self.item:
            return self.item.leaf_count
        return sum(field.leaf_count for field in self.fields.values()) or 1

    def find_empty_struct(self, key_path: KeyPath = ()) -> KeyPath | None:
        """Return the path of the first nested struct that has no fields, which Parquet cannot store."""
        if self.item:
            return self.item.find_empty_struct((*key_path, None))
        if self.kind == "struct" and not self.fields:
            return key_path
        nested_paths = (field.find_empty_struct((*key_path, key)) for key, field in self.fields.items())
        return next(filter(None, nested_paths), None)


class ColumnTypeError(ValueError):
    """The values of a column have no common Parquet type.

    Attributes:
        column_name: The top-level column, or None if the error concerns the entire table.
        hint: Instructions for fixing the error.
    """

    def __init__(self, key_path: KeyPath, reason: str, hint: str) -> None:
        super().__init__(f"column {format_key_path(key_path)!r}: {reason}" if key_path else reason)
        self.column_name = key_path[0] if key_path else None
        self.hint = hint


def format_key_path(key_path: KeyPath) -> str:
    """Format a key path for a message, such as `shapes[].rank`."""
    return "".join("[]" if key is None else f".{key}" for key in key_path)[1:]


def unify_types(column_type: ColumnType, values: list[Any], key_path: KeyPath = ()) -> ColumnType:
    """Widen `column_type` so that it also represents all `values` without loss.

    Args:
        column_type: The type of the previous values.
        values: The new values.
        key_path: The location of the values within a row.

    Raises:
        ColumnTypeError: No such type exists.
    """
    value_kinds = {_KIND_BY_PYTHON_TYPE[python_type] for python_type in set(map(type, values))}
    if "null" in value_kinds:
        values = [value for value in values if value is not None]
    if not values:
        return column_type
    kinds = (value_kinds | {column_type.kind}) - {"null"}
    if kinds <= {"int", "float"}:
        integers = [value for value in values if type(value) is int] if "int" in value_kinds else []
        integers += [column_type.min_value, column_type.max_value]
        return _build_numeric_type("float" if "float" in kinds else "int", integers, key_path)
    if len(kinds) > 1:
        previous_kind = column_type.kind if column_type.kind != "null" else min(kinds)
        new_kind = min(kinds - {previous_kind})
        reason = f"{_KIND_DESCRIPTIONS[new_kind]} here, but {_KIND_DESCRIPTIONS[previous_kind]} before"
        raise ColumnTypeError(key_path, reason, "Use one type for all non-null values of the column.")
    [kind] = kinds
    if kind in ("list", "struct") and len(key_path) > MAX_DEPTH:
        raise ColumnTypeError(key_path, TOO_DEEP_MESSAGE, TOO_DEEP_HINT)
    if kind == "list":
        items = list(chain.from_iterable(values))
        return ColumnType(kind, item=unify_types(column_type.item or ColumnType(), items, (*key_path, None)))
    if kind == "struct":
        return _unify_struct_types(column_type, values, key_path)
    return ColumnType(kind)


def _build_numeric_type(kind: TypeKind, integers: list[int], key_path: KeyPath) -> ColumnType:
    min_value, max_value = min(integers), max(integers)
    if kind == "float" and max(-min_value, max_value) > 2**53:
        reason = "an integer beyond 2^53 would be rounded, because the column also contains floats"
    elif min_value < -(2**63) or max_value >= (2**63 if min_value < 0 else 2**64):
        reason = "the integers do not fit in 64 bits"
    else:
        return ColumnType(kind, min_value, max_value)
    raise ColumnTypeError(key_path, reason, "Store the column as strings.")


def _unify_struct_types(column_type: ColumnType, values: list[JsonObject], key_path: KeyPath) -> ColumnType:
    fields = dict(column_type.fields)
    keys = dict.fromkeys(chain.from_iterable(values))
    if len(keys) <= MAX_COLUMNS:
        for key in keys:
            field_path = (*key_path, key)
            if "\0" in key or (not key_path and key in _ARROW_RESERVED_NAMES):
                raise ColumnTypeError(field_path, "Arrow cannot read a column with this name", "Rename it.")
            field_values = [value.get(key) for value in values]
            fields[key] = unify_types(fields.get(key, ColumnType()), field_values, field_path)
        struct_type = ColumnType("struct", fields=fields)
        if struct_type.leaf_count <= MAX_COLUMNS:
            return struct_type
    reason = f"there are over {MAX_COLUMNS:,} different keys"
    raise ColumnTypeError(key_path, reason, "If the keys of an object are data, store it as a string.")
