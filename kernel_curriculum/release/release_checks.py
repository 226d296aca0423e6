"""The checks before a publish: the release is unmodified, and is up to date with its curriculum."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from ..curriculum.layout import CARD_FILE, MANIFEST_FILE, README_FILE, TASK_INDEX_CONFIG, get_parquet_path
from ..curriculum.manifest import ConfigEntry, Manifest, is_curriculum, read_manifest
from ..curriculum.metadata.card import parse_readme_header, read_card_text
from ..curriculum.validate import create_scanner, find_config_problems, find_hash_problems
from ..errors import KcurError, Problem
from ..findings.record_store import RECORDS_FILE, encode_records
from ..progress import ProgressCallback, ignore_progress
from ..utils.files import hash_bytes, hash_file, read_text, resolve_safe_path
from .dataset_card.yaml_header import get_data_files
from .parquet.config_export import SpeculativeSchema, reread_batches
from .parquet.table_writer import ColumnChecksums, transpose_rows
from .parquet.task_index import read_code_hashes
from .parquet.verification_export import read_curriculum_records, select_release_records

_REBUILD_HINT = "Make the change in the curriculum, delete the release, and run `kcur build`."


class ValidatedRelease(Struct, frozen=True):
    """A release directory that passed `validate_release`."""

    directory: Path
    manifest: Manifest
    files: dict[str, str]
    """The SHA-256 of every file by relative path, including `manifest.json` and `README.md`."""


def validate_release(
    release_directory: Path, progress: ProgressCallback = ignore_progress
) -> ValidatedRelease:
    """Check every hash, that each Parquet file has its JSONL's rows, and that the card lists every config."""
    if not is_curriculum(release_directory):
        raise KcurError(
            f"There is no release in {release_directory.absolute()}. "
            "Run `kcur build`, or pass the release directory."
        )
    manifest = read_manifest(release_directory)
    if not manifest.is_release or not resolve_safe_path(release_directory, README_FILE).exists():
        raise KcurError(
            f"{release_directory} is a curriculum, not a built release. Run `kcur build`, and use its output."
        )
    file_hashes = manifest.get_file_hashes()
    # The JSONL files are hashed while they are scanned.
    jsonl_paths = {entry.jsonl_path for entry in manifest.configs.values()}
    other_hashes = {path: sha256 for path, sha256 in file_hashes.items() if path not in jsonl_paths}
    problems = list(find_hash_problems(release_directory, other_hashes, _REBUILD_HINT))
    mismatched_paths = {problem.file for problem in problems}
    for config_name, entry in manifest.configs.items():
        compare_parquet = entry.parquet_path not in mismatched_paths
        try:
            problems += _find_row_problems(
                release_directory, config_name, entry, progress, compare_parquet=compare_parquet
            )
        except KcurError as error:
            problems += error.problems
    if README_FILE not in mismatched_paths:
        problems += _find_header_problems(release_directory, manifest)
    if RECORDS_FILE not in file_hashes and (release_directory / RECORDS_FILE).exists():
        message = "these records were written after the build, so the dataset card does not report them"
        problems.append(Problem("stale", message, "Run `kcur build` on this directory.", RECORDS_FILE))
    if problems:
        raise KcurError(f"The release in {release_directory} was modified after it was built.", problems)
    unlisted_hashes = {path: hash_file(release_directory / path) for path in (README_FILE, MANIFEST_FILE)}
    return ValidatedRelease(release_directory, manifest, unlisted_hashes | file_hashes)


def check_up_to_date(release: ValidatedRelease) -> None:
    """Raise `KcurError` if the release's parent directory is its curriculum, and changed since the build."""
    # Symlinks are not resolved: the parent of the link is the curriculum, not the parent of its target.
    curriculum_directory = Path(os.path.abspath(release.directory)).parent  # noqa: PTH100
    try:
        manifest = read_manifest(curriculum_directory).strip_build_outputs()
    except KcurError:
        if is_curriculum(curriculum_directory) and (curriculum_directory / "original").is_dir():
            raise
        return
    changed_files = list(_iter_changed_files(curriculum_directory, manifest, release))
    # `-o` can put a release inside an unrelated curriculum, which has another card and no config in common.
    is_unrelated = CARD_FILE in changed_files and manifest.configs.keys().isdisjoint(release.manifest.configs)
    if changed_files and not is_unrelated:
        raise KcurError(
            f"The curriculum in {curriculum_directory} has changed since this release was built: "
            f"{', '.join(changed_files)}. Run `kcur build` first."
        )


def _find_row_problems(
    release_directory: Path,
    config_name: str,
    entry: ConfigEntry,
    progress: ProgressCallback,
    *,
    compare_parquet: bool,
) -> list[Problem]:
    """Validate a config's JSONL file and, with `compare_parquet`, compare its rows with the Parquet file."""
    scanner = create_scanner(release_directory, config_name)
    schema, checksums = SpeculativeSchema(scanner), ColumnChecksums()
    for batch in scanner.iter_batches(partial(progress, f"Checking {config_name}")):
        if compare_parquet and schema.is_still_valid():
            checksums.add_json_batch(scanner.row_type, transpose_rows(scanner.row_type, batch.rows))
    problems = find_config_problems(release_directory, scanner, asdict(entry))
    if problems or not compare_parquet:
        return problems
    if not schema.is_still_valid():
        checksums = ColumnChecksums()
        for column_batch in reread_batches(scanner):
            checksums.add_json_batch(scanner.row_type, column_batch)
    parquet_path = get_parquet_path(config_name)
    if mismatch := checksums.find_mismatch(release_directory / parquet_path):
        message = f"the file does not contain the rows of {scanner.file_name}: {mismatch}"
        return [Problem("parquet", message, _REBUILD_HINT, parquet_path)]
    return []


def _find_header_problems(release_directory: Path, manifest: Manifest) -> Iterator[Problem]:
    header_configs: Any = parse_readme_header(read_text(release_directory / README_FILE)).get("configs")
    actual = [
        (config.get("config_name"), config.get("data_files"))
        for config in header_configs or ()
        if isinstance(config, dict)
    ]
    expected = [(name, get_data_files(name)) for name in (*manifest.configs, *manifest.derived_configs)]
    if len(actual) != len(expected) or any(config not in actual for config in expected):
        message = "the YAML header does not list the same configs as the manifest"
        yield Problem("card", message, _REBUILD_HINT, README_FILE)


def _iter_changed_files(
    curriculum_directory: Path, manifest: Manifest, release: ValidatedRelease
) -> Iterator[str]:
    if manifest != release.manifest.strip_build_outputs():
        yield MANIFEST_FILE
    for problem in find_hash_problems(curriculum_directory, manifest.get_file_hashes(), ""):
        yield problem.file or ""
    if hash_bytes(read_card_text(curriculum_directory, manifest).encode()) != release.files.get(CARD_FILE):
        yield CARD_FILE
    records = read_curriculum_records(curriculum_directory)
    if records and TASK_INDEX_CONFIG in release.manifest.derived_configs:
        records = select_release_records(records, set().union(*read_code_hashes(release.directory).values()))
    if (hash_bytes(encode_records(records)) if records else None) != release.files.get(RECORDS_FILE):
        yield RECORDS_FILE
