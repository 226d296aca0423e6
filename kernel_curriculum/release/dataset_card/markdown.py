"""Markdown formatting that escapes user-supplied text, so that it is never interpreted as markup."""

import html
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

# An underscore inside a word is not emphasis. It is left unescaped so that names remain searchable.
_MARKUP_PATTERN = re.compile(r"[\\`*\[\]|$~#{}]|(?<![^\W_])_|_(?![^\W_])|^[-+=]")
_LIST_NUMBER_PATTERN = re.compile(r"^(\d+)(?=[.)]( |$))")
_WHITESPACE_OR_CONTROL_PATTERN = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")


def collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace and control characters with one space."""
    return _WHITESPACE_OR_CONTROL_PATTERN.sub(" ", text).strip()


def escape_text(text: str) -> str:
    escaped_text = _MARKUP_PATTERN.sub(r"\\\g<0>", collapse_whitespace(text))
    return html.escape(_LIST_NUMBER_PATTERN.sub(r"\1\\", escaped_text), quote=False)


def escape_paragraphs(text: str | None) -> list[str]:
    return [escape_text(paragraph) for paragraph in re.split(r"\n\s*\n", text or "") if paragraph.strip()]


def format_link(label: str, url: str | None) -> str:
    """Return a link to `url`, which must be an http or https URL, or only `label` if `url` is None."""
    return f"[{escape_text(label)}]({quote(url, safe=':/?#@=&%+,;~')})" if url else escape_text(label)


def format_config_names(config_names: Iterable[str]) -> str:
    """Join config names for use in a sentence. Valid config names need no escaping."""
    *leading_names, last_name = (f"`{name}`" for name in config_names)
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name


def format_bullet_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def format_table(headers: Sequence[str], rows: Sequence[Sequence[str | int]]) -> str:
    """Return a table with right-aligned integer columns. The caller escapes the cells."""
    delimiter_row = ["---:" if isinstance(cell, int) else "---" for cell in rows[0]]
    text_rows = ([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, delimiter_row, *text_rows))
