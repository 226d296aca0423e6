"""Calls `HfApi` for one dataset repo, with timeouts, retries and error translation."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cached_property, partial
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx, tqdm, validate_repo_id  # type: ignore[attr-defined]
from msgspec import Struct

from ..errors import KcurError, UnavailableError, UsageError
from ..version import __version__
from .errors import (
    InvalidResponseError,
    TransientError,
    create_gated_error,
    get_redacted_endpoint,
    redact_credentials,
    split_endpoint,
    translate_error,
)

if TYPE_CHECKING:
    from huggingface_hub.hf_api import HfApi, RepoFile

MAX_ATTEMPTS = 5
REQUEST_TIMEOUT_SECONDS = 75
"""For a call that sends one request. The Hub's own time limit for a commit is 60 s."""
MULTI_REQUEST_TIMEOUT_SECONDS = 600
"""For a call in which `huggingface_hub` paginates or retries, and may wait 5 minutes for a rate limit."""

# Short, because `get_revision_info` is the first request of a command and detects an unreachable Hub.
_INFO_TIMEOUT_SECONDS = 15
# Shorter than the backoff of the calls that `huggingface_hub` retries itself, so retries do not multiply.
_RETRY_WINDOW_SECONDS = 20
_CHUNK_BYTES = 2**20
# KeyError and TypeError come from parsing a malformed response, and RuntimeError from a Xet transfer.
_LIBRARY_ERRORS = (httpx.HTTPError, httpx.InvalidURL, KeyError, OSError, RuntimeError, TypeError, ValueError)

_T = TypeVar("_T")


class RevisionInfo(Struct, frozen=True):
    commit: str
    is_private: bool
    is_empty: bool
    """The commit contains only `.gitattributes`, with which the Hub initializes every repo."""


class RemoteFile(Struct, frozen=True):
    """A file in a commit's listing. For an LFS file, `blob_id` is the git id of its pointer file."""

    size_bytes: int
    blob_id: str
    lfs_sha256: str | None
    xet_hash: str | None

    @classmethod
    def from_repo_file(cls, file: "RepoFile") -> Self:
        return cls(file.size, file.blob_id, file.lfs.sha256 if file.lfs else None, file.xet_hash)

    @property
    def has_only_xet_hash(self) -> bool:
        """The listing has no hash that can be computed locally, so a comparison requires a download."""
        return self.lfs_sha256 is None and self.xet_hash is not None

    @property
    def is_masked(self) -> bool:
        """A gated repo lists its hashes as asterisks until the user is granted access."""
        return any("*" in (value or "") for value in (self.blob_id, self.lfs_sha256, self.xet_hash))

    def matches_local_file(self, path: Path, sha256: str) -> bool:
        """Return whether this entry matches the file at `path`, whose SHA-256 is `sha256`.

        If `has_only_xet_hash` is true, only the sizes are compared.
        """
        if self.size_bytes != path.stat().st_size:
            return False
        if self.lfs_sha256 is not None:
            return self.lfs_sha256 == sha256
        return self.has_only_xet_hash or self.blob_id in (
            self._compute_pointer_id(sha256),
            self._compute_blob_id(path, sha256),
        )

    def _compute_pointer_id(self, sha256: str) -> str:
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {self.size_bytes}\n"
        blob_hash = self._create_blob_hash(len(pointer))
        blob_hash.update(pointer.encode())
        return blob_hash.hexdigest()

    def _compute_blob_id(self, path: Path, expected_sha256: str) -> str | None:
        """Return the git id of the file at `path`, or None if it no longer has `expected_sha256`."""
        blob_hash, content_hash = self._create_blob_hash(self.size_bytes), hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                blob_hash.update(chunk)
                content_hash.update(chunk)
        return blob_hash.hexdigest() if content_hash.hexdigest() == expected_sha256 else None

    def _create_blob_hash(self, size_bytes: int) -> "hashlib._Hash":
        return hashlib.new("sha256" if len(self.blob_id) == 64 else "sha1", b"blob %d\0" % size_bytes)


FileListing = dict[str, RemoteFile]
"""The files of a commit, by path."""


