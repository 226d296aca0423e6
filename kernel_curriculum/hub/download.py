"""`download`: copy one config's original JSONL, or an entire release, from a commit."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec import Struct

from ..curriculum.layout import CARD_FILE, MANIFEST_FILE, README_FILE
from ..errors import KcurError, Problem, UnavailableError, UsageError
from ..findings.record_store import RECORDS_FILE
from ..progress import ProgressCallback, ignore_progress
from ..utils.atomic_write import create_sibling_temp_directory, fsync_file, remove_stale_temp_directories
from ..utils.files import hash_file, resolve_safe_path
from .client import MAX_ATTEMPTS
from .errors import HubClientError
from .snapshot import Snapshot

# Downloaded if they exist and the manifest has no `files` key, as in a Kernel RLM release.
_OPTIONAL_FILES = (README_FILE, CARD_FILE, RECORDS_FILE)
_OUTPUT_EXISTS_HINT = "Move the file, or choose another --output."


class DownloadResult(Struct, frozen=True, kw_only=True):
    output: Path
    repo_id: str
    commit: str
    config: str | None
    """The downloaded config, or None for an entire release."""
    sha256: str
    """The SHA-256 of the config's JSONL, or of the manifest for an entire release."""
    changed: bool
    """False if `output` already contained every file."""
    manifest_checked: bool = True
    """False if the manifest was unavailable, and `output` was accepted because it has `expected_sha256`."""


