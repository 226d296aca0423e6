"""`patch`: replace or drop tasks in every config that contains them, leaving all other bytes unchanged."""

import ast
import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ..curriculum.metadata.provenance import Patch, Repair, parse_patches
from ..curriculum.reader import Curriculum, open_curriculum
from ..curriculum.rows.jsonl_reader import JsonlRow
from ..curriculum.writer import ConfigUpdate, WrittenConfig, write_configs
from ..defaults import DEFAULT_CURRICULUM_DIRECTORY
from ..errors import KcurError, Problem, UsageError
from ..sources.discovery import read_program
from ..tasks.syntax import parse_program
from ..tasks.task import hash_code
from ..utils.arguments import ensure_list
from ..utils.text_format import format_truncated_list
from ..version import __version__


class PatchResult(Struct, frozen=True, kw_only=True):
    """The result of `patch`.

    Attributes:
        task_id: The id of the patched task, or of the first one if several were dropped.
        task_ids: The ids of all patched tasks.
        configs: The configs that were rewritten.
        old_code_sha256: The hash of the previous code of `task_id`.
        new_code_sha256: The hash of its new code, or None if the task was dropped.
        copies: The ids of other tasks that still have a patched task's previous code, by config.
    """

    task_id: str
    task_ids: list[str]
    configs: list[WrittenConfig]
    old_code_sha256: str
    new_code_sha256: str | None
    copies: dict[str, list[str]]


class PatchRequest(Struct, frozen=True):
    """A change to every row with `task_id` and `old_code`. If `new_code` is None, the rows are dropped."""

    task_id: str
    old_code: str
    new_code: str | None
    reason: str
    repair: Repair | UnsetType = UNSET


class _TaskLookup(Struct, frozen=True):
    """The result of `_find_tasks`."""

    codes_by_id: dict[str, str]
    rows_by_config: dict[str, list[JsonlRow]]
    other_code_hashes: dict[str, dict[str, int]]
    """The built-in `hash` of every other task's code, by config and id."""


def task_code(
    task: str, *, folder: str | Path = DEFAULT_CURRICULUM_DIRECTORY, config: str | None = None
) -> str:
    """Return a task's program, for example to edit it and pass it to `patch`.

    Args:
        task: The task's id.
        folder: The curriculum directory.
        config: The only config to search. By default, all are searched.

    Returns:
        The program, exactly as the curriculum stores it.

    Raises:
        KcurError: The curriculum is invalid, no task has the id, or the id refers to different programs in
            different configs.
    """
    return _find_tasks(open_curriculum(folder), config, [task]).codes_by_id[task]


