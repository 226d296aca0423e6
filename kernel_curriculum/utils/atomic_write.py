"""Atomic replacement of files and directories."""

import glob
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MAX_TEMP_DIRECTORY_AGE_SECONDS = 24 * 3600


@contextmanager
def create_sibling_temp_directory(destination: Path) -> Iterator[Path]:
    """Yield a temporary directory next to `destination`, from which a rename to it is atomic.

    A lock file identifies the process that owns the directory, until both are deleted after the block.
    """
    from filelock import SoftFileLock  # Slow to import, and read-only commands do not need it.

    destination.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_temp_directories(destination)
    temp_directory = destination.with_name(_get_temp_prefix(destination) + os.urandom(8).hex())
    with SoftFileLock(f"{temp_directory}.lock"):
        try:
            temp_directory.mkdir()
            yield temp_directory
        finally:
            shutil.rmtree(temp_directory, ignore_errors=True)


def remove_stale_temp_directories(destination: Path) -> None:
    """Delete the temporary directories that killed processes left for `destination`."""
    for path in list(destination.parent.glob(f"{glob.escape(_get_temp_prefix(destination))}*")):
        from filelock import SoftFileLock

        temp_directory = path.with_name(path.name.removesuffix(".lock"))
        lock = SoftFileLock(f"{temp_directory}.lock", blocking=False)
        # An OSError means that the owner is alive, has just deleted the directory, or is another user.
        with suppress(OSError):
            # Whether a process on another host is alive can only be inferred from the age of its files.
            if time.time() - path.lstat().st_mtime > _MAX_TEMP_DIRECTORY_AGE_SECONDS:
                lock.break_lock()
            with lock:
                shutil.rmtree(temp_directory)


def _get_temp_prefix(destination: Path) -> str:
    return f".{destination.name.lstrip('.')[:40]}.kcur-partial-"


def fsync_file(path: Path) -> None:
    """Flush a file to disk, so that a later rename cannot become durable before the file's contents."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def stage_file(destination: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `destination` if the block raises no exception."""
    with create_sibling_temp_directory(destination) as temp_directory:
        staged_path = temp_directory / destination.name
        yield staged_path
        fsync_file(staged_path)
        staged_path.replace(destination)


def write_file_atomically(destination: Path, data: bytes) -> None:
    with stage_file(destination) as staged_path:
        staged_path.write_bytes(data)


@contextmanager
def stage_directory(destination: Path) -> Iterator[Path]:
    """Yield an empty directory to fill. It replaces `destination` if the block raises no exception.

    All previous contents of `destination` are deleted.
    """
    destination = destination.resolve()
    with create_sibling_temp_directory(destination) as temp_directory:
        staging_directory = temp_directory / "new"
        staging_directory.mkdir()
        yield staging_directory
        if not destination.exists():
            staging_directory.rename(destination)
        elif not _exchange_directories(staging_directory, destination):
            backup_directory = destination.rename(temp_directory / "old")
            try:
                staging_directory.rename(destination)
            except BaseException:
                backup_directory.rename(destination)
                raise


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically with `renameat2`, which `os` does not expose.

    Returns:
        False if the platform or the file system, such as NFS, does not support the exchange.
    """
    if sys.platform != "linux":
        return False
    import ctypes

    at_fdcwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return not renameat2(at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange)
