"""The types of a `source` argument. This module has no slow imports, so any signature can use it."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

Rows = Iterable[Mapping[str, Any]]
"""Rows in memory: a list or another iterable of dicts, a `datasets.Dataset`, or a dataframe."""
SourceInput = str | PathLike[str] | Rows | Mapping[str, Rows]
"""One source: a local path, an `hf://` URL, rows in memory, or a `datasets.DatasetDict`."""
SourceInputs = SourceInput | Iterable[SourceInput]
"""One source or several."""


def list_sources(value: SourceInputs | None) -> list[SourceInput]:
    """Return the sources in `value`. A list of rows is one source, and any other list contains several."""
    if value is None:
        return []
    if isinstance(value, str | PathLike | Mapping) or is_dataset(value) or is_dataframe(value):
        return [value]  # type: ignore[list-item]
    items: list[Any] = list(value)
    return [items] if items and isinstance(items[0], Mapping) and not is_dataset(items[0]) else items


def list_source_paths(value: SourceInputs | None) -> list[str]:
    """Return the paths and URLs among the sources in `value`. An iterator of rows is not consumed."""
    sources = value if isinstance(value, list | tuple) else [value]
    return [str(source) for source in sources if isinstance(source, str | PathLike)]


def is_dataset(value: object) -> bool:
    """Return whether `value` is one of the dataset classes of `datasets`, which takes 0.5 s to import."""
    return hasattr(value, "with_format")


def is_dataframe(value: object) -> bool:
    """Return whether `value` exports Arrow record batches, as pandas, Polars and pyarrow tables do."""
    return hasattr(value, "__arrow_c_stream__")