def patch(
    task: str | Iterable[str],
    file: str | Path | None = None,
    *,
    reason: str,
    drop: bool = False,
    folder: str | Path = DEFAULT_CURRICULUM_DIRECTORY,
    config: str | None = None,
) -> PatchResult:
    """Replace a task's code or drop tasks, and record the change in the manifest.

    The new code is not run. Use `verify` to check it.

    Args:
        task: The task's id. With `drop`, it can be several ids.
        file: A Python file with the task's complete new program. Required unless `drop` is true.
        reason: Why the task is changed. It is published in the manifest and on the dataset card.
        drop: Remove the task instead of replacing its code.
        folder: The curriculum directory.
        config: The only config to patch. By default, every config that contains the task is patched.

    Returns:
        The rewritten configs, the old and new code hashes, and other tasks that still have the old code.

    Raises:
        UsageError: Both or neither of `file` and `drop` are given, `file` is given for several tasks, or
            `reason` is blank.
        KcurError: The curriculum is invalid, the id is unknown or ambiguous, `file` is not a reference
            program or equals the current code, or dropping the task would leave a config empty.
    """
    if (file is None) != drop:
        raise UsageError("Pass exactly one of FILE.py, which replaces the task's code, and --drop.")
    task_ids = list(dict.fromkeys(ensure_list(task)))
    if not task_ids or (len(task_ids) > 1 and not drop):
        raise UsageError(f"Pass one --task with FILE.py, or one or more with --drop, got {len(task_ids)}.")
    if not reason.strip() or reason != reason.encode(errors="replace").decode():
        raise UsageError(
            f"--reason must be non-blank UTF-8 text, got {reason!r}. It is shown on the dataset card."
        )
    new_code = None if file is None else _read_replacement_program(Path(file))
    curriculum = open_curriculum(folder)
    lookup = _find_tasks(curriculum, config, task_ids)
    codes_by_id, first_id = lookup.codes_by_id, task_ids[0]
    # Reading `file` normalized its line endings and removed its byte order mark.
    normalized_old_code = codes_by_id[first_id].replace("\r\n", "\n").removeprefix("\ufeff")
    if new_code is not None and new_code.rstrip() == normalized_old_code.rstrip():
        raise KcurError(f"{first_id} already has the code in {file}. Edit and save the file first.")

    requests = [
        PatchRequest(task_id, code, new_code, reason.strip()) for task_id, code in codes_by_id.items()
    ]
    old_code_hashes = set(map(hash, codes_by_id.values()))
    copies = {
        config_name: [task_id for task_id, code_hash in code_hashes.items() if code_hash in old_code_hashes]
        for config_name, code_hashes in lookup.other_code_hashes.items()
    }
    updates = build_config_updates(curriculum, requests, lookup.rows_by_config)
    return PatchResult(
        task_id=first_id,
        task_ids=task_ids,
        configs=write_configs(curriculum.directory, updates),
        old_code_sha256=hash_code(codes_by_id[first_id]),
        new_code_sha256=None if new_code is None else hash_code(new_code),
        copies={config_name: copy_ids for config_name, copy_ids in copies.items() if copy_ids},
    )


def build_config_updates(
    curriculum: Curriculum,
    requests: Sequence[PatchRequest],
    rows_by_config: Mapping[str, Iterable[JsonlRow]] | None = None,
) -> dict[str, ConfigUpdate]:
    """Return the new rows and patches of each config that `requests` change.

    Args:
        curriculum: The curriculum to patch.
        requests: The changes.
        rows_by_config: The only rows to search. By default, every row of every config is read.

    Raises:
        KcurError: The curriculum is invalid, or `requests` drop every task of a config.
    """
    requests_by_task = {(request.task_id, request.old_code): request for request in requests}
    updates = {}
    if rows_by_config is None:
        rows_by_config = {name: curriculum.iter_rows(name) for name in curriculum.manifest.configs}
    for config_name, rows in rows_by_config.items():
        changed_rows = [
            (row, request)
            for row in rows
            if (request := requests_by_task.get((row.values["_task_id"], row.values["code"])))
        ]
        if changed_rows:
            updates[config_name] = _build_config_update(curriculum, config_name, changed_rows)
    return updates


def _build_config_update(
    curriculum: Curriculum, config_name: str, changed_rows: list[tuple[JsonlRow, PatchRequest]]
) -> ConfigUpdate:
    entry = curriculum.manifest.configs[config_name]
    dropped_ids = [request.task_id for _, request in changed_rows if request.new_code is None]
    if len(dropped_ids) == entry.rows:
        predicate = "is the only task" if entry.rows == 1 else "are all the tasks"
        raise KcurError(
            f"{format_truncated_list(dropped_ids, 3)} {predicate} of {config_name}, and a config cannot be "
            "empty, so no task was changed. Keep one of its tasks, or replace a task's code instead."
        )
    new_patches = [
        Patch(
            task_id=request.task_id,
            action="drop" if request.new_code is None else "replace",
            reason=request.reason,
            old_code_sha256=hash_code(request.old_code),
            new_code_sha256=None if request.new_code is None else hash_code(request.new_code),
            old_jsonl_sha256=entry.jsonl_sha256,
            kcur=__version__,
            repair=request.repair,
        )
        for _, request in changed_rows
    ]
    # Existing patches are validated but copied as JSON, to preserve keys that later versions add.
    existing_patches = entry.extra.get("patches")
    parse_patches(existing_patches)
    with (curriculum.directory / entry.jsonl_path).open("rb") as file:
        lines = dict(enumerate(file, 1))
    for row, request in changed_rows:
        # `raw_line` lacks the byte order mark that a first line can have.
        prefix = lines.get(row.line_number, b"").removesuffix(row.raw_line)
        lines[row.line_number] = prefix + _encode_changed_row(row, request)
    return ConfigUpdate(
        b"".join(lines.values()),
        {"patches": [*(existing_patches or ()), *msgspec.to_builtins(new_patches)]},
        base_sha256=entry.jsonl_sha256,
    )


