"""The check that a command runs on its output path before it starts its work."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import UsageError
from .layout import MANIFEST_FILE, is_reserved_path

_SIGNATURE_SEARCH_BYTES = 4096
_HINT = "Pass another path to -o."


def check_output_path(
    output: str | Path,
    *,
    inputs: Iterable[object] = (),
    signature: bytes | None = None,
    allowed_name: str | None = None,
) -> None:
    """Check that writing to `output` can neither destroy a file nor corrupt a curriculum.

    Args:
        output: The file or directory that the command will write.
        inputs: The command's inputs. Those that are not local paths are ignored.
        signature: A regular expression that occurs in the first 4 KiB of every file that the command writes.
            An existing file is replaced only if it matches or is empty. With None, the caller is responsible
            for the contents of an existing path.
        allowed_name: The one file of a curriculum that the command may write.

    Raises:
        UsageError: `output` is an input, belongs to a curriculum, cannot be created, or is an existing file
            that the command did not write.
    """
    path = Path(os.path.realpath(output))
    input_paths = [Path(each) for each in inputs if isinstance(each, str | os.PathLike)]
    if path.exists() and any(each.exists() and each.samefile(path) for each in input_paths):
        raise UsageError(f"The output {output} is one of the inputs. {_HINT}")
    for directory in path.parents:
        relative_path = path.relative_to(directory).as_posix()
        is_reserved = relative_path != allowed_name and is_reserved_path(relative_path)
        if is_reserved and (directory / MANIFEST_FILE).exists():
            raise UsageError(f"The output {output} is part of the curriculum in {directory}. {_HINT}")
    if not path.exists():
        parent = next(directory for directory in path.parents if directory.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise UsageError(f"Cannot create {output}, because {parent} is not a writable directory. {_HINT}")
    elif signature is not None:
        if not path.is_file():
            raise UsageError(f"The output {output} is not a regular file. {_HINT}")
        with path.open("rb") as file:
            header = file.read(_SIGNATURE_SEARCH_BYTES)
        if header and not re.search(signature, header):
            raise UsageError(
                f"The output {output} exists, and this command did not write it. "
                "Delete it, or pass another path to -o."
            )
