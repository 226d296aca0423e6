"""Comparison of a config's file with the checksums in the manifest, and diagnosis of any difference."""

import codecs
import hashlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import Problem
from ...utils.text_format import format_truncated_list
from ..layout import RELEASE_DIRECTORY, get_parquet_path
from .scanner import ConfigScanner, hash_task_ids

_FILE_HASH_KEY = "jsonl_sha256"
_IDS_HASH_KEY = "ordered_task_ids_sha256"
_MAX_DISPLAYED_IDS = 5
_RESTORE_FILE_HINT = "Restore the file, or pin its current contents with `kcur add --replace {path}`."
_RESTORE_MANIFEST_HINT = "Restore the manifest, or recompute the entry with `kcur add --replace {path}`."
_AUTOCRLF_HINT = (
    "Git converts line endings when core.autocrlf is set. Add `*.jsonl -text` to original/.gitattributes, "
    "then delete the file and check it out again."
)


class _Diagnosis(NamedTuple):
    """The cause of a mismatch, or None if it is unknown, and a hint with an optional `{path}` field."""

    cause: str | None = None
    hint: str = _RESTORE_FILE_HINT


# Each value reverts its encoding change on one line.
_ENCODING_CHANGES: dict[_Diagnosis, Callable[[bytes], bytes]] = {
    _Diagnosis("its line endings were changed from LF to CRLF", _AUTOCRLF_HINT): (
        lambda line: line.replace(b"\r\n", b"\n")
    ),
    _Diagnosis("its line endings were changed from CRLF to LF", _AUTOCRLF_HINT): (
        lambda line: line.replace(b"\n", b"\r\n")
    ),
    _Diagnosis("a byte order mark was added"): lambda line: line.removeprefix(codecs.BOM_UTF8),
}


def find_checksum_problems(
    directory: Path, scanner: ConfigScanner, entry: Mapping[str, Any]
) -> Iterator[Problem]:
    """Yield a problem for each checksum that differs from the manifest. The first one includes the cause.

    Args:
        directory: The curriculum's directory.
        scanner: A scanner that has read the config's entire file.
        entry: The config's manifest entry. A checksum that is missing or has the wrong type is skipped,
            because the schema check reports it.
    """
    actual = scanner.get_checksums()
    expected = {key: entry[key] for key in actual if type(entry.get(key)) is type(actual[key])}
    mismatched_keys = [
        key
        for key in expected
        if expected[key] != actual[key] and (scanner.all_lines_parsed or key == _FILE_HASH_KEY)
    ]
    if not mismatched_keys:
        return
    diagnosis = _Diagnosis()
    if len(expected) == len(actual):
        diagnosis = _diagnose_mismatch(directory, scanner, expected, mismatched_keys)
    hint = diagnosis.hint.format(path=scanner.file_name)
    for key in mismatched_keys:
        message = f"{key} differs from the manifest"
        if key == mismatched_keys[0] and diagnosis.cause:
            message += f": {diagnosis.cause}"
        code = "row-count" if key == "rows" else "hash-mismatch"
        yield Problem(
            code, message, hint, scanner.file_name, expected=str(expected[key]), actual=str(actual[key])
        )


def _diagnose_mismatch(
    directory: Path, scanner: ConfigScanner, expected: Mapping[str, Any], mismatched_keys: list[str]
) -> _Diagnosis:
    if _FILE_HASH_KEY not in mismatched_keys:
        return _Diagnosis("the file is intact, so the manifest is wrong", _RESTORE_MANIFEST_HINT)
    if any(problem.code == "lfs-pointer" for problem in scanner.problems):
        return _Diagnosis("the file is a Git LFS pointer", "Run `git lfs pull`.")
    if not scanner.all_lines_parsed:
        return _Diagnosis()
    if mismatched_keys == [_FILE_HASH_KEY]:
        return _detect_encoding_change(scanner.path, expected[_FILE_HASH_KEY]) or _Diagnosis(
            "the rows are the same, but blank lines, spacing, escapes or key order changed"
        )
    if "rows" not in mismatched_keys and _IDS_HASH_KEY not in mismatched_keys:
        return _Diagnosis("the ids and their order are the same, but some row's values changed")
    for task_ids in _iter_possible_original_ids(directory, scanner, expected["rows"]):
        if hash_task_ids(task_ids) == expected[_IDS_HASH_KEY]:
            return _Diagnosis(_describe_id_changes(task_ids, scanner.task_ids))
    if row_difference := len(scanner.task_ids) - expected["rows"]:
        subject = "1 row was" if abs(row_difference) == 1 else f"{abs(row_difference):,} rows were"
        return _Diagnosis(f"{subject} {'added' if row_difference > 0 else 'dropped'}")
    return _Diagnosis("rows were reordered, or ids were changed")


def _detect_encoding_change(path: Path, expected_sha256: str) -> _Diagnosis | None:
    """Return the encoding change whose reversal restores `expected_sha256`, if there is one."""
    for diagnosis, revert_line in _ENCODING_CHANGES.items():
        digest = hashlib.sha256()
        with path.open("rb") as file:
            for line in file:
                digest.update(revert_line(line))
        if digest.hexdigest() == expected_sha256:
            return diagnosis
    return None


def _iter_possible_original_ids(
    directory: Path, scanner: ConfigScanner, expected_row_count: int
) -> Iterator[list[str]]:
    """Yield lists of task ids to test against the manifest, which stores only the hash of the list."""
    yield sorted(scanner.task_ids)
    yield scanner.task_ids[:expected_row_count]
    for release_directory in (directory, directory / RELEASE_DIRECTORY):
        parquet_path = release_directory / get_parquet_path(scanner.path.stem)
        if parquet_path.is_file():
            yield _read_parquet_task_ids(parquet_path)


def _read_parquet_task_ids(path: Path) -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        column = pq.ParquetFile(path).read(["_task_id"])["_task_id"]
        return list(column.cast(pa.string()).to_pylist())
    except (pa.ArrowException, OSError, KeyError):
        return []


def _describe_id_changes(expected_ids: list[str], actual_ids: list[str]) -> str:
    expected_id_set, actual_id_set = set(expected_ids), set(actual_ids)
    ids_by_change = {
        "added": [task_id for task_id in actual_ids if task_id not in expected_id_set],
        "dropped": [task_id for task_id in expected_ids if task_id not in actual_id_set],
    }
    descriptions = [
        f"ids {change}: {format_truncated_list(task_ids, _MAX_DISPLAYED_IDS)}"
        for change, task_ids in ids_by_change.items()
        if task_ids
    ]
    if descriptions:
        return "; ".join(descriptions)
    return "rows were reordered" if len(expected_ids) == len(actual_ids) else "rows were duplicated"