def _find_tasks(curriculum: Curriculum, config: str | None, task_ids: list[str]) -> _TaskLookup:
    """Search `config`, or all configs if it is None, for the tasks `task_ids`."""
    rows_by_config: dict[str, list[JsonlRow]] = {}
    codes_by_config: dict[str, dict[str, str]] = {task_id: {} for task_id in task_ids}
    other_code_hashes: dict[str, dict[str, int]] = {}
    for config_name in [config] if config else curriculum.manifest.configs:
        code_hashes = other_code_hashes[config_name] = {}
        for row in curriculum.iter_rows(config_name):
            task_id, code = row.values["_task_id"], row.values["code"]
            if task_id in codes_by_config:
                codes_by_config[task_id][config_name] = code
                rows_by_config.setdefault(config_name, []).append(row)
            else:
                code_hashes[task_id] = hash(code)
    for task_id, codes in codes_by_config.items():
        if not codes:
            close_matches = difflib.get_close_matches(task_id, set().union(*other_code_hashes.values()), 1)
            hint = f"Did you mean {close_matches[0]}?" if close_matches else "`kcur report` lists the ids."
            raise KcurError(f"There is no task {task_id!r} in {', '.join(other_code_hashes)}. {hint}")
        if len(set(codes.values())) > 1:
            raise KcurError(
                f"{task_id} refers to different programs in {', '.join(codes)}. Choose one with --config."
            )
    codes_by_id = {task_id: next(iter(codes.values())) for task_id, codes in codes_by_config.items()}
    return _TaskLookup(codes_by_id, rows_by_config, other_code_hashes)


def _read_replacement_program(path: Path) -> str:
    """Read a program, and check statically that it parses and defines `Model` and `get_inputs`."""
    code = read_program(path, str(path))
    try:
        tree = parse_program(code)
    except SyntaxError as error:
        problem = Problem("syntax", error.msg, "Correct the syntax error.", str(path), error.lineno)
        raise KcurError("Nothing was changed.", [problem]) from None
    defined_names = set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                defined_names.add(name)
    if missing_names := [name for name in ("Model", "get_inputs") if name not in defined_names]:
        raise KcurError(
            f"{path} does not define {' or '.join(missing_names)}. Pass the complete reference program."
        )
    return code


def _encode_changed_row(row: JsonlRow, request: PatchRequest) -> bytes:
    """Return the line that replaces `row`, which is empty if the task is dropped."""
    if request.new_code is None:
        return b""
    values = _replace_embedded_code(row.values, request.old_code.strip(), request.new_code.strip())
    values["code"] = request.new_code
    if not request.repair:  # A repair keeps `forward`, so the count stays valid.
        values.pop("_traced_ops", None)
    line_ending = row.raw_line[len(row.raw_line.rstrip(b"\r\n")) :]
    return json.dumps(values, ensure_ascii=row.raw_line.isascii()).encode() + line_ending


def _replace_embedded_code(value: Any, old_code: str, new_code: str) -> Any:
    """Return a copy of `value` with `old_code` replaced in every nested string.

    A trainer's prompt and ground truth columns embed the program, and must stay consistent with it.
    """
    if isinstance(value, dict):
        return {key: _replace_embedded_code(item, old_code, new_code) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_embedded_code(item, old_code, new_code) for item in value]
    # Old code without `get_inputs` is only a fragment, which could also match unrelated text.
    return value.replace(old_code, new_code) if isinstance(value, str) and "get_inputs" in old_code else value
