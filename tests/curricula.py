"""Helpers that create small curricula and inject failures into the commands that write them."""

import errno
import itertools
import json
import os
import shutil
import sys
import traceback
from functools import partial

import pytest

from kernel_curriculum import KcurError, add
from tests.support import REPOSITORY_ROOT, write_jsonl

CARD_YAML = """\
pretty_name: Test tasks
license: cc-by-4.0
sources:
  - title: Test source
    authors: Its authors
    url: https://example.org/tasks
    license: cc-by-4.0
    revision: null
changes: [Some were chosen.]
"""

_EXIT_COMPLETED, _EXIT_INJECTED_FAILURE, _EXIT_UNEXPECTED_ERROR = 0, 1, 2


def make_task_rows(count=3, prefix="t", **columns):
    return [
        {"_task_id": f"{prefix}{index}", "code": f"{prefix} = {index}\n", "ops": '["torch.abs"]', **columns}
        for index in range(count)
    ]


def create_curriculum(parent, card=CARD_YAML, **configs):
    """Create `parent/curriculum`. Each keyword argument is a config, given as rows or as JSONL bytes."""
    directory = parent / "curriculum"
    for name, rows in (configs or {"main": make_task_rows()}).items():
        add(write_input_file(parent, name, rows), directory)
    write_card(directory, card)
    return directory


def write_input_file(parent, name, rows):
    """Write rows or JSONL bytes to `parent/incoming/<name>.jsonl`, and return that path."""
    path = write_jsonl(parent / "incoming" / f"{name}.jsonl", [] if isinstance(rows, bytes) else rows)
    if isinstance(rows, bytes):
        path.write_bytes(rows)
    return path


def copy_starter_curriculum(parent):
    directory = parent / "starter"
    for subdirectory in ("original", "dataset_card"):
        shutil.copytree(REPOSITORY_ROOT / subdirectory, directory / subdirectory)
    shutil.copy(REPOSITORY_ROOT / "manifest.json", directory)
    return directory


def write_card(directory, text):
    (directory / "dataset_card/card.yaml").write_bytes(text.encode())


def edit_manifest(directory, edit):
    """Call `edit` to modify the parsed manifest in place, and write the result back."""
    path = directory / "manifest.json"
    document = json.loads(path.read_bytes())
    edit(document)
    path.write_text(json.dumps(document))


def read_directory_files(directory):
    """Return the bytes of every file under `directory`, keyed by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def capture_error(function, *args, **kwargs):
    """Call `function`, and return the `KcurError` that it must raise."""
    with pytest.raises(KcurError) as exception_info:
        function(*args, **kwargs)
    return exception_info.value


def iter_write_failures(action, failure):
    """Yield functions that run `action` in a child process and fail its first, second, third... write.

    `failure` is "kill" to terminate the process, or "full" to raise ENOSPC. The iterator is infinite. A
    function returns False if `action` completed before it reached the write that would have failed.
    """
    return (partial(_run_with_write_failure, action, failure, index) for index in itertools.count())


def _run_with_write_failure(action, failure, failing_write_index):
    if child_pid := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert exit_code in (_EXIT_COMPLETED, _EXIT_INJECTED_FAILURE), (
            "the write failure caused another error"
        )
        return exit_code == _EXIT_INJECTED_FAILURE
    write_indices = itertools.count()

    def inject_failure(event, args):
        opens_for_writing = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if opens_for_writing or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "ctypes.dlsym"):
            write_index = next(write_indices)
            if write_index == failing_write_index and failure == "kill":
                os._exit(_EXIT_INJECTED_FAILURE)
            if write_index >= failing_write_index and event in ("open", "os.mkdir", "os.rename"):
                raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(inject_failure)
    try:
        action()
        os._exit(_EXIT_INJECTED_FAILURE if next(write_indices) > failing_write_index else _EXIT_COMPLETED)
    except OSError as error:
        os._exit(_EXIT_INJECTED_FAILURE if error.errno == errno.ENOSPC else _EXIT_UNEXPECTED_ERROR)
    except BaseException:
        traceback.print_exc()
        os._exit(_EXIT_UNEXPECTED_ERROR)
