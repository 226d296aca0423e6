"""SHA-256 hashes, size-limited text reads, and path checks for untrusted directories."""

import hashlib
import os
from pathlib import Path

from ..errors import KcurError, Problem

MAX_TEXT_BYTES = 64 * 2**20


def hash_bytes(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's contents in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode_text(data: bytes, file_name: str) -> str:
    """Decode UTF-8 with an optional byte order mark. `file_name` is used only in the error message."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        problem = Problem(
            "encoding", "the file is not UTF-8 text", "Save the file as UTF-8.", file_name, line_number
        )
        raise KcurError(f"Cannot read {file_name}.", [problem]) from None


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes` bytes, and normalize its line endings to LF."""
    return decode_text(_read_bytes(path, max_bytes), str(path)).replace("\r\n", "\n").replace("\r", "\n")


def read_text_in_any_encoding(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a file as Excel or PowerShell saves it: in UTF-8, UTF-16 with a byte order mark, or cp1252."""
    return decode_any_encoding(_read_bytes(path, max_bytes))


def decode_any_encoding(data: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark, or cp1252."""
    from bs4.dammit import UnicodeDammit  # Slow to import.

    return (UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup if data else None) or ""


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    if path.stat().st_size > max_bytes:
        raise KcurError(f"{path} is over the limit of {max_bytes >> 20} MiB. Check that the path is correct.")
    return path.read_bytes()


def resolve_safe_path(directory: Path, relative_path: str) -> Path:
    """Return `directory / relative_path`. The file does not have to exist.

    Raises:
        KcurError: The path resolves to a location outside `directory`, or is not a regular file.
    """
    path = directory / relative_path
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory)):
        message = "a symlink points outside the directory"
    elif os.path.lexists(path) and not path.is_file():
        message = "the path is not a regular file"
    else:
        return path
    problem = Problem("unsafe-path", message, "Replace it with a regular file.", relative_path)
    raise KcurError(f"Cannot use {path}.", [problem])
