"""`build()`: write a curriculum's release atomically and reproducibly."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ..curriculum.layout import (
    CARD_FILE,
    GITATTRIBUTES_CONTENT,
    GITATTRIBUTES_FILE,
    MANIFEST_FILE,
    README_FILE,
    RELEASE_DIRECTORY,
    TASK_INDEX_CONFIG,
    VERIFICATION_CONFIG,
    get_parquet_path,
)
from ..curriculum.manifest import DerivedConfigEntry, Manifest, read_manifest
from ..curriculum.metadata.card import parse_card, read_card_text
from ..curriculum.output_check import check_output_path
from ..curriculum.rows.scanner import ConfigSummary
from ..curriculum.transaction import read_consistently
from ..curriculum.validate import NO_CONFIGS_PROBLEM, find_card_problems, find_hash_problems, validate
from ..errors import KcurError, Problem
from ..findings.record_store import RECORDS_FILE, encode_records
from ..findings.summary import VerificationCounts, format_coverage_warnings
from ..progress import ProgressCallback, ignore_progress
from ..utils.atomic_write import stage_directory
from ..utils.files import hash_bytes
from .dataset_card.readme import render_readme
from .parquet.config_export import ExportedConfig, export_config
from .parquet.table_writer import TableInfo, TableWriter
from .parquet.task_index import INDEX_ROW_TYPE, read_code_hashes
from .parquet.verification_export import (
    export_verification,
    read_curriculum_records,
    read_stale_task_ids,
    select_release_records,
)

_MAX_DISPLAYED_PROBLEMS = 10
_OUTPUT_HINT = "Move it elsewhere, or choose another output directory with -o."


class BuildResult(Struct, frozen=True):
    """The result of `build`."""

    output: Path
    """The release directory."""
    configs: list[ConfigSummary]
    derived_configs: list[str]
    """The configs that `build` generated: `task_index` and, if there are records, `verification`."""
    verification: dict[str, VerificationCounts] | None
    """The verification counts of each config, or None if the curriculum has no records."""
    notes: list[str]
    """Warnings about tasks that were verified on a CPU, in only one mode, or without every check."""


def build(
    folder: str | Path = ".",
    output: str | Path | None = None,
    *,
    progress: ProgressCallback = ignore_progress,
) -> BuildResult:
    """Validate a curriculum and write its release: the JSONL files, Parquet files, card and manifest.

    The output directory is replaced atomically. The same curriculum always gives the same bytes.

    Args:
        folder: The curriculum directory.
        output: The release directory. The default is `release` inside `folder`.
        progress: Called as `progress(stage, done, total)` while the configs are converted.

    Returns:
        The release directory, a summary of each config, and the verification counts.

    Raises:
        KcurError: The curriculum is invalid, or `output` contains files that `build` did not write.
        UsageError: `output` is the path of a curriculum's own file, or cannot be created.
        OSError: A file cannot be read or written.
    """
    curriculum_directory = Path(folder)
    output_directory = curriculum_directory / RELEASE_DIRECTORY if output is None else Path(output)
    return read_consistently(
        curriculum_directory, lambda: _replace_release(curriculum_directory, output_directory, progress)
    )


def _replace_release(
    curriculum_directory: Path, output_directory: Path, progress: ProgressCallback
) -> BuildResult:
    manifest = _read_buildable_manifest(curriculum_directory)
    _check_replaceable(curriculum_directory, output_directory)
    check_output_path(output_directory)
    with stage_directory(output_directory) as staged_directory:
        result = _write_release(curriculum_directory, manifest, staged_directory, progress)
        # A file can be added to the output directory during a long build.
        _check_replaceable(curriculum_directory, output_directory)
    return replace(result, output=output_directory)


def _read_buildable_manifest(curriculum_directory: Path) -> Manifest:
    """Read the manifest and check the card. On failure, run `validate` to report all problems at once."""
    try:
        manifest = read_manifest(curriculum_directory).strip_build_outputs()
    except KcurError as error:
        raise _create_build_error(validate(curriculum_directory).problems or list(error.problems)) from None
    if not manifest.configs:
        raise _create_build_error([NO_CONFIGS_PROBLEM])
    if problems := find_card_problems(curriculum_directory):
        raise _create_build_error([*validate(curriculum_directory).problems, *problems])
    return manifest


def _create_build_error(problems: list[Problem]) -> KcurError:
    return KcurError("Nothing was built.", problems)


def _check_replaceable(curriculum_directory: Path, output_directory: Path) -> None:
    """Raise unless `output_directory` is absent or contains only unmodified files of an earlier build."""
    if curriculum_directory.resolve().is_relative_to(os.path.realpath(output_directory)):
        raise KcurError(
            f"{output_directory} contains the curriculum itself. Choose another output directory with -o."
        )
    if not os.path.lexists(output_directory):
        return
    if not output_directory.is_dir():
        raise KcurError(f"{output_directory} is not a directory. {_OUTPUT_HINT}")
    if os.path.ismount(output_directory):
        raise KcurError(
            f"{output_directory} is a mount point, which cannot be replaced atomically. "
            "Choose a directory inside it with -o."
        )
    if problems := _find_foreign_file_problems(output_directory):
        raise KcurError(
            f"Cannot replace {output_directory}, because files in it would be lost.",
            problems[:_MAX_DISPLAYED_PROBLEMS],
        )


def _find_foreign_file_problems(output_directory: Path) -> list[Problem]:
    """Return a problem for each path that `build` did not write, or that was modified afterwards."""
    built_files = _read_built_file_hashes(output_directory)
    built_directories = {parent.as_posix() for file in built_files for parent in Path(file).parents}
    problems = []
    for directory in (output_directory / name for name in sorted(built_directories or ["."])):
        for path in sorted(directory.iterdir()) if directory.is_dir() else ():
            relative_path = path.relative_to(output_directory).as_posix()
            expected_paths = built_directories if path.is_dir() else built_files
            if path.is_symlink() or relative_path not in expected_paths:
                message = "`kcur build` did not write this path"
                problems.append(Problem("foreign-file", message, _OUTPUT_HINT, relative_path))
    expected_hashes = {
        file: sha256 for file, sha256 in built_files.items() if sha256 and (output_directory / file).exists()
    }
    hint = f"The file was modified after the build. {_OUTPUT_HINT}"
    return [*problems, *find_hash_problems(output_directory, expected_hashes, hint)]


def _read_built_file_hashes(output_directory: Path) -> dict[str, str | None]:
    """Return the SHA-256 of each file of the release in `output_directory`. The manifest's own is None."""
    try:
        manifest = read_manifest(output_directory)
    except KcurError:
        return {}
    return {**manifest.get_file_hashes(), MANIFEST_FILE: None} if manifest.files else {}


