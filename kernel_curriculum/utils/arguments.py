"""Normalization of arguments that accept either one value or an iterable of values."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

PathOrPaths = str | Path | Iterable[str | Path]


def ensure_list(value: Any) -> list[Any]:
    """Return `value` as a list: empty for None, and with one item for a string, a path or an integer."""
    if value is None:
        return []
    return [value] if isinstance(value, str | Path | int) else list(value)
