"""Transactional writes of configs and their manifest entries, shared by `add`, `select` and `patch`."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, structs

from ..errors import KcurError, Problem
from ..utils.files import MAX_TEXT_BYTES, hash_file, resolve_safe_path
from .layout import (
    CARD_FILE,
    GITATTRIBUTES_CONTENT,
    GITATTRIBUTES_FILE,
    MANIFEST_FILE,
    RECORDS_FILE,
    check_config_name,
    get_jsonl_path,
)
from .manifest import ConfigEntry, Manifest, is_curriculum, read_manifest
from .metadata.attribution import build_manifest_sources
from .metadata.card import Attribution, Card, parse_card, read_card_text, render_card_template
from .rows.scanner import ConfigScanner, ConfigSummary
from .transaction import open_transaction

WriteOutcome = Literal["added", "replaced", "unchanged"]
"""Whether a config is new, existed with different bytes, or existed with the same bytes."""


class ConfigUpdate(Struct, frozen=True):
    """The new contents of one config.

    Attributes:
        data: The JSONL bytes, or the path of a JSONL file to copy.
        extra: Additional keys for the manifest entry, such as `recipe` and `patches`, as JSON values.
        attributions: The sources of the tasks. None represents a source that the user must still specify.
        base_sha256: For an edit, the `jsonl_sha256` that the edit is based on. The write fails if the config
            has changed since then, and otherwise preserves the entry's attributions and other keys.
    """

    data: bytes | Path
    extra: Mapping[str, Any] = {}
    attributions: Sequence[Attribution | None] = ()
    base_sha256: str | None = None


class WrittenConfig(ConfigSummary, frozen=True):
    """The summary of a config after a write, and the outcome of the write."""

    outcome: WriteOutcome


def write_configs(
    directory: Path,
    updates: Mapping[str, ConfigUpdate],
    *,
    replace: bool = False,
    merge_records: Callable[[Path], bytes | None] | None = None,
) -> list[WrittenConfig]:
    """Validate configs, and write them and their checksums in one transaction.

    Args:
        directory: The curriculum's directory. The curriculum is created if it does not exist.
        updates: The new contents, keyed by config name.
        replace: Whether an update without `base_sha256` may overwrite different contents.
        merge_records: Called under the lock with the path of the records file, which may not exist. Bytes
            that it returns replace that file in the same transaction.

    Raises:
        KcurError: An update is invalid or conflicts with the existing contents. No file is changed.
    """
    for config_name in updates:
        check_config_name(config_name)
    is_new_directory = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with open_transaction(directory) as staging_directory:
            written_configs = _stage_updates(directory, staging_directory, updates, replace=replace)
            if merge_records and (records_data := merge_records(resolve_safe_path(directory, RECORDS_FILE))):
                (staging_directory / RECORDS_FILE).write_bytes(records_data)
            return written_configs
    except BaseException:
        if is_new_directory:
            with suppress(OSError):
                directory.rmdir()
        raise


def _stage_updates(
    directory: Path, staging_directory: Path, updates: Mapping[str, ConfigUpdate], *, replace: bool
) -> list[WrittenConfig]:
    old_manifest = read_manifest(directory) if is_curriculum(directory) else Manifest()
    card = _stage_card(directory, staging_directory, old_manifest, updates)
    entries = dict(old_manifest.configs)
    problems: list[Problem] = []
    written_configs = []
    for config_name, update in updates.items():
        scanner = _stage_rows(staging_directory, config_name, update)
        old_entry = old_manifest.configs.get(config_name)
        new_entry = ConfigEntry(jsonl_path=get_jsonl_path(config_name), **scanner.get_checksums())
        destination = resolve_safe_path(directory, new_entry.jsonl_path)
        file_sha256 = hash_file(destination) if destination.exists() else None
        problems += scanner.problems
        problems += _find_case_collisions(config_name, entries)
        if update.base_sha256 or not replace:
            problems += _find_overwrite_problems(config_name, update, new_entry, old_entry, file_sha256)
        if file_sha256 == new_entry.jsonl_sha256:
            scanner.path.unlink()  # The destination is already up to date.
        has_same_rows = old_entry is not None and old_entry.rows_sha256 == new_entry.rows_sha256
        if old_entry and (update.base_sha256 or (has_same_rows and not update.extra)):
            extra = old_entry.extra
        else:
            sources = build_manifest_sources(update.attributions, old_manifest, card)
            extra = {"sources": sources} if sources else {}
        entries[config_name] = structs.replace(new_entry, extra={**extra, **update.extra})
        summary_fields = structs.asdict(scanner.get_summary(config_name))
        written_configs.append(WrittenConfig(**summary_fields, outcome=_get_outcome(old_entry, new_entry)))
    if problems:
        raise KcurError("Nothing was changed.", problems)
    # A change invalidates the build outputs, so a modified release becomes an unbuilt curriculum.
    new_manifest = structs.replace(old_manifest, configs=entries).strip_build_outputs()
    if new_manifest != old_manifest.strip_build_outputs():
        manifest_data = new_manifest.to_json_bytes()
        if len(manifest_data) > MAX_TEXT_BYTES:
            raise KcurError(
                f"Nothing was changed, because {MANIFEST_FILE} would be over the limit of "
                f"{MAX_TEXT_BYTES >> 20} MiB. Divide the tasks among several curricula."
            )
        (staging_directory / MANIFEST_FILE).write_bytes(manifest_data)
    if not resolve_safe_path(directory, GITATTRIBUTES_FILE).exists():
        (staging_directory / GITATTRIBUTES_FILE).write_bytes(GITATTRIBUTES_CONTENT)
    return written_configs


def _get_outcome(old_entry: ConfigEntry | None, new_entry: ConfigEntry) -> WriteOutcome:
    if old_entry is None:
        return "added"
    return "unchanged" if old_entry.jsonl_sha256 == new_entry.jsonl_sha256 else "replaced"


def _stage_card(
    directory: Path, staging_directory: Path, manifest: Manifest, updates: Mapping[str, ConfigUpdate]
) -> Card:
    """Return the curriculum's card, and stage one if it has none. An existing card is never rewritten."""
    if resolve_safe_path(directory, CARD_FILE).exists():
        return parse_card(read_card_text(directory, manifest))
    if manifest.configs:
        card_text = read_card_text(directory, manifest)
    else:
        attributions = [source for update in updates.values() for source in update.attributions or [None]]
        card_text = render_card_template(directory, attributions)
    (staging_directory / CARD_FILE).write_bytes(card_text.encode())
    return parse_card(card_text)


