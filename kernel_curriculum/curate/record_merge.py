"""Writing verification records together with configs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ..curriculum.writer import ConfigUpdate, WrittenConfig, write_configs
from ..findings.record_store import encode_records, read_records
from ..findings.records import Record
from ..findings.rules import is_fully_checked


def write_configs_with_records(
    directory: Path,
    updates: Mapping[str, ConfigUpdate],
    records: Iterable[Record],
    *,
    replace: bool = False,
    keep_existing_records: bool = False,
) -> list[WrittenConfig]:
    """Call `write_configs`, and add `records` to the curriculum in the same transaction.

    Args:
        directory: The curriculum's directory.
        updates: The new contents of the configs, keyed by config name.
        records: The records to add. Each replaces an existing one with the same code, hardware and modes.
        replace: Whether an update without `base_sha256` may overwrite different contents.
        keep_existing_records: Replace an existing record only if it lacks checks that the new one has.
    """
    new_records = list(records)

    def merge_records(path: Path) -> bytes | None:
        merged_records, is_changed = read_records(path), False
        for record in new_records:
            existing = merged_records.get_matching_record(record)
            is_upgrade = existing is None or (is_fully_checked(record) and not is_fully_checked(existing))
            if is_upgrade or not keep_existing_records:
                merged_records.add(record)
                is_changed = True
        return encode_records(merged_records) if is_changed else None

    return write_configs(
        directory, updates, replace=replace, merge_records=merge_records if new_records else None
    )
