"""Chooses the files of a directory or a Hub repository that contain tasks, and groups them into configs."""

import ast
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.util import decode_source
from pathlib import Path, PurePosixPath

import msgspec

from ..curriculum.layout import MANIFEST_FILE
from ..curriculum.rows.jsonl_reader import MAX_LINE_BYTES
from ..errors import KcurError
from ..findings.record_store import RECORDS_FILE
from ..tasks.syntax import parse_program
from .text_tables import transcode_to_utf8

FileFetcher = Callable[[list[str]], Mapping[str, Path]]
"""Returns the local path of each of the given relative paths."""

SUPPORTED_FORMATS = ".parquet, .jsonl, .json, .csv, .tsv or .py"
_TEXT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
_TABLE_SUFFIX_GROUPS = ((".parquet",), (".arrow",), *((suffix, f"{suffix}.gz") for suffix in _TEXT_SUFFIXES))
"""The table formats, in order of priority."""
_SHARD_SUFFIX_PATTERN = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")
_IGNORED_NAMES = ("__init__.py", "__pycache__", "__MACOSX", RECORDS_FILE)
_STATE_FILE = "state.json"
_SPLITS_FILE = "dataset_dict.json"
_METADATA_NAMES = (MANIFEST_FILE, _STATE_FILE, _SPLITS_FILE, "dataset_info.json", "dataset_infos.json")


class _DataFile(msgspec.Struct):
    filename: str


class _SavedIndex(msgspec.Struct):
    """The shards in the `state.json` of a saved dataset, or the splits in a `dataset_dict.json`."""

    data_files: list[_DataFile] = msgspec.field(name="_data_files", default=[])
    splits: list[str] = []


def find_task_files(paths: Collection[str], fetch_files: FileFetcher, *, is_hub: bool = False) -> list[str]:
    """Return the programs among `paths`, or the tables of one format, in natural order (2 before 10).

    Args:
        paths: The relative paths of all files.
        fetch_files: Provides the files whose contents determine the choice.
        is_hub: Prefer Parquet and JSONL to any program, which avoids downloading the programs.
    """
    paths = sorted(
        (path for path in paths if not any(map(is_ignored, path.split("/")))),
        key=lambda path: (_get_natural_sort_key(path), path),
    )
    program_paths = [path for path in paths if is_program(path)]
    table_paths = _find_tables(paths, fetch_files)
    if not table_paths or not program_paths:
        return table_paths or program_paths
    if is_hub and table_paths[0].lower().endswith((".parquet", ".jsonl")):
        return table_paths
    # A directory of tables often also contains the scripts that generated them.
    return program_paths if any(map(_is_task_file, fetch_files(program_paths).values())) else table_paths


def is_supported_file(name: str) -> bool:
    is_table = any(map(name.lower().endswith, _TABLE_SUFFIX_GROUPS))
    return (is_table or is_program(name)) and not is_ignored(name) and name != MANIFEST_FILE


def is_program(path: str) -> bool:
    return path.lower().endswith(".py")


def is_ignored(name: str) -> bool:
    """Return whether a file or directory is hidden, or is of another kind that never contains tasks."""
    return name.startswith(".") or name in _IGNORED_NAMES


def strip_suffix(path: str) -> str:
    """Return `data/train` for `data/train.jsonl.gz`."""
    stem, suffix = posixpath.splitext(path)
    return posixpath.splitext(stem)[0] if suffix.lower() == ".gz" else stem


def group_shards_by_config(table_paths: Iterable[str]) -> dict[str, list[str]]:
    """Group table paths by config name. `data/level_1-00000-of-00002.parquet` is a shard of `level_1`."""
    stems = {path: _SHARD_SUFFIX_PATTERN.sub("", strip_suffix(path)) for path in table_paths}
    # `save_to_disk` names each shard `data`, in a directory that has the name of its split.
    stems |= {path: stem.removesuffix("/data") for path, stem in stems.items() if path.endswith(".arrow")}
    common_directory = posixpath.commonpath([posixpath.dirname(stem) for stem in stems.values()])
    common_depth = len(PurePosixPath(common_directory).parts)
    shards_by_config: dict[str, list[str]] = {}
    for path, stem in stems.items():
        shards_by_config.setdefault("/".join(stem.split("/")[common_depth:]), []).append(path)
    return shards_by_config


def read_program(path: Path, display_name: str) -> str:
    """Read a `.py` file as Python does, or as UTF-16. The result has `\\n` line endings and no BOM."""
    if path.stat().st_size > MAX_LINE_BYTES or path.is_dir():
        raise KcurError(
            f"{display_name} is not a program of at most {MAX_LINE_BYTES >> 20} MiB. Check the path."
        )
    try:
        return decode_source(transcode_to_utf8(path.read_bytes(), display_name))
    except (SyntaxError, UnicodeError):
        raise KcurError(f"{display_name} is not UTF-8 text. Save it as UTF-8.") from None


def _find_tables(paths: list[str], fetch_files: FileFetcher) -> list[str]:
    path_set = set(paths)
    for suffixes in _TABLE_SUFFIX_GROUPS:
        table_paths = [
            path
            for path in paths
            if path.lower().endswith(suffixes)
            and posixpath.basename(path) not in _METADATA_NAMES
            and not (path.endswith(".gz") and path.removesuffix(".gz") in path_set)  # A copy from `gzip -k`.
        ]
        if table_paths and suffixes == (".arrow",):
            table_paths = _list_saved_shards(paths, fetch_files)
        if table_paths:
            return table_paths
    return []


def _list_saved_shards(paths: list[str], fetch_files: FileFetcher) -> list[str]:
    """Return the shards that `save_to_disk` listed. Other `.arrow` files are caches, or are stale."""

    def iter_shards(path: str) -> Iterator[str]:
        if path not in paths:
            raise KcurError(f"The saved dataset lacks the file {path}. Copy its whole directory.")
        if path.endswith(".arrow"):
            yield path
            return
        try:
            index = msgspec.json.decode(fetch_files([path])[path].read_bytes(), type=_SavedIndex)
        except msgspec.DecodeError as error:
            raise KcurError(f"{path} is invalid: {error}. Call `save_to_disk` again.") from None
        names = [file.filename for file in index.data_files if file.filename.endswith(".arrow")]
        for name in (*names, *(f"{split}/{_STATE_FILE}" for split in index.splits)):
            yield from iter_shards(posixpath.join(posixpath.dirname(path), name))

    state_paths = [path for path in paths if posixpath.basename(path) == _STATE_FILE]
    index_paths = [_SPLITS_FILE] if _SPLITS_FILE in paths else state_paths
    return [shard for path in index_paths for shard in iter_shards(path)]


def _is_task_file(path: Path) -> bool:
    try:
        statements = parse_program(read_program(path, str(path))).body
    except SyntaxError:
        return True  # It may be a task with a syntax error, which `verify` should report.
    return any(isinstance(node, ast.FunctionDef) and node.name == "get_inputs" for node in statements)


def _get_natural_sort_key(path: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))]
