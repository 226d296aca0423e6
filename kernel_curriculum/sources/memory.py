"""Reads sources in memory: a `datasets.Dataset` or `DatasetDict`, a dataframe, or an iterable of dicts."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import orjson

from ..errors import KcurError, UsageError
from .inputs import is_dataframe, is_dataset
from .local import create_table_source, select_configs
from .source import Source
from .table_row import TableRow

_SOURCE_NAME = "rows"
_INPUT_HINT = "Pass a path, a `datasets.Dataset`, or a list of dicts such as [{'code': '...'}]."


def read_memory_source(source: Any, requested_configs: Collection[str], code_column: str | None) -> Source:
    """Copy the rows of `source`. Each split of a `DatasetDict` is a config."""
    has_named_configs = isinstance(source, Mapping) and is_dataset(source)
    if has_named_configs:
        names = select_configs(source, requested_configs, "The DatasetDict")
        rows_by_config = {name: _read_rows(source[name], f"the split {name}") for name in names}
    else:
        rows_by_config = {_SOURCE_NAME: _read_rows(source, f"the {type(source).__name__}")}
    for name, rows in rows_by_config.items():
        if not rows:
            raise KcurError(
                f"{f'The split {name}' if has_named_configs else 'The source'} contains no tasks."
            )
    return create_table_source(_SOURCE_NAME, rows_by_config, code_column, has_named_configs=has_named_configs)


def _read_rows(source: Any, display_name: str) -> list[TableRow]:
    # Arrow batches are several times faster than iteration, but they would bypass a `set_transform`.
    has_arrow_table = is_dataset(source) and getattr(source, "format", {}).get("type", "custom") != "custom"
    if has_arrow_table or is_dataframe(source):
        import pyarrow

        from .arrow_rows import BATCH_ROW_COUNT, convert_batches

        try:
            if has_arrow_table:
                return convert_batches(source.with_format("arrow").iter(BATCH_ROW_COUNT), display_name)
            return convert_batches(pyarrow.RecordBatchReader.from_stream(source), display_name)
        except pyarrow.ArrowException as error:
            raise KcurError(f"Cannot read {display_name}: {error}. Give each column one type.") from None
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise UsageError(f"A {type(source).__name__} is not a source. {_INPUT_HINT}")
    return list(_iter_copied_rows(source, display_name))


def _iter_copied_rows(rows: Iterable[object], display_name: str) -> Iterator[TableRow]:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UsageError(f"Row {index} of {display_name} is a {type(row).__name__}. {_INPUT_HINT}")
        try:
            data = orjson.dumps(row, _convert_value, orjson.OPT_NON_STR_KEYS)
        except orjson.JSONEncodeError as error:
            raise KcurError(
                f"Row {index} of {display_name} cannot be stored as JSON: {error.__cause__ or error}. "
                "Convert the value to a string, or remove its column."
            ) from None
        yield TableRow(orjson.loads(data), display_name)


def _convert_value(value: Any) -> object:
    """Convert a value that orjson cannot encode."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # An array or a scalar of NumPy or torch.
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it contains a {type(value).__name__}")