def download(
    repo_id: str,
    *,
    revision: str,
    output: str | Path,
    config: str | None = None,
    expected_sha256: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> DownloadResult:
    """Download one config's JSONL file, or an entire release, at a pinned commit.

    No file is written to `output` until all files are verified, and no existing file is overwritten.

    Args:
        repo_id: The dataset repo, as `OWNER/NAME`.
        revision: A full commit id.
        output: The destination file if `config` is given, and otherwise the destination directory.
        config: The config to download. The default is the entire release.
        expected_sha256: The SHA-256 that the config's JSONL must have. If `output` already has this hash,
            the call succeeds even without network access or a token. Requires `config`.
        progress: Called as `progress(stage, done, total)` during the download.

    Returns:
        The commit, the verified hash, and whether any file was written.

    Raises:
        UsageError: `repo_id` or `expected_sha256` is malformed, or `expected_sha256` has no `config`.
        UnavailableError: A file is not cached and the Hub cannot be reached.
        KcurError: `revision` is not a full commit id, the repo or config does not exist, a hash does not
            match, or `output` contains a different file.
    """
    if config is not None and (Path(output).is_dir() or str(output).endswith("/")):
        raise KcurError(
            f"{output} is a directory. With --config, --output must be a file, "
            f"such as {Path(output, config)}.jsonl."
        )
    output = Path(output)
    if expected_sha256 is not None:
        if config is None:
            raise UsageError("--expected-sha256 is the hash of one config's JSONL, so it requires --config.")
        if not re.fullmatch(r"[0-9a-fA-F]{64}", expected_sha256):
            raise UsageError(f"--expected-sha256 must be 64 hexadecimal digits, got {expected_sha256!r}.")
        expected_sha256 = expected_sha256.lower()
    if config is None:
        return _download_release(Snapshot(repo_id, revision), output, progress)
    return _download_config(repo_id, revision, config, expected_sha256, output, progress)


def _download_config(
    repo_id: str,
    revision: str,
    config_name: str,
    expected_sha256: str | None,
    output_path: Path,
    progress: ProgressCallback,
) -> DownloadResult:
    existing_sha256 = hash_file(output_path) if output_path.is_file() else None
    verified_sha256 = existing_sha256 if existing_sha256 == expected_sha256 else None
    snapshot = Snapshot(repo_id, revision, max_attempts=1 if verified_sha256 else MAX_ATTEMPTS)
    create_result = partial(
        DownloadResult, output=output_path, repo_id=repo_id, commit=snapshot.commit, config=config_name
    )
    try:
        entry = snapshot.read_manifest().get_config(config_name)
    except (UnavailableError, HubClientError) as error:
        # A training node needs no network and no token for a local file that matches `expected_sha256`.
        if verified_sha256 and (isinstance(error, UnavailableError) or error.status_code == 401):
            return create_result(sha256=verified_sha256, changed=False, manifest_checked=False)
        raise
    path, sha256 = entry.jsonl_path, entry.jsonl_sha256
    if expected_sha256 not in (None, sha256):
        message, hint = "the manifest lists another SHA-256", "Check the commit id, the config and the hash."
        problem = Problem("hash-mismatch", message, hint, path, None, expected_sha256, sha256)
        raise KcurError(f"{config_name} at {snapshot} does not match --expected-sha256.", [problem])
    if existing_sha256 is None:
        with create_sibling_temp_directory(output_path) as temp_directory:
            staged_paths = _stage_files(snapshot, {path: sha256}, temp_directory, progress)
            _link_without_overwrite(staged_paths[path], output_path)
    elif existing_sha256 != sha256:
        problem = _create_conflict_problem(str(output_path), sha256, existing_sha256)
        raise _create_overwrite_error(output_path, [problem])
    else:
        remove_stale_temp_directories(output_path)
    return create_result(sha256=sha256, changed=existing_sha256 is None)


def _download_release(
    snapshot: Snapshot, output_directory: Path, progress: ProgressCallback
) -> DownloadResult:
    if os.path.lexists(output_directory) and not output_directory.is_dir():
        raise KcurError(f"{output_directory} is a file. Pass a directory as --output, or add --config.")
    manifest = snapshot.read_manifest()
    hashes = manifest.get_file_hashes()
    optional_paths = [] if manifest.files else [path for path in _OPTIONAL_FILES if path in snapshot.files]
    # The manifest is written last, so that an incomplete directory is not a valid curriculum.
    unpinned_files = snapshot.fetch_and_hash_files(dict.fromkeys([*optional_paths, MANIFEST_FILE]))
    hashes |= {path: file.sha256 for path, file in unpinned_files.items()}
    existing_hashes = {
        path: hash_file(output_directory / path)
        for path in hashes
        if resolve_safe_path(output_directory, path).exists()
    }
    problems = [
        _create_conflict_problem(path, hashes[path], existing_sha256)
        for path, existing_sha256 in existing_hashes.items()
        if existing_sha256 != hashes[path]
    ]
    problems += _find_parent_directory_problems(output_directory, hashes)
    if problems:
        raise _create_overwrite_error(output_directory, problems)
    if missing_hashes := {path: sha256 for path, sha256 in hashes.items() if path not in existing_hashes}:
        _add_files(output_directory.resolve(), snapshot, missing_hashes, progress)
    else:
        remove_stale_temp_directories(output_directory.resolve())
        remove_stale_temp_directories(output_directory / MANIFEST_FILE)
    return DownloadResult(
        output=output_directory,
        repo_id=snapshot.repo_id,
        commit=snapshot.commit,
        config=None,
        sha256=hashes[MANIFEST_FILE],
        changed=bool(missing_hashes),
    )


def _add_files(
    directory: Path, snapshot: Snapshot, hashes: Mapping[str, str], progress: ProgressCallback
) -> None:
    """Add files to `directory`: atomically if it can be replaced, and otherwise one at a time, in order."""
    is_atomic = not directory.exists() or _is_replaceable(directory)
    with create_sibling_temp_directory(
        directory if is_atomic else directory / MANIFEST_FILE
    ) as temp_directory:
        staging_directory = temp_directory / "new"
        staging_directory.mkdir()
        if directory.exists():
            shutil.copymode(directory, staging_directory)
        staged_paths = _stage_files(snapshot, hashes, staging_directory, progress)
        if is_atomic:
            with suppress(OSError):  # Another process has added a file to the directory.
                staging_directory.rename(directory)
                return
        for path, staged_path in staged_paths.items():
            _link_without_overwrite(staged_path, resolve_safe_path(directory, path))


def _is_replaceable(directory: Path) -> bool:
    is_in_use = directory == Path.cwd() or directory.is_mount()
    return (
        os.name == "posix"
        and not is_in_use
        and not any(directory.iterdir())
        and os.access(directory.parent, os.W_OK)
    )


def _stage_files(
    snapshot: Snapshot, hashes: Mapping[str, str], staging_directory: Path, progress: ProgressCallback
) -> dict[str, Path]:
    """Copy the files in `hashes` to `staging_directory`, verify them and flush them to disk."""
    staged_paths = snapshot.fetch_files(
        hashes, manifest_hashes=hashes, output_directory=staging_directory, progress=progress
    )
    for staged_path in staged_paths.values():
        fsync_file(staged_path)
    return staged_paths


def _link_without_overwrite(staged_path: Path, destination: Path) -> None:
    """Hard-link `staged_path` to `destination`. Unlike a rename, this fails if `destination` exists."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(staged_path, destination)
    except OSError:
        if not os.path.lexists(destination):
            staged_path.rename(destination)  # The file system does not support hard links.
            return
        # All ranks of a training job may download the same file concurrently.
        expected_sha256 = hash_file(staged_path)
        actual_sha256 = hash_file(destination) if destination.is_file() else None
        if actual_sha256 != expected_sha256:
            problem = _create_conflict_problem(str(destination), expected_sha256, actual_sha256)
            raise _create_overwrite_error(destination, [problem]) from None


def _find_parent_directory_problems(output_directory: Path, paths: Iterable[str]) -> Iterator[Problem]:
    for parent in sorted({str(parent) for path in paths for parent in PurePosixPath(path).parents}):
        if os.path.lexists(output_directory / parent) and not (output_directory / parent).is_dir():
            message = "this is a file, but the release has a directory at this path"
            yield Problem("output-exists", message, _OUTPUT_EXISTS_HINT, parent)


def _create_conflict_problem(path: str, expected_sha256: str, actual_sha256: str | None) -> Problem:
    message = "a file with different content exists"
    return Problem("output-exists", message, _OUTPUT_EXISTS_HINT, path, None, expected_sha256, actual_sha256)


def _create_overwrite_error(output_path: Path, problems: list[Problem]) -> KcurError:
    return KcurError(f"Refusing to overwrite {output_path}.", problems)