def _stage_rows(staging_directory: Path, config_name: str, update: ConfigUpdate) -> ConfigScanner:
    """Stage a config's file and scan the copy, so that the checksums are valid if the original changes."""
    relative_path = get_jsonl_path(config_name)
    staged_path = staging_directory / relative_path
    if isinstance(update.data, bytes):
        staged_path.write_bytes(update.data)
        return ConfigScanner(staged_path, relative_path).scan_file()
    # Unlike `shutil.copyfile`, this accepts a pipe as the source.
    with update.data.open("rb") as source_file, staged_path.open("wb") as staged_file:
        shutil.copyfileobj(source_file, staged_file, 2**20)
    return ConfigScanner(staged_path, str(update.data)).scan_file()


def _find_case_collisions(config_name: str, entries: Mapping[str, ConfigEntry]) -> Iterator[Problem]:
    for existing_name in entries:
        if existing_name != config_name and existing_name.lower() == config_name.lower():
            message = f"the config names {config_name} and {existing_name} differ only in case"
            yield Problem("config-name", message, "Choose another name.")


def _find_overwrite_problems(
    config_name: str,
    update: ConfigUpdate,
    new_entry: ConfigEntry,
    old_entry: ConfigEntry | None,
    file_sha256: str | None,
) -> list[Problem]:
    """Return a problem if `update` would overwrite contents that it is not based on.

    `file_sha256` is the hash of the file that is currently at the config's path, if there is one.
    """
    hint = "Use another name, or pass --replace to overwrite it."
    expected = old_entry.jsonl_sha256 if old_entry else None
    actual = new_entry.jsonl_sha256
    if update.base_sha256:
        if update.base_sha256 == expected == file_sha256:
            return []
        message = f"the config {config_name} changed while it was being edited"
        hint = "Run the command again."
    elif expected not in (None, actual):
        message = f"the config {config_name} is already pinned to different contents"
    elif file_sha256 not in (None, actual):
        message = "the file exists with different contents, which the manifest does not pin"
        expected = file_sha256
    else:
        return []
    return [Problem("pinned", message, hint, new_entry.jsonl_path, expected=expected, actual=actual)]
