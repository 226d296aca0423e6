import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel_curriculum import UnavailableError
from kernel_curriculum.utils import locks
from kernel_curriculum.utils.locks import lock_file

LOCK_FILE = "lock"


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(locks, "_ATTEMPT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "_MAX_ATTEMPTS", 4)


def acquire_and_release(directory):
    with lock_file(directory / LOCK_FILE) as check_ownership:
        check_ownership()
    assert list(directory.iterdir()) == []


def test_lock_file_excludes_second_holder_until_released(tmp_path, caplog):
    with (
        lock_file(tmp_path / LOCK_FILE),
        ThreadPoolExecutor() as executor,
        pytest.raises(UnavailableError, match="was not released"),
    ):
        executor.submit(acquire_and_release, tmp_path).result()
    assert "Waiting for another kcur process" in caplog.text
    acquire_and_release(tmp_path)


def test_lock_file_takes_over_expired_lease_of_other_host(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.1)
    monkeypatch.setattr(locks, "_MAX_ATTEMPTS", 100)
    with lock_file(tmp_path / LOCK_FILE):
        contents = (tmp_path / LOCK_FILE).read_text()
    (tmp_path / LOCK_FILE).write_text(contents.replace("host=", "host=another-"))
    acquire_and_release(tmp_path)


def test_lock_file_takes_over_empty_lock_file(tmp_path):
    (tmp_path / LOCK_FILE).touch()
    os.utime(tmp_path / LOCK_FILE, (0, 0))
    acquire_and_release(tmp_path)