class HubClient:
    """Read access to one dataset repo."""

    token: bool | None = None
    """The `token` argument of `HfApi`. With None, HF_HUB_DISABLE_IMPLICIT_TOKEN decides if one is sent."""

    def __init__(self, repo_id: str, *, max_attempts: int = MAX_ATTEMPTS) -> None:
        try:
            validate_repo_id(repo_id)
            is_valid = "/" in repo_id
        except HFValidationError:
            is_valid = False
        if not is_valid:
            raise UsageError(f"{repo_id!r} is not a valid repo id. Use OWNER/NAME, as in ada/kernel-tasks.")
        self.repo_id = repo_id
        self.namespace, self.repo_name = repo_id.split("/")
        self.max_attempts = max_attempts

    @cached_property
    def api(self) -> "HfApi":
        """Created on first use, because it is slow to import and a cached commit does not need it."""
        # The library logs the URL of a request that it retries, so a mirror's password goes in a header.
        endpoint, userinfo = split_endpoint()
        return huggingface_hub.HfApi(
            endpoint=endpoint,
            token=self.token,
            headers=_build_basic_auth_header(userinfo) if userinfo else None,
            library_name="kernel-curriculum",
            library_version=__version__,
        )

    def get_revision_info(self, revision: str) -> RevisionInfo:
        """Return the commit that `revision` currently resolves to, and the repo's visibility."""

        def request_info() -> RevisionInfo:
            # An undecodable command-line argument contains surrogates, which a URL cannot hold.
            encodable_revision = revision.encode(errors="replace").decode()
            info = self.api.dataset_info(
                self.repo_id, revision=encodable_revision, timeout=_INFO_TIMEOUT_SECONDS
            )
            if not info.sha:
                raise InvalidResponseError
            paths = [sibling.rfilename for sibling in info.siblings or []]
            return RevisionInfo(info.sha, bool(info.private), is_empty=paths == [".gitattributes"])

        return self.call_with_retry(request_info, timeout_seconds=None)

    def list_files(self, commit: str) -> FileListing:
        from huggingface_hub.hf_api import RepoFile

        def request_listing() -> FileListing:
            tree = self.api.list_repo_tree(self.repo_id, repo_type="dataset", revision=commit, recursive=True)
            return {
                entry.path: RemoteFile.from_repo_file(entry) for entry in tree if isinstance(entry, RepoFile)
            }

        files = self.call_with_retry(request_listing, timeout_seconds=MULTI_REQUEST_TIMEOUT_SECONDS)
        if any(file.is_masked for file in files.values()):
            raise create_gated_error(self.repo_id, 403 if huggingface_hub.get_token() else 401)
        return files

    def cache_repo_tree(self, commit: str, path: str) -> None:
        """Store the listing of `commit`, and the file at `path`, in the shared Hugging Face cache.

        Only `snapshot_download` stores a listing, and it logs a warning if it downloads no file.
        """
        download = partial(
            self.api.snapshot_download,
            self.repo_id,
            repo_type="dataset",
            revision=commit,
            allow_patterns=[path],
            tqdm_class=_create_tqdm_class(lambda byte_count: None),
        )
        self.call_with_retry(download, timeout_seconds=MULTI_REQUEST_TIMEOUT_SECONDS)

    def download_file(
        self,
        commit: str,
        path: str,
        *,
        cache_directory: str | None = None,
        force_download: bool = False,
        on_bytes_received: Callable[[int], None] = lambda byte_count: None,
    ) -> Path:
        """Download a file with `hf_hub_download`, and return its local path. The content is not verified.

        Args:
            commit: A full commit id.
            path: The file's path in the repo.
            cache_directory: The cache to download into. The default is the shared Hugging Face cache.
            force_download: Download the file even if it is cached.
            on_bytes_received: Called with the size of each received chunk.
        """
        download = partial(
            self.api.hf_hub_download,
            self.repo_id,
            path,
            repo_type="dataset",
            revision=commit,
            cache_dir=cache_directory,
            force_download=force_download,
            tqdm_class=_create_tqdm_class(on_bytes_received),
        )
        return Path(self.call_with_retry(download, timeout_seconds=None))

    def call_with_retry(
        self, function: Callable[[], _T], *, timeout_seconds: float | None = REQUEST_TIMEOUT_SECONDS
    ) -> _T:
        """Call an idempotent `function` as `call_without_retry` does, and retry after a `TransientError`."""
        deadline = time.monotonic() + _RETRY_WINDOW_SECONDS
        attempt = 0
        while True:
            attempt += 1
            try:
                return self.call_without_retry(function, timeout_seconds=timeout_seconds)
            except TransientError as error:
                if attempt >= self.max_attempts or time.monotonic() > deadline:
                    raise
                error.wait_before_retry(attempt)
                deadline += error.retry_after_seconds

    def call_without_retry(
        self, function: Callable[[], _T], *, timeout_seconds: float | None = REQUEST_TIMEOUT_SECONDS
    ) -> _T:
        """Call `function` once, and translate a `huggingface_hub` exception into a `KcurError`.

        Args:
            function: A call of `huggingface_hub`.
            timeout_seconds: The time limit for the entire call, or None if the call has its own timeout.
        """
        _check_session()
        translated_error: KcurError
        try:
            return function() if timeout_seconds is None else _call_with_timeout(function, timeout_seconds)
        except _LIBRARY_ERRORS as error:
            if isinstance(error, OSError) and error.errno:
                raise  # A file system error, not a Hub error.
            translated_error = translate_error(self.repo_id, error)
        # Raised outside the handler so that it has no `__context__`, which may quote the request's headers.
        raise translated_error


def _check_session() -> None:
    """Raise `UnavailableError` if the environment prevents `huggingface_hub` from creating its session."""
    try:
        huggingface_hub.get_session()
    except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:
        raise UnavailableError(
            f"Cannot set up a connection to the Hub ({redact_credentials(error)}). "
            "Check SSL_CERT_FILE and the proxy variables, such as HTTPS_PROXY."
        ) from None


def _call_with_timeout(function: Callable[[], _T], timeout_seconds: float) -> _T:
    """Run `function` in a thread, and raise `TransientError` if it has not returned in `timeout_seconds`.

    Most `HfApi` methods have no timeout and accept none. The thread cannot be cancelled, so its request may
    still succeed. It is a daemon thread, because the interpreter waits for an executor's threads at exit.
    """
    future: Future[_T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    if not wait([future], timeout_seconds).done:
        raise TransientError(
            f"The Hub at {get_redacted_endpoint()} did not respond within {timeout_seconds:.0f} s. "
            "Check the network, then run the command again."
        )
    return future.result()


def _build_basic_auth_header(userinfo: str) -> dict[str, str]:
    username, _, password = userinfo.partition(":")
    return {"authorization": "Basic " + b64encode(unquote(f"{username}:{password}").encode()).decode()}


def _create_tqdm_class(on_bytes_received: Callable[[int], None]) -> type[tqdm]:
    """Return a progress bar class that prints nothing and forwards each update to `on_bytes_received`."""

    class CallbackTqdm(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            on_bytes_received(int(n or 0))

        # Without these two methods, a Xet download prints a second bar for its network bytes.
        def update_transfer(self, n: float | None = 1) -> None: ...
        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None: ...

    return CallbackTqdm
