"""The types and the parser of `manifest.json`, which is always treated as untrusted input."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from ..errors import KcurError, Problem
from ..utils.files import MAX_TEXT_BYTES, decode_text, read_text, resolve_safe_path
from ..utils.strict_json import InvalidJsonError, JsonObject, parse_json
from .layout import DERIVED_CONFIGS, MANIFEST_FILE, find_config_name_error, get_jsonl_path, get_parquet_path
from .schemas import iter_violations
from .transaction import recover_transaction

SCHEMA_VERSION = 1

RESTORE_MANIFEST_HINT = "Restore the manifest, or correct that entry."
# This excludes hidden directories, and hidden files that the Hub would read as repository settings.
_SAFE_PATH_PATTERN = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*|original/\.gitattributes", re.ASCII)


class ConfigEntry(Struct, frozen=True, kw_only=True):
    """The manifest entry of a config.

    Attributes:
        rows: The number of tasks.
        jsonl_path: The path of the JSONL file, relative to the manifest.
        jsonl_sha256: The SHA-256 of the JSONL file's bytes.
        rows_sha256: The SHA-256 of the list of rows as canonical JSON.
        ordered_task_ids_sha256: The SHA-256 of the list of task ids as canonical JSON.
        parquet_path: The path of the Parquet file. Only a release has one.
        parquet_sha256: The SHA-256 of the Parquet file.
        extra: All other keys as JSON values: `sources`, `recipe`, `patches` and any unknown keys.
    """

    rows: int
    jsonl_path: str
    jsonl_sha256: str
    rows_sha256: str
    ordered_task_ids_sha256: str
    parquet_path: str | None = None
    parquet_sha256: str | None = None
    extra: dict[str, Any] = {}


class DerivedConfigEntry(Struct, frozen=True, kw_only=True):
    """The manifest entry of a config that `build` generates, which has no JSONL file."""

    rows: int
    parquet_path: str
    parquet_sha256: str
    extra: dict[str, Any] = {}


class Manifest(Struct, frozen=True, kw_only=True):
    """The contents of `manifest.json`. Only a release has `derived_configs` and `files`."""

    upstream_repo: str | None = None
    upstream_revision: str | None = None
    configs: dict[str, ConfigEntry] = {}
    derived_configs: dict[str, DerivedConfigEntry] = {}
    files: dict[str, str] = {}
    """The SHA-256 of each other file, by path. A Kernel RLM release lists none, not even its README."""
    extra: dict[str, Any] = {}
    """Unknown keys, which are preserved."""

    @property
    def is_release(self) -> bool:
        return bool(self.configs) and all(entry.parquet_sha256 for entry in self.configs.values())

    def get_file_hashes(self) -> dict[str, str]:
        """Return the SHA-256 of every file that the manifest lists, by path. It cannot list itself."""
        hashes = dict(self.files)
        hashes.update((entry.jsonl_path, entry.jsonl_sha256) for entry in self.configs.values())
        entries: list[ConfigEntry | DerivedConfigEntry] = [
            *self.configs.values(),
            *self.derived_configs.values(),
        ]
        for entry in entries:
            if entry.parquet_path and entry.parquet_sha256:
                hashes[entry.parquet_path] = entry.parquet_sha256
        return hashes

    def get_config(self, name: str) -> ConfigEntry:
        if name not in self.configs:
            raise KcurError(f"There is no config named {name!r}. Choose from: {', '.join(self.configs)}.")
        return self.configs[name]

    def strip_build_outputs(self) -> "Manifest":
        """Return a copy without the entries that `build` adds."""
        configs = {
            name: replace(entry, parquet_path=None, parquet_sha256=None)
            for name, entry in self.configs.items()
        }
        return replace(self, configs=configs, derived_configs={}, files={})

    def to_json_bytes(self) -> bytes:
        document = {
            "schema_version": SCHEMA_VERSION,
            "upstream_repo": self.upstream_repo,
            "upstream_revision": self.upstream_revision,
            **self.extra,
            "configs": {name: _flatten_entry(entry) for name, entry in self.configs.items()},
        }
        if self.derived_configs:
            document["derived_configs"] = {
                name: _flatten_entry(entry) for name, entry in self.derived_configs.items()
            }
        if self.files:
            document["files"] = self.files
        return (json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def _flatten_entry(entry: ConfigEntry | DerivedConfigEntry) -> JsonObject:
    fields = {key: value for key, value in asdict(entry).items() if key != "extra" and value is not None}
    return fields | entry.extra


_StructT = TypeVar("_StructT", ConfigEntry, DerivedConfigEntry, Manifest)


def _build_struct(struct_type: type[_StructT], values: JsonObject) -> _StructT:
    """Build a `struct_type` from `values`, and collect the keys that are not its fields in `extra`."""
    field_names = set(struct_type.__struct_fields__) - {"extra"}
    fields = {key: value for key, value in values.items() if key in field_names}
    extra = {key: value for key, value in values.items() if key not in field_names}
    return struct_type(**fields, extra=extra)


def parse_manifest(data: bytes, file_name: str = MANIFEST_FILE) -> Manifest:
    """Parse and validate a manifest. All config names and paths in the result are safe to use.

    Raises:
        KcurError: The manifest is invalid. `problems` lists every error.
    """
    if len(data) > MAX_TEXT_BYTES:
        raise KcurError(f"{file_name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a manifest.")
    return _build_manifest(_parse_document(decode_text(data, file_name), file_name), file_name)


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest in `directory`, and validate it as `parse_manifest` does."""
    return _build_manifest(read_manifest_document(directory), str(directory / MANIFEST_FILE))


