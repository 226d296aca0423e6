"""Reads a dataset repo at one commit through the shared Hugging Face cache.

Every file, whether cached or newly downloaded, is verified against the commit's listing or its manifest.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from threading import Event, Lock
from typing import NamedTuple

import huggingface_hub
import msgspec
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from ..curriculum.layout import MANIFEST_FILE
from ..curriculum.manifest import Manifest, parse_manifest
from ..errors import KcurError, Problem, UnavailableError
from ..progress import ProgressCallback, ignore_progress
from ..utils.atomic_write import write_file_atomically
from ..utils.files import hash_file
from .client import MAX_ATTEMPTS, FileListing, HubClient, RemoteFile
from .revisions import DEFAULT_BRANCH, is_commit_id

_DOWNLOAD_THREAD_COUNT = 8


class FetchedFile(NamedTuple):
    local_path: Path
    sha256: str


class _LegacyEntry(msgspec.Struct, rename="camel"):
    size: int
    oid: str
    lfs: dict[str, str] | None = None
    xet_hash: str | None = None


class Snapshot:
    """A dataset repo at a full commit id.

    Raises:
        KcurError: `revision` is not a full commit id. The message gives the commit that it resolves to.
    """

    def __init__(self, repo_id: str, revision: str | None, *, max_attempts: int = MAX_ATTEMPTS) -> None:
        self._client = HubClient(repo_id, max_attempts=max_attempts)
        if not revision or not is_commit_id(revision):
            raise _create_unpinned_revision_error(repo_id, revision)
        self.repo_id = repo_id
        self.repo_name = self._client.repo_name
        self.commit = revision.lower()
        self._listing_path = get_assets_directory() / "listings" / repo_id / f"{self.commit}.v1.json"

    def __str__(self) -> str:
        return f"{self.repo_id}@{self.commit}"

    @cached_property
    def files(self) -> FileListing:
        """The commit's listing. It is stored after the first request, so that it is available offline."""
        with suppress(OSError, msgspec.DecodeError):
            commit, files = msgspec.json.decode(self._listing_path.read_bytes(), type=tuple[str, FileListing])
            if commit == self.commit:
                return files
        is_invalidated = os.path.lexists(self._listing_path)
        files = {} if is_invalidated else self._read_legacy_listing() or self._read_cached_repo_tree()
        if not files or any(file.is_masked for file in files.values()):
            files = self._request_listing()
        with suppress(OSError):  # A shared cache may be read-only.
            write_file_atomically(self._listing_path, msgspec.json.encode((self.commit, files)))
        return files

    def read_manifest(self) -> Manifest:
        if MANIFEST_FILE not in self.files:
            raise KcurError(f"{self} is not a release: it has no {MANIFEST_FILE}. Check the commit id.")
        manifest_path = self.fetch_files([MANIFEST_FILE])[MANIFEST_FILE]
        return parse_manifest(manifest_path.read_bytes(), f"{self}/{MANIFEST_FILE}")

    def fetch_files(
        self,
        paths: Iterable[str],
        *,
        manifest_hashes: Mapping[str, str] | None = None,
        output_directory: Path | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> dict[str, Path]:
        """Fetch and verify files, and return the local path of each.

        Args:
            paths: The paths of the files in the repo.
            manifest_hashes: The SHA-256 that the manifest pins for each path. A path may be absent.
            output_directory: The directory to copy the files to. Without it, the returned paths are in the
                cache and must not be modified.
            progress: Receives the number of kilobytes fetched.

        Raises:
            KcurError: The commit lacks a file, or a file does not match `manifest_hashes`.
        """
        manifest_hashes = manifest_hashes or {}
        expected_hashes = {path: manifest_hashes.get(path) for path in paths}
        fetched_files = self.fetch_and_hash_files(expected_hashes, output_directory, progress)
        message = "the file's SHA-256 differs from the manifest"
        hint = "Use another commit, or ask the repo's owner to publish again."
        problems = [
            Problem("hash-mismatch", message, hint, path, None, manifest_hashes[path], file.sha256)
            for path, file in fetched_files.items()
            if manifest_hashes.get(path, file.sha256) != file.sha256
        ]
        if problems:
            raise KcurError(f"{self} does not match its own manifest.", problems)
        return {path: file.local_path for path, file in fetched_files.items()}

    def fetch_and_hash_files(
        self,
        expected_hashes: Mapping[str, str | None],
        output_directory: Path | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> dict[str, FetchedFile]:
        """Fetch the files that are the keys of `expected_hashes`, and return each with its actual SHA-256.

        An expected hash only helps to detect a corrupt cache: a file that matches the commit's listing is
        returned even if its hash is not the expected one.
        """
        if missing_paths := [path for path in expected_hashes if path not in self.files]:
            raise KcurError(f"{self} has no {', '.join(missing_paths)}. Check the commit id.")
        remaining_bytes = {path: self.files[path].size_bytes for path in expected_hashes}
        fetched_bytes, total_bytes = 0, sum(remaining_bytes.values())
        progress_lock, cancel_event = Lock(), Event()

        def report_progress(path: str, byte_count: int) -> None:
            nonlocal fetched_bytes
            if cancel_event.is_set():
                raise CancelledError
            with progress_lock:
                increment = min(byte_count, remaining_bytes[path])
                if byte_count and not increment:
                    return  # All bytes of this file have been reported.
                remaining_bytes[path] -= increment
                fetched_bytes += increment
                progress("Fetching kB", fetched_bytes // 1000, total_bytes // 1000)

        def fetch_file(path: str) -> FetchedFile:
            file = self._fetch_file(
                path, expected_hashes[path], output_directory, partial(report_progress, path)
            )
            report_progress(path, self.files[path].size_bytes)
            return file

        if len(expected_hashes) <= 1:
            return {path: fetch_file(path) for path in expected_hashes}
        with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as executor:
            try:
                return dict(zip(expected_hashes, executor.map(fetch_file, expected_hashes), strict=True))
            finally:
                cancel_event.set()  # After an error or Ctrl-C, do not wait for the other downloads.

    def _fetch_file(
        self,
        path: str,
        expected_sha256: str | None,
        output_directory: Path | None,
        on_bytes_received: Callable[[int], None],
    ) -> FetchedFile:
        """Return one verified file. If the first copy fails verification, download the file again."""
        self._check_relative_path(path)
        remote_file = self.files[path]
        for force_download in (False, True):
            cached_path = None if force_download else self._find_cached_file(path)
            cached_path = cached_path or self._download_to_cache(path, force_download, on_bytes_received)
            if cached_path is None:
                continue
            # Hashing the copy verifies both the cached file and the copy operation.
            local_path = _copy_file(cached_path, output_directory / path) if output_directory else cached_path
            sha256 = hash_file(local_path)
            # A match by size alone does not rule out a corrupt cache, so it needs a new download.
            is_conclusive = force_download or expected_sha256 is None or not remote_file.has_only_xet_hash
            if sha256 == expected_sha256 or (
                is_conclusive and remote_file.matches_local_file(local_path, sha256)
            ):
                return FetchedFile(local_path, sha256)
            cached_path.unlink(missing_ok=True)
        with suppress(OSError):  # An empty file makes the next run ignore every cached listing.
            write_file_atomically(self._listing_path, b"")
        raise UnavailableError(
            f"{path} does not match the listing of {self}, even after a new download. "
            "Check HF_ENDPOINT and any proxy, then run the command again."
        )

    def _check_relative_path(self, path: str) -> None:
        windows_path = PureWindowsPath(path)  # It treats both slashes and backslashes as separators.
        if windows_path.anchor or ".." in windows_path.parts:
            raise KcurError(f"{self} lists {path!r}, which points outside the repo. Use another commit.")

    def _find_cached_file(self, path: str) -> Path | None:
        cached_path = try_to_load_from_cache(self.repo_id, path, revision=self.commit, repo_type="dataset")
        # After a response for another commit, the cache resolves `self.commit` to that commit.
        if isinstance(cached_path, str) and self.commit in Path(cached_path).parts:
            return Path(cached_path)
        return None

    def _download_to_cache(
        self, path: str, force_download: bool, on_bytes_received: Callable[[int], None]
    ) -> Path | None:
        """Download a file and return its cached path, or None if the response was for another commit."""
        try:
            cached_path = self._client.download_file(
                self.commit, path, force_download=force_download, on_bytes_received=on_bytes_received
            )
        except UnavailableError as error:
            reason = f"The cached copy of {path} is corrupt." if force_download else f"{path} is not cached."
            raise UnavailableError(f"{reason} {error}") from None
        # `hf_hub_download` stores a file under the commit that the response names.
        return cached_path if self.commit in cached_path.parts else None

    def _read_legacy_listing(self) -> FileListing:
        """Return the listing that kcur 0.2.0 or earlier has cached, so that its cache still works offline."""
        for path in Path(constants.HF_HUB_CACHE).glob(f"datasets--*/kcur/{self.commit}.v1.json"):
            with suppress(OSError, msgspec.DecodeError):
                _, entries = msgspec.json.decode(path.read_bytes(), type=tuple[str, dict[str, _LegacyEntry]])
                return {
                    name: RemoteFile(entry.size, entry.oid, (entry.lfs or {}).get("oid"), entry.xet_hash)
                    for name, entry in entries.items()
                }
        return {}

    def _read_cached_repo_tree(self) -> FileListing:
        """Return the listing that `hf download` or `snapshot_download` has cached, if there is one."""
        try:
            files = huggingface_hub.get_cached_repo_tree(
                self.repo_id, repo_type="dataset", revision=self.commit
            )
        except CachedRepoTreeNotFoundError:
            return {}
        return {file.path: RemoteFile.from_repo_file(file) for file in files}

    def _request_listing(self) -> FileListing:
        # Fail early if the Hub is unreachable: `list_repo_tree` has no connect timeout and its own retries.
        self._client.get_revision_info(self.commit)
        files = self._client.list_files(self.commit)
        # An offline machine may share only HF_HUB_CACHE, so store a listing there too. It cannot replace
        # `_listing_path`: `get_cached_repo_tree` omits the SHA-256 of LFS files.
        if path := next((path for path in (MANIFEST_FILE, ".gitattributes") if path in files), None):
            with suppress(KcurError, OSError):
                self._client.cache_repo_tree(self.commit, path)
        return files


def get_assets_directory() -> Path:
    """Return this library's directory in the cache that `huggingface_hub` reserves for other libraries."""
    return Path(constants.HF_ASSETS_CACHE, "kernel-curriculum")


def _copy_file(source: Path, destination: Path) -> Path:
    """Copy the content instead of linking it, so that editing `destination` cannot corrupt the cache."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, destination)


def _create_unpinned_revision_error(repo_id: str, revision: str | None) -> KcurError:
    cause = f"The revision {revision!r} is not a full commit id" if revision else "No revision was given"
    cause += ", and only a full commit id always identifies the same files."
    revision = revision or DEFAULT_BRANCH
    try:
        commit = HubClient(repo_id, max_attempts=2).get_revision_info(revision).commit
    except KcurError as error:
        return KcurError(f"{cause} Copy one from the repo's history. Resolving {revision!r} failed: {error}")
    return KcurError(f"{cause} In {repo_id}, {revision} is now {commit}: use that commit id.")
