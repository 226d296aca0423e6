"""`Source`, the tasks and metadata that every reader returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ..curriculum.manifest import Manifest
from ..curriculum.metadata.provenance import SourceOrigin
from ..tasks.task import Task
from ..utils.files import hash_bytes, hash_file
from ..utils.strict_json import JsonObject, encode_canonical_json

if TYPE_CHECKING:
    from ..curriculum.metadata.card import Attribution


class ParseCache(Struct):
    """Parsed rows that similar sources share, so that reading the second source skips identical content."""

    rows_by_line: dict[bytes, JsonObject] = {}
    """The rows of standalone JSONL files, keyed by the raw line."""
    tasks_by_checksums: dict[tuple[object, ...], list[Task]] = {}
    """The tasks of curriculum configs, keyed by the config's checksums in the manifest."""


def _get_unknown_attributions(config_name: str) -> "list[Attribution | None]":
    return [None]


@dataclass(frozen=True, kw_only=True)
class Source:
    """The tasks of one source, grouped by config, and where they came from."""

    name: str
    """The file name without its suffix, the directory name, the name of the Hub repository, or `rows`."""
    configs: dict[str, list[Task]]
    """The tasks of each config. A single table or a directory of programs has one config, called `name`."""
    has_named_configs: bool = False
    """True for a curriculum, and for a directory of tables that form several configs."""
    files: Mapping[str, Path] = field(default_factory=dict)
    """The files that were read, by relative path. It is empty for a curriculum and for rows in memory."""
    converted_count: int = 0
    """The number of programs that were rewritten to the standard form."""
    repo_id: str | None = None
    commit: str | None = None
    path_in_repo: str | None = None
    curriculum_directory: Path | None = None
    """Set only if the source is a local curriculum."""
    manifest: Manifest | None = None
    """Set if the source is a curriculum, either local or on the Hub."""
    records_path: Path | None = None
    """The curriculum's `verification.jsonl`, if it has one."""
    code_columns: frozenset[str] = frozenset()
    """The table columns that the programs were read from."""
    get_attributions: "Callable[[str], list[Attribution | None]]" = field(
        default=_get_unknown_attributions, repr=False
    )
    """Returns a config's attributions, with None for an unknown one. Only `select` needs the card parsed."""

    @property
    def tasks(self) -> list[Task]:
        """The tasks of all configs, in order."""
        return [task for tasks in self.configs.values() for task in tasks]

    @cached_property
    def origin(self) -> SourceOrigin:
        """The source's entry in a recipe. Files are hashed on first access, since only `select` needs it."""
        if self.manifest:
            entries = map(self.manifest.get_config, self.configs)
            file_hashes = {entry.jsonl_path: entry.jsonl_sha256 for entry in entries}
        elif self.files:
            file_hashes = {name: hash_file(path) for name, path in self.files.items()}
        else:
            file_hashes = {
                name: hash_bytes(encode_canonical_json([task.row for task in tasks]))
                for name, tasks in self.configs.items()
            }
        return SourceOrigin(
            sha256=_combine_hashes(file_hashes),
            tasks=sum(map(len, self.configs.values())),
            repo_id=self.repo_id,
            commit=self.commit,
            path=self.path_in_repo,
            configs=tuple(self.configs) if self.has_named_configs else (),
            converted=self.converted_count,
        )


def _combine_hashes(file_hashes: Mapping[str, str]) -> str:
    """Return a single file's hash, or the hash of the `sha256sum` output for all files, sorted by path."""
    if len(file_hashes) == 1:
        return next(iter(file_hashes.values()))
    return hash_bytes("".join(f"{file_hashes[path]}  {path}\n" for path in sorted(file_hashes)).encode())
