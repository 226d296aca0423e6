"""Formatting of counts, lists and paths for messages and the dataset card."""

import re
from collections.abc import Sequence

_ABSOLUTE_DIRECTORY_PATTERN = re.compile(r"(?<![\w./)\]…])(?:~?/|[A-Za-z]:\\+)(?:[^\s/\\'\"]+[/\\]+)+")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or the plural, such as `1,200 tasks`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(items: Sequence[str], max_items: int) -> str:
    """Join the first `max_items` items with commas, and append the number of omitted items."""
    omitted_count = len(items) - max_items
    return ", ".join(items[:max_items]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def redact_directories(message: str) -> str:
    """Replace the directory of each absolute path in `message` with `…/`, so that it can be published."""
    return _ABSOLUTE_DIRECTORY_PATTERN.sub("…/", message)
