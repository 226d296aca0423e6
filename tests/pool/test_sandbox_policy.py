from kernel_curriculum.pool.sandbox_policy import get_readable_paths


def test_get_readable_paths_excludes_working_directory_inside_library_directory(tmp_path, monkeypatch):
    for name in ("project", "library", "library-1.dist-info"):
        (tmp_path / name).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path / "project")
    readable_paths = get_readable_paths()
    assert str(tmp_path / "library") in readable_paths
    assert not any((tmp_path / "project").is_relative_to(path) for path in readable_paths)