def _write_release(
    curriculum_directory: Path, manifest: Manifest, release_directory: Path, progress: ProgressCallback
) -> BuildResult:
    card_text = read_card_text(curriculum_directory, manifest)
    records = read_curriculum_records(curriculum_directory)
    stale_task_ids = read_stale_task_ids(curriculum_directory)
    is_verified = bool(records or stale_task_ids)
    files = {CARD_FILE: card_text.encode(), GITATTRIBUTES_FILE: GITATTRIBUTES_CONTENT}
    for relative_path in files:
        (release_directory / relative_path).parent.mkdir()

    configs, index_table = _export_configs(
        curriculum_directory, manifest, release_directory, progress, collect_tasks=is_verified
    )
    derived_tables = {TASK_INDEX_CONFIG: index_table}
    verification = None
    if is_verified:
        release_records = select_release_records(
            records, {task.code_sha256 for config in configs.values() for task in config.tasks}
        )
        verification = export_verification(
            release_directory,
            configs,
            release_records,
            lambda task_id: records.has_task_id(task_id) or task_id in stale_task_ids,
        )
        derived_tables[VERIFICATION_CONFIG] = verification.table
        if release_records:
            files[RECORDS_FILE] = encode_records(release_records)

    tables = {name: config.table for name, config in configs.items()} | derived_tables
    summaries = [config.summary for config in configs.values()]
    code_hashes = read_code_hashes(release_directory) if len(configs) > 1 else {}
    readme = render_readme(parse_card(card_text), manifest, summaries, tables, code_hashes, verification)
    files[README_FILE] = readme.encode()
    files[MANIFEST_FILE] = _build_release_manifest(manifest, tables, files).to_json_bytes()
    for relative_path, data in files.items():
        (release_directory / relative_path).write_bytes(data)

    if verification is None:
        return BuildResult(release_directory, summaries, list(derived_tables), None, [])
    task_count = sum(summary.rows for summary in summaries)
    warnings = format_coverage_warnings(verification.run_counts, f"the {task_count:,} tasks")
    return BuildResult(
        release_directory, summaries, list(derived_tables), verification.counts_by_config, warnings
    )


def _export_configs(
    curriculum_directory: Path,
    manifest: Manifest,
    release_directory: Path,
    progress: ProgressCallback,
    *,
    collect_tasks: bool,
) -> tuple[dict[str, ExportedConfig], TableInfo]:
    """Export every config and `task_index`. The problems of all configs are raised together."""
    configs = {}
    problems: list[Problem] = []
    with TableWriter(release_directory / get_parquet_path(TASK_INDEX_CONFIG), INDEX_ROW_TYPE) as index_writer:
        for config_name, entry in manifest.configs.items():
            try:
                configs[config_name] = export_config(
                    curriculum_directory,
                    release_directory,
                    config_name,
                    entry,
                    index_writer,
                    progress,
                    collect_tasks=collect_tasks,
                )
            except KcurError as error:
                if not error.problems:
                    raise
                problems += error.problems
        if problems:
            raise _create_build_error(problems)
        return configs, index_writer.finish_table()


def _build_release_manifest(
    manifest: Manifest, tables: Mapping[str, TableInfo], files: Mapping[str, bytes]
) -> Manifest:
    return replace(
        manifest,
        configs={
            name: replace(entry, parquet_path=get_parquet_path(name), parquet_sha256=tables[name].sha256)
            for name, entry in manifest.configs.items()
        },
        derived_configs={
            name: DerivedConfigEntry(
                rows=table.row_count, parquet_path=get_parquet_path(name), parquet_sha256=table.sha256
            )
            for name, table in tables.items()
            if name not in manifest.configs
        },
        files={relative_path: hash_bytes(files[relative_path]) for relative_path in sorted(files)},
    )
