"""`add`: copy JSONL files into a curriculum without changing their bytes."""

from pathlib import Path

from msgspec import Struct

from ..errors import KcurError, Problem, UsageError
from ..utils.arguments import PathOrPaths, ensure_list
from .layout import find_config_name_error
from .validate import find_card_problems
from .writer import ConfigUpdate, WrittenConfig, write_configs


class AddResult(Struct, frozen=True):
    """The result of `add`.

    Attributes:
        folder: The curriculum's directory.
        configs: The summary and the outcome of each config.
        before_build: The errors in `card.yaml` that must be fixed before `build`.
    """

    folder: Path
    configs: list[WrittenConfig]
    before_build: list[Problem]


def add(files: PathOrPaths, folder: str | Path = ".", *, replace: bool = False) -> AddResult:
    """Copy JSONL files to a curriculum's `original/` directory, and pin their hashes in the manifest.

    Either all files are added, or none is.

    Args:
        files: One or more JSONL files. Each becomes a config that is named after the file's stem.
        folder: The curriculum's directory. The curriculum is created if it does not exist.
        replace: Whether to overwrite an existing config that has different contents.

    Returns:
        The summary of each config, and the problems that remain in `card.yaml`.

    Raises:
        UsageError: `files` is empty, or two files have the same stem.
        KcurError: A file or its name is invalid, or it would overwrite a config and `replace` is False.
        OSError: A file cannot be read, or the curriculum cannot be written.
    """
    directory = Path(folder)
    updates: dict[str, ConfigUpdate] = {}
    for path in map(Path, ensure_list(files)):
        _check_input_path(path)
        if (first_path := updates.setdefault(path.stem, ConfigUpdate(path)).data) != path:
            raise UsageError(f"{first_path!s} and {path} would both be the config {path.stem}. Rename one.")
    if not updates:
        raise UsageError("Specify at least one JSONL file.")
    written_configs = write_configs(directory, updates, replace=replace)
    return AddResult(directory, written_configs, find_card_problems(directory))


def _check_input_path(path: Path) -> None:
    if path.is_dir():
        raise KcurError(f"{path} is a directory. Specify its JSONL files, or read it with `kcur select`.")
    if path.suffix.lower() == ".py":
        raise KcurError(f"{path} is a Python file, not JSONL. Use `kcur select` to create a config from it.")
    if reason := find_config_name_error(path.stem):
        raise KcurError(f"{path}: a config is named after its file, and {path.stem!r} {reason}. Rename it.")
