"""Atomic updates of multiple files in a curriculum, and reads that see no partial update.

The new files are written to a staging directory. Renaming that directory to `PENDING_DIRECTORY` commits
the transaction, and the files are then moved to their destinations. If the process is killed after the
commit, the next process that opens the curriculum moves the remaining files.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

from ..errors import KcurError, UnavailableError
from ..utils.atomic_write import create_sibling_temp_directory, fsync_file
from ..utils.files import resolve_safe_path
from ..utils.locks import lock_file
from .layout import CARD_FILE, GITATTRIBUTES_FILE, LOCK_FILE, MANIFEST_FILE, PENDING_DIRECTORY, RECORDS_FILE

_COMMIT_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.01
_T = TypeVar("_T")


@contextmanager
def lock_curriculum(directory: Path) -> Iterator[Callable[[], None]]:
    """Lock `directory` with `lock_file`, and complete an interrupted transaction if it has one."""
    with lock_file(directory / LOCK_FILE) as check_ownership:
        _apply_pending_files(directory)
        yield check_ownership


@contextmanager
def open_transaction(directory: Path) -> Iterator[Path]:
    """Lock the curriculum in `directory`, and yield an empty staging directory with the same layout.

    If the block raises no exception, the files in the staging directory replace those of the curriculum.
    """
    with lock_curriculum(directory) as check_ownership:
        with create_sibling_temp_directory(directory / PENDING_DIRECTORY) as temp_directory:
            staging_directory = temp_directory / "new"
            for relative_path in (GITATTRIBUTES_FILE, CARD_FILE):
                (staging_directory / relative_path).parent.mkdir(parents=True)
            yield staging_directory
            for relative_path in _list_staged_files(staging_directory):
                fsync_file(staging_directory / relative_path)
                # Any error that would prevent a move must be raised before the commit.
                resolve_safe_path(directory, relative_path).parent.mkdir(exist_ok=True)
            check_ownership()
            staging_directory.rename(directory / PENDING_DIRECTORY)
        _apply_pending_files(directory)


def recover_transaction(directory: Path) -> None:
    """Return once `directory` has no committed transaction whose files are only partly moved."""
    deadline = time.monotonic() + _COMMIT_TIMEOUT_SECONDS
    while (directory / PENDING_DIRECTORY).exists():
        if os.access(directory, os.W_OK):
            with lock_curriculum(directory):
                return
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"A change to {directory} was interrupted, and the directory is read-only. "
                "To complete the change, run `kcur validate` on it with write access."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)


def read_consistently(directory: Path, read: Callable[[], _T]) -> _T:
    """Return the result of `read`, from a call during which no transaction changed the curriculum.

    The first call takes no lock. If it overlaps a transaction, its result or error is discarded, and `read`
    is called again with the lock held, unless `directory` is read-only.

    Args:
        directory: The curriculum's directory. It does not have to exist.
        read: A function that reads the manifest and any other files. It must not open a transaction.
    """
    is_locked = False
    while True:
        with lock_curriculum(directory) if is_locked else nullcontext():
            version = _get_manifest_version(directory)
            try:
                result = read()
            except KcurError:
                if _get_manifest_version(directory) == version:
                    raise
            else:
                if _get_manifest_version(directory) == version:
                    return result
        is_locked = os.access(directory, os.W_OK)


def _get_manifest_version(directory: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever the manifest is replaced, or None if there is no manifest."""
    recover_transaction(directory)
    try:
        status = (directory / MANIFEST_FILE).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _list_staged_files(staging_directory: Path) -> list[str]:
    """Return the relative paths of the staged files, with the manifest last."""
    jsonl_paths = [f"original/{path.name}" for path in sorted(staging_directory.glob("original/*.jsonl"))]
    return [
        relative_path
        for relative_path in (*jsonl_paths, GITATTRIBUTES_FILE, CARD_FILE, RECORDS_FILE, MANIFEST_FILE)
        if (staging_directory / relative_path).exists()
    ]


def _apply_pending_files(directory: Path) -> None:
    pending_directory = directory / PENDING_DIRECTORY
    if not pending_directory.exists():
        return
    if pending_directory.is_symlink() or any(path.is_symlink() for path in pending_directory.rglob("*")):
        raise KcurError(f"{pending_directory} contains a symlink, so kcur did not write it. Delete it.")
    for relative_path in _list_staged_files(pending_directory):
        (pending_directory / relative_path).replace(resolve_safe_path(directory, relative_path))
    for empty_directory in [*pending_directory.iterdir(), pending_directory]:
        empty_directory.rmdir()
