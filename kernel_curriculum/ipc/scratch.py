"""Measurement and removal of a scratch directory, in which untrusted code can create any tree."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

BLOCK_BYTES = 512
"""The unit of `st_blocks`."""


class DiskUsage(NamedTuple):
    """The allocated size and the number of the files and directories in a tree."""

    byte_count: int
    file_count: int


def measure_directory(directory: Path, max_file_count: int) -> DiskUsage:
    """Measure a tree that may be changing, and stop early once it has more than `max_file_count` entries.

    Raises:
        OSError: A subdirectory is unreadable, or its path is too long to open.
    """
    byte_count = file_count = 0
    pending_paths = [str(directory)]
    while pending_paths:
        path = pending_paths.pop()
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            continue
        try:
            # With a descriptor, the cost of `stat` does not depend on the depth.
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    if (file_count := file_count + 1) > max_file_count:
                        return DiskUsage(byte_count, file_count)
                    with suppress(FileNotFoundError):
                        byte_count += entry.stat(follow_symlinks=False).st_blocks * BLOCK_BYTES
                        if entry.is_dir(follow_symlinks=False):
                            pending_paths.append(f"{path}/{entry.name}")
        finally:
            os.close(descriptor)
    return DiskUsage(byte_count, file_count)


def remove_directory(directory: Path) -> None:
    """Delete a tree of any depth and with any permissions. This never raises an exception."""
    try:
        shutil.rmtree(directory)
    except (OSError, RecursionError):
        # These programs do not recurse, and they follow no symbolic link inside the tree.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            if directory.exists():
                with suppress(OSError):
                    subprocess.run([*command, directory], stderr=subprocess.DEVNULL)