def is_curriculum(directory: Path) -> bool:
    """Return whether `directory` has a manifest, after completing any interrupted transaction."""
    recover_transaction(directory)
    return (directory / MANIFEST_FILE).exists()


def read_manifest_document(directory: Path) -> JsonObject:
    """Read the manifest in `directory` as a JSON object, and check only its `schema_version`."""
    if not is_curriculum(directory):
        if directory.is_dir():
            reason = f"has no {MANIFEST_FILE}"
        else:
            reason = "is a file" if directory.is_file() else "does not exist"
        raise KcurError(
            f"{directory.absolute()} is not a curriculum: it {reason}. "
            "Specify the directory of a curriculum, or create one with `kcur add FILE.jsonl`."
        )
    return _parse_document(read_text(resolve_safe_path(directory, MANIFEST_FILE)), MANIFEST_FILE)


def _parse_document(text: str, file_name: str) -> JsonObject:
    try:
        document = parse_json(text)
    except InvalidJsonError as error:
        raise KcurError(f"Cannot read {file_name}.", [error.to_problem(file_name)]) from None
    if not isinstance(document, dict):
        problem = Problem("manifest", "the document is not a JSON object", RESTORE_MANIFEST_HINT, file_name)
        raise KcurError(f"Cannot read {file_name}.", [problem])
    version = document.get("schema_version")
    if type(version) in (int, float) and document["schema_version"] > SCHEMA_VERSION:
        message = f"schema_version {version} is newer than the supported version {SCHEMA_VERSION}"
        problem = Problem("schema-version", message, "Upgrade kernel-curriculum.", file_name)
        raise KcurError(f"Cannot read {file_name}.", [problem])
    return document


def _build_manifest(document: JsonObject, file_name: str) -> Manifest:
    if problems := list(find_manifest_problems(document, file_name)):
        raise KcurError(f"Cannot use {file_name}.", problems)
    values = {key: value for key, value in document.items() if key != "schema_version"}
    values["configs"] = {
        name: _build_struct(ConfigEntry, entry) for name, entry in document["configs"].items()
    }
    values["derived_configs"] = {
        name: _build_struct(DerivedConfigEntry, entry)
        for name, entry in document.get("derived_configs", {}).items()
    }
    return _build_struct(Manifest, values)


def find_manifest_problems(document: JsonObject, file_name: str = MANIFEST_FILE) -> Iterator[Problem]:
    """Yield the schema violations, invalid config names and unsafe paths in a manifest document."""
    for _, message in iter_violations("manifest", document):
        yield Problem("manifest", message, RESTORE_MANIFEST_HINT, file_name)
    lowercase_names: set[str] = set()
    for section, reserved_names in (("configs", DERIVED_CONFIGS), ("derived_configs", ())):
        for config_name, entry in get_section_entries(document, section).items():
            reason = find_config_name_error(config_name, reserved_names)
            if reason or config_name.lower() in lowercase_names:
                message = f"the config name {config_name!r} {reason or 'differs from another only in case'}"
                yield Problem("config-name", message, "Rename the config and its file.", file_name)
                continue
            lowercase_names.add(config_name.lower())
            yield from _find_entry_problems(entry, section, config_name, file_name)
    files = document.get("files")
    for path in files if isinstance(files, dict) else ():
        if not _SAFE_PATH_PATTERN.fullmatch(path) or path.lower() == MANIFEST_FILE:
            message = f"files: the path {path!r} is not allowed in a release"
            yield Problem("unsafe-path", message, RESTORE_MANIFEST_HINT, file_name)


def _find_entry_problems(
    entry: JsonObject, section: str, config_name: str, file_name: str
) -> Iterator[Problem]:
    if type(entry.get("rows")) is float:  # JSON Schema accepts 50.0 as an integer.
        message = f"{section}.{config_name}.rows must be an integer, got {entry['rows']}"
        yield Problem("manifest", message, RESTORE_MANIFEST_HINT, file_name)
    expected_paths = {
        "jsonl_path": get_jsonl_path(config_name),
        "parquet_path": get_parquet_path(config_name),
    }
    for key, expected in expected_paths.items():
        if (actual := entry.get(key, expected)) != expected:
            message = f"{section}.{config_name}.{key} is not the standard path for this config"
            yield Problem(
                "unsafe-path",
                message,
                RESTORE_MANIFEST_HINT,
                file_name,
                expected=expected,
                actual=str(actual),
            )


def get_section_entries(document: JsonObject, section: str) -> dict[str, JsonObject]:
    """Return the entries in `section` of an unvalidated document, without those that are not objects."""
    entries = document.get(section)
    if not isinstance(entries, dict):
        return {}
    return {name: entry for name, entry in entries.items() if isinstance(entry, dict)}
