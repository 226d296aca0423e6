import os
import shutil
import subprocess
import sys

import pytest

from kernel_curriculum import UnavailableError, add, select, validate
from kernel_curriculum.curriculum import transaction
from kernel_curriculum.curriculum.layout import LOCK_FILE
from kernel_curriculum.curriculum.manifest import is_curriculum
from kernel_curriculum.curriculum.reader import open_curriculum
from kernel_curriculum.curriculum.transaction import open_transaction
from kernel_curriculum.curriculum.validate import create_scanner
from kernel_curriculum.findings.record_store import encode_records, read_records
from tests.curricula import (
    capture_error,
    create_curriculum,
    iter_write_failures,
    make_task_rows,
    read_directory_files,
    write_input_file,
)
from tests.support import REPOSITORY_ROOT, make_record

ADD_WITHOUT_FLOCK = """
import errno, fcntl, os, sys
from pathlib import Path
from kernel_curriculum import add

def reject_flock(*args):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = reject_flock
del os.O_DIRECTORY  # As on Windows.
print(flush=True)
input()
for path in sys.argv[2:]:
    add(path, sys.argv[1])
"""


def replace_main_config(directory, row_count):
    add(write_input_file(directory.parent, "main", make_task_rows(row_count)), directory, replace=True)


def test_add_keeps_all_configs_of_concurrent_processes_without_flock(tmp_path):
    files = [write_input_file(tmp_path, f"c{index}", make_task_rows()) for index in range(12)]
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", ADD_WITHOUT_FLOCK, tmp_path / "new", *files[index::2]],
            cwd=REPOSITORY_ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        for index in range(2)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert [process.wait() for process in processes] == [0, 0]
    assert len(validate(tmp_path / "new").configs) == len(files)


def test_open_transaction_changes_nothing_after_losing_lock(tmp_path):
    directory = create_curriculum(tmp_path)
    expected_files = read_directory_files(directory)
    with pytest.raises(UnavailableError, match="took over"), open_transaction(directory) as staging_directory:
        (staging_directory / "manifest.json").write_text("{}")
        (directory / LOCK_FILE).unlink()
    assert read_directory_files(directory) == expected_files


@pytest.mark.parametrize("is_writable", [True, False])
def test_validate_reports_no_mismatch_during_concurrent_write(tmp_path, monkeypatch, is_writable):
    directory = create_curriculum(tmp_path, first=make_task_rows(), main=make_task_rows())
    pending_row_counts = [5]
    monkeypatch.setattr(os, "access", lambda *args: is_writable)

    def create_scanner_after_write(*args):
        if pending_row_counts:
            replace_main_config(directory, pending_row_counts.pop())
        return create_scanner(*args)

    monkeypatch.setattr("kernel_curriculum.curriculum.validate.create_scanner", create_scanner_after_write)
    result = validate(directory)
    assert (result.problems, [config.rows for config in result.configs]) == ([], [3, 5])


def test_read_tasks_names_concurrent_write_as_cause(tmp_path):
    curriculum = open_curriculum(create_curriculum(tmp_path))
    replace_main_config(curriculum.directory, 5)
    assert "Another command changed" in str(capture_error(curriculum.read_tasks, "main"))


def test_validate_writes_nothing(tmp_path):
    directory = create_curriculum(tmp_path)
    os.utime(directory, ns=(0, 0))
    assert validate(directory).ok
    assert directory.stat().st_mtime_ns == 0


def test_validate_explains_interrupted_transaction_in_read_only_directory(tmp_path, monkeypatch):
    directory = create_curriculum(tmp_path)
    (directory / ".kcur-pending").mkdir()
    monkeypatch.setattr(os, "access", lambda *args: False)
    monkeypatch.setattr(transaction, "_COMMIT_TIMEOUT_SECONDS", 0)
    assert "with write access" in str(capture_error(validate, directory))


def test_select_writes_config_and_records_together_when_killed(tmp_path):
    rows, directory = make_task_rows(), tmp_path / "new"
    source, records_path = write_input_file(tmp_path, "source", rows), tmp_path / "records.jsonl"
    records_path.write_bytes(encode_records(make_record(row["_task_id"], row["code"]) for row in rows))

    def select_tasks():
        select(source, "main", folder=directory, verified=records_path)

    select_tasks()
    observed_states = set()
    for run_with_failure in iter_write_failures(select_tasks, "kill"):
        shutil.rmtree(directory, ignore_errors=True)
        if not run_with_failure():
            break
        observed_states.add((is_curriculum(directory), len(read_records(directory / "verification.jsonl"))))
    assert observed_states == {(False, 0), (True, len(rows))}
