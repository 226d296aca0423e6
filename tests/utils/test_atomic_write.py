import os

from kernel_curriculum.utils.atomic_write import create_sibling_temp_directory, write_file_atomically


def test_write_file_atomically_keeps_temp_directory_of_live_process(tmp_path):
    with create_sibling_temp_directory(tmp_path / "file") as temp_directory:
        write_file_atomically(tmp_path / "file", b"data")
        assert temp_directory.is_dir()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"data"}


def test_write_file_atomically_removes_temp_directory_of_other_host_only_when_old(tmp_path):
    (temp_directory := tmp_path / ".file.kcur-partial-0").mkdir()
    (lock_path := tmp_path / ".file.kcur-partial-0.lock").write_text("1\nanother-host\n")
    write_file_atomically(tmp_path / "file", b"data")
    assert temp_directory.is_dir()
    os.utime(lock_path, (0, 0))
    write_file_atomically(tmp_path / "file", b"data")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]
