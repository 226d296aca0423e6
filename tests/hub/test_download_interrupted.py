"""Kills `download`, or simulates a full disk, at each of its writes, including those to the cache."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest

import kernel_curriculum as kc
from tests.curricula import read_directory_files
from tests.hub.releases import REPO_ID, make_kernel_rlm_files, make_tasks
from tests.support import KCUR_COMMAND

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]

RELEASE_FILES = make_kernel_rlm_files(easy=make_tasks(1, 2))
WRITE_EVENTS = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.chmod"}
NOT_INTERRUPTED, FAILED, RECOVERED, CRASHED = range(4)


def run_with_write_failure(action, write_index, failure):
    """Run `action` in a child process in which write number `write_index` fails. Return the exit code."""
    if child_pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    write_counter, exit_code = itertools.count(), CRASHED

    def handle_audit_event(event, args):
        opens_to_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (event in WRITE_EVENTS or opens_to_write) and next(write_counter) == write_index:
            if failure == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        sys.addaudithook(handle_audit_event)
        action()
        exit_code = NOT_INTERRUPTED if next(write_counter) <= write_index else RECOVERED
    except OSError as error:
        exit_code = FAILED if error.errno == errno.ENOSPC else CRASHED
    finally:
        os._exit(exit_code)


@pytest.mark.parametrize("failure", ["killed", "disk full"])
@pytest.mark.parametrize("scenario", ["config", "release", "release into nonempty directory"])
def test_interrupted_download_leaves_consistent_resumable_state(hub, tmp_path, scenario, failure):
    commit, work_directory = hub.create_commit(REPO_ID, RELEASE_FILES), tmp_path / "work"
    config = "easy" if scenario == "config" else None
    old_files = {"out/existing.txt": b"existing"} if "nonempty" in scenario else {}
    new_files = (
        {"out": RELEASE_FILES["original/easy.jsonl"]}
        if config
        else old_files | {f"out/{path}": content for path, content in RELEASE_FILES.items()}
    )

    def run_download():
        kc.download(REPO_ID, revision=commit, config=config, output=work_directory / "out")

    run_download()
    for write_index in itertools.count():
        shutil.rmtree(work_directory)
        (work_directory / "out" if old_files else work_directory).mkdir(parents=True)
        for path, content in old_files.items():
            (work_directory / path).write_bytes(content)
        if config:  # All scenarios populate the cache in the same way.
            hub.clear_cache()
        exit_code = run_with_write_failure(run_download, write_index, failure)
        assert exit_code in (
            (NOT_INTERRUPTED, -signal.SIGKILL)
            if failure == "killed"
            else (NOT_INTERRUPTED, FAILED, RECOVERED)
        )
        actual_files = {
            path: content
            for path, content in read_directory_files(work_directory).items()
            if ".kcur-partial-" not in path
        }
        # A nonempty directory cannot change atomically. It gains complete files, with the manifest last.
        is_partially_written = (
            old_files
            and old_files.items() <= actual_files.items() <= new_files.items()
            and "out/manifest.json" not in actual_files
        )
        assert actual_files == new_files or (
            exit_code not in (NOT_INTERRUPTED, RECOVERED)
            and (actual_files == old_files or is_partially_written)
        ), write_index
        run_download()
        assert read_directory_files(work_directory) == new_files, write_index
        if exit_code == NOT_INTERRUPTED:
            break
    assert write_index > 10


@pytest.mark.parametrize("is_cached", [False, True])
def test_download_writes_nothing_when_disk_fills_during_file(hub, tmp_path, is_cached):
    release = make_kernel_rlm_files(easy=make_tasks(*range(500)))
    commit = hub.create_commit(REPO_ID, release)
    if is_cached:
        kc.download(REPO_ID, revision=commit, output=tmp_path / "first")
    arguments = [
        "download",
        "--repo-id",
        REPO_ID,
        "--revision",
        commit,
        "--output",
        tmp_path / "work" / "out",
    ]
    process = subprocess.run(
        ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", *KCUR_COMMAND, *arguments], capture_output=True
    )
    assert (process.returncode, read_directory_files(tmp_path / "work")) == (3, {}), process.stderr
    kc.download(REPO_ID, revision=commit, output=tmp_path / "work" / "out")
    assert read_directory_files(tmp_path / "work" / "out") == release
