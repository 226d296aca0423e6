"""Reads candidates from Python files, from samples files, and from KernelBench run directories."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import KcurError, Problem, UsageError
from ..sources.tables import read_table
from ..utils.files import MAX_TEXT_BYTES, read_text
from .replies import extract_code, get_reply_text

_MAX_JSON_BYTES = 2**30
_RUN_FILE_PATTERN = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")
_SEPARATOR_PATTERN = re.compile(r"[\s,\]]*")
_TASK_ID_FIELDS = ("task_id", "_task_id")
_SAMPLE_HINT = (
    'Write one object per line, such as {"task_id": "0", "kernel_code": "import torch ..."}. '
    "For a model's whole reply, use `completion` in place of `kernel_code`."
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Candidate:
    """A candidate's code, where it was read, and the task that it names.

    Attributes:
        name: The path as the caller wrote it, followed by `:NUMBER` if the file has several candidates.
        file: The path of the file.
        line: The line on which the sample starts, or its row number in a Parquet or CSV file.
        task_id: The id that the sample names, if any.
        kernelbench_problem: The level and the problem number in the name of a KernelBench run's file.
    """

    name: str
    code: str
    file: str
    line: int | None = None
    task_id: str | None = None
    kernelbench_problem: tuple[int, int] | None = None


def read_candidates(paths: Sequence[str | Path]) -> list[Candidate]:
    """Return the candidates of all paths in order. A file that is listed twice is read once.

    Raises:
        UsageError: `paths` is empty.
        KcurError: A path is unreadable, is malformed or contains no candidate.
    """
    if not paths:
        raise UsageError("No candidate was specified. Pass at least one candidate file.")
    file_paths = [file_path for path in paths for file_path in _list_files(path)]
    paths_by_real_path = {os.path.realpath(path): path for path in file_paths}
    return [candidate for path in paths_by_real_path.values() for candidate in _read_file(path)]


def _list_files(path: str | Path) -> Sequence[str | Path]:
    """Return the kernels of a KernelBench run directory in numeric order, or else `path` itself."""
    if not Path(path).is_dir():
        return [path]
    matches = filter(None, (_RUN_FILE_PATTERN.fullmatch(entry.name) for entry in Path(path).iterdir()))
    if sorted_matches := sorted(matches, key=lambda match: list(map(int, match.groups()))):
        return [Path(path, match[0]) for match in sorted_matches]
    raise KcurError(
        f"The directory {path} has no file named level_L_problem_P_sample_S_kernel.py. "
        "Pass the directory of one KernelBench run, or pass the candidate files themselves."
    )


def _read_file(path: str | Path) -> list[Candidate]:
    file_name = os.fsencode(path).decode(errors="backslashreplace")
    path = Path(path)
    if match := _RUN_FILE_PATTERN.fullmatch(path.name):
        problem = int(match[1]), int(match[2])
        return [Candidate(name=file_name, code=read_text(path), file=file_name, kernelbench_problem=problem)]
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        samples = _iter_json_lines(path, file_name)
    elif suffix in (".parquet", ".gz", ".csv", ".tsv"):
        samples = (
            (row.values, row.line or number) for number, row in enumerate(read_table(path, file_name), 1)
        )
    else:
        text = read_text(path, _MAX_JSON_BYTES if suffix == ".json" else MAX_TEXT_BYTES)
        # No candidate program starts with a bracket, so a JSON reply is recognized under any file name.
        if suffix != ".json" and not text.lstrip().startswith(("{", "[")):
            return [Candidate(name=file_name, code=text, file=file_name)]
        samples = _iter_json_values(text, file_name)
    parsed_samples = [(*_parse_sample(sample, file_name, line), line) for sample, line in samples]
    if not parsed_samples:
        raise KcurError(f"{file_name} contains no candidate. {_SAMPLE_HINT}")
    return [
        Candidate(
            name=f"{file_name}:{number}" if len(parsed_samples) > 1 else file_name,
            code=code,
            file=file_name,
            line=line,
            task_id=task_id,
        )
        for number, (code, task_id, line) in enumerate(parsed_samples, 1)
    ]


def _parse_sample(sample: Any, file_name: str, line_number: int) -> tuple[str, str | None]:
    """Return a sample's code and task id."""
    if not isinstance(sample, dict):
        raise _create_format_error("the sample is not a JSON object", file_name, line_number)
    task_id = next((sample[field] for field in _TASK_ID_FIELDS if sample.get(field) is not None), None)
    if task_id is not None and type(task_id) not in (str, int):
        message = f"`task_id` must be a string or an integer, got {task_id!r:.60}"
        raise _create_format_error(message, file_name, line_number)
    code, completion = sample.get("kernel_code"), sample.get("completion")
    if completion is not None and not str(code or "").strip():
        try:
            code = extract_code(get_reply_text(completion))
        except (TypeError, AttributeError):
            message = f"`completion` must be a string or a list of chat messages, got {completion!r:.60}"
            raise _create_format_error(message, file_name, line_number) from None
    if not isinstance(code, str):
        message = (
            f"the sample has no text in `kernel_code` or `completion`; its fields are {list(sample)!r:.200}"
        )
        raise _create_format_error(message, file_name, line_number)
    return code, None if task_id is None else str(task_id)


def _iter_json_lines(path: Path, file_name: str) -> Iterator[tuple[object, int]]:
    """Read one line at a time, because a run's replies can be far larger than the code in them."""
    with path.open("rb") as binary_file:
        encoding = json.detect_encoding(binary_file.read(4))
    with path.open(encoding=encoding) as file:
        try:
            for line_number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES), ""), 1):
                if line.rstrip() == "{" or line.startswith("["):
                    line += file.read(_MAX_JSON_BYTES)  # The file is indented JSON or one array.
                yield from _iter_json_values(line.rstrip(), file_name, line_number)
        except UnicodeError:
            raise KcurError(f"{file_name} is not UTF-8 text. Save the file as UTF-8.") from None


def _iter_json_values(text: str, file_name: str, line_number: int = 1) -> Iterator[tuple[object, int]]:
    """Yield each of the concatenated values in `text` with its line number, and each item of an array."""
    decoder = json.JSONDecoder(strict=False)
    first_line_number = line_number
    offset = counted_offset = 0
    while (offset := _SEPARATOR_PATTERN.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        line_number += text.count("\n", counted_offset, offset)
        counted_offset = offset
        try:
            value, end_offset = decoder.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            message = f"invalid JSON: {getattr(error, 'msg', error)}"
            error_line_number = first_line_number + getattr(error, "lineno", 1) - 1
            raise _create_format_error(message, file_name, error_line_number) from None
        if isinstance(value, list):
            offset += 1  # The items are decoded again, which gives each of them its own line number.
        else:
            yield value, line_number
            offset = end_offset


def _create_format_error(message: str, file_name: str, line_number: int) -> KcurError:
    problem = Problem("bad-candidate", message, _SAMPLE_HINT, file_name, line_number)
    return KcurError(f"Cannot read {file_name}.", [problem])
