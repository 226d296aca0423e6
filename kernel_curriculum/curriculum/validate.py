"""`validate`: report all problems of a curriculum in one run, without executing any task code."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ..errors import KcurError, Problem
from ..progress import ProgressCallback, ignore_progress
from ..utils.files import hash_file, resolve_safe_path
from ..utils.strict_json import JsonObject
from .layout import MANIFEST_FILE, find_config_name_error, get_jsonl_path, get_parquet_path
from .manifest import find_manifest_problems, get_section_entries, read_manifest, read_manifest_document
from .metadata.attribution import find_attribution_problems
from .metadata.card import parse_card, read_card_text
from .rows.hash_mismatch import find_checksum_problems
from .rows.scanner import ConfigScanner, ConfigSummary
from .transaction import read_consistently

NO_CONFIGS_PROBLEM = Problem(
    "empty", "there are no configs", "Add one with `kcur add FILE.jsonl`.", MANIFEST_FILE
)


class ValidationResult(Struct, frozen=True):
    """The result of `validate`.

    Attributes:
        ok: Whether `problems` is empty.
        problems: The errors in the manifest and the data files.
        configs: A summary of each config whose file could be read.
        before_build: The errors in `card.yaml`. They do not affect `ok`, but `build` rejects them.
    """

    ok: bool
    problems: list[Problem]
    configs: list[ConfigSummary]
    before_build: list[Problem] = []


def validate(folder: str | Path = ".", *, progress: ProgressCallback = ignore_progress) -> ValidationResult:
    """Check the manifest, the hashes and the rows of a curriculum or a release.

    Args:
        folder: The directory that contains `manifest.json`.
        progress: Called with a config's name, the megabytes read and the size of its file in megabytes.

    Returns:
        The problems and a summary of each config. Invalid data is reported in the result, not raised.

    Raises:
        KcurError: `folder` is not a curriculum, or a metadata file is over its size limit.
    """
    directory = Path(folder)
    return read_consistently(directory, lambda: _validate_directory(directory, progress))


def _validate_directory(directory: Path, progress: ProgressCallback) -> ValidationResult:
    try:
        document = read_manifest_document(directory)
    except KcurError as error:
        if not error.problems:
            raise
        return ValidationResult(ok=False, problems=list(error.problems), configs=[])
    problems = list(find_manifest_problems(document))
    card_problems = [] if problems else find_card_problems(directory)
    if document.get("configs") == {}:
        problems.append(NO_CONFIGS_PROBLEM)
    summaries = []
    for config_name, entry in get_section_entries(document, "configs").items():
        if find_config_name_error(config_name):
            continue
        try:
            scanner = create_scanner(directory, config_name)
        except KcurError as error:
            problems += error.problems
            continue
        scanner.scan_file(partial(progress, config_name))
        problems += find_config_problems(directory, scanner, entry)
        summaries.append(scanner.get_summary(config_name))
    problems += _find_parquet_problems(directory, document)
    return ValidationResult(ok=not problems, problems=problems, configs=summaries, before_build=card_problems)


def create_scanner(directory: Path, config_name: str) -> ConfigScanner:
    """Return a scanner for a config's JSONL file, or raise `KcurError` if the file is missing or unsafe."""
    relative_path = get_jsonl_path(config_name)
    path = resolve_safe_path(directory, relative_path)
    if not path.exists():
        hint = f"Restore the file, or remove the config {config_name} from {MANIFEST_FILE}."
        problem = Problem("missing-file", "the file is missing", hint, relative_path)
        raise KcurError(f"Cannot read {config_name}.", [problem])
    return ConfigScanner(path, relative_path)


def find_config_problems(directory: Path, scanner: ConfigScanner, entry: Mapping[str, Any]) -> list[Problem]:
    """Return the mismatches between a completed scan and its manifest `entry`, and the invalid rows."""
    return [*find_checksum_problems(directory, scanner, entry), *scanner.problems]


def find_card_problems(directory: Path) -> list[Problem]:
    """Return the problems in `card.yaml` that prevent the curriculum from being built."""
    try:
        manifest = read_manifest(directory)
        return list(find_attribution_problems(manifest, parse_card(read_card_text(directory, manifest))))
    except KcurError as error:
        if not error.problems:
            raise
        return list(error.problems)


def find_hash_problems(directory: Path, expected_hashes: Mapping[str, str], hint: str) -> Iterator[Problem]:
    """Yield a problem for each file that is missing, has an unsafe path, or has an unexpected hash.

    Args:
        directory: The directory that contains the files.
        expected_hashes: The SHA-256 of each file, keyed by relative path.
        hint: The fix to suggest for a missing or modified file.
    """
    for relative_path, expected in expected_hashes.items():
        try:
            path = resolve_safe_path(directory, relative_path)
        except KcurError as error:
            yield from error.problems
            continue
        if not path.exists():
            yield Problem("missing-file", "the file is missing", hint, relative_path)
        elif (actual := hash_file(path)) != expected:
            message = "the file's SHA-256 differs from the manifest"
            yield Problem("hash-mismatch", message, hint, relative_path, expected=expected, actual=actual)


def _find_parquet_problems(directory: Path, document: JsonObject) -> Iterator[Problem]:
    entries = get_section_entries(document, "configs") | get_section_entries(document, "derived_configs")
    expected_hashes = {
        get_parquet_path(config_name): str(entry["parquet_sha256"])
        for config_name, entry in entries.items()
        if "parquet_sha256" in entry and not find_config_name_error(config_name, reserved_names=())
    }
    hint = "Restore the file, or rebuild the release with `kcur build`."
    return find_hash_problems(directory, expected_hashes, hint)
