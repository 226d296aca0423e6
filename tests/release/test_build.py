import json
import resource
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from kernel_curriculum import add, build, patch, validate
from kernel_curriculum.curriculum.manifest import read_manifest
from kernel_curriculum.release.release_checks import validate_release
from kernel_curriculum.utils import atomic_write
from tests.curricula import (
    capture_error,
    copy_starter_curriculum,
    create_curriculum,
    edit_manifest,
    iter_write_failures,
    make_task_rows,
    read_directory_files,
    write_input_file,
)
from tests.support import KCUR_COMMAND, run_kcur


def build_release_files(curriculum, output=None):
    return read_directory_files(build(curriculum, output).output)


def test_build_writes_identical_bytes_from_cli_library_or_release(tmp_path):
    curriculum, release = copy_starter_curriculum(tmp_path), tmp_path / "out"
    process = run_kcur("build", "--source-dir", curriculum, "--output-dir", release, "--json")
    result = json.loads(process.stdout)
    assert result["output"] == str(release)
    assert sum(config["rows"] for config in result["configs"]) == 34
    files = read_directory_files(release)
    assert files == build_release_files(curriculum) == build_release_files(release, tmp_path / "rebuilt")
    assert files.keys() == validate_release(release).files.keys()
    assert not any(str(tmp_path).encode() in data for data in files.values())
    assert b"model-written" in files["README.md"]


def test_build_preserves_hashes_and_attribution_of_kernel_rlm_release(tmp_path, test_data):
    original_release = test_data / "v1_release"
    release = build(original_release, tmp_path / "out").output
    expected_manifest = validate_release(original_release).manifest.strip_build_outputs()
    assert read_manifest(release).strip_build_outputs() == expected_manifest
    assert json.loads((release / "manifest.json").read_bytes())["upstream_revision"] is None
    for entry in read_manifest(release).configs.values():
        expected_table = pq.read_table(original_release / entry.parquet_path)
        assert pq.read_table(release / entry.parquet_path).equals(expected_table)
    readme = (release / "README.md").read_text()
    assert "CUDA-Agent-Ops-6K), by BytedTsinghua-SIA, under [cc-by-4.0]" in readme
    assert "`lvl1_seed42` and `lvl1_seed42_easy_first` are reorderings" in readme
    assert build_release_files(release, tmp_path / "rebuilt") == read_directory_files(release)


def test_build_does_not_import_torch_pandas_or_hub_clients(tmp_path):
    script = "import sys, kernel_curriculum as k; k.build(sys.argv[1]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, create_curriculum(tmp_path)], text=True)
    assert not {"torch", "pandas", "datasets", "huggingface_hub"} & set(output.split())


@pytest.mark.parametrize("can_exchange", [True, False])
def test_build_removes_files_of_previous_release(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic_write, "_exchange_directories", lambda first, second: False)
    curriculum = create_curriculum(tmp_path, main=make_task_rows(), removed=make_task_rows())
    build(curriculum)
    edit_manifest(curriculum, lambda manifest: manifest["configs"].pop("removed"))
    assert build_release_files(curriculum) == build_release_files(curriculum, tmp_path / "new")


@pytest.mark.parametrize(
    "relative_path", ["notes.txt", "data/main/user.parquet", ".git/HEAD", "README.md", "original/main.jsonl"]
)
def test_build_rejects_output_with_added_or_modified_file(tmp_path, relative_path):
    curriculum = create_curriculum(tmp_path)
    release = build(curriculum).output
    (release / relative_path).parent.mkdir(exist_ok=True)
    (release / relative_path).write_text("user data")
    expected_files = read_directory_files(release)
    assert relative_path.startswith(capture_error(build, curriculum).problems[0].file)
    assert read_directory_files(release) == expected_files


def test_build_rejects_output_that_is_curriculum_or_file(tmp_path):
    curriculum, other_curriculum = create_curriculum(tmp_path), create_curriculum(tmp_path / "other")
    expected_files = read_directory_files(tmp_path)
    outputs = (curriculum, tmp_path, other_curriculum, curriculum / "original", curriculum / "manifest.json")
    for output in outputs:
        assert "-o" in str(capture_error(build, curriculum, output))
    assert read_directory_files(tmp_path) == expected_files


@pytest.mark.parametrize("relative_path", ["verification.jsonl", "original/new.jsonl", ".kcur-pending"])
def test_build_rejects_output_at_reserved_path_of_curriculum(tmp_path, relative_path):
    curriculum = create_curriculum(tmp_path)
    assert "part of the curriculum" in str(capture_error(build, curriculum, curriculum / relative_path))
    assert not (curriculum / relative_path).exists()


def test_build_writes_new_version_when_patch_overlaps_it(tmp_path):
    large_rows = make_task_rows(padding="x" * 2**19)  # A file under 1 MiB reports no progress.
    curriculum = create_curriculum(tmp_path, first=large_rows, second=make_task_rows())
    pending_task_ids = ["t1"]

    def drop_task_once(*_):
        if pending_task_ids:
            patch(pending_task_ids.pop(), drop=True, reason="It is wrong.", folder=curriculum)

    result = build(curriculum, progress=drop_task_once)
    assert [config.rows for config in result.configs] == [2, 2]
    assert read_directory_files(result.output) == build_release_files(curriculum, tmp_path / "expected")


def test_release_becomes_curriculum_after_add(tmp_path):
    curriculum = create_curriculum(tmp_path)
    release = build(curriculum).output
    add(write_input_file(tmp_path, "more", make_task_rows()), release)
    assert validate(release).ok
    assert "kcur build" in str(capture_error(validate_release, release))
    capture_error(build, curriculum)


@pytest.mark.parametrize("failure", ["kill", "full"])
def test_build_leaves_old_or_new_release_when_write_fails(tmp_path, failure):
    curriculum = create_curriculum(tmp_path)
    old_files = build_release_files(curriculum, tmp_path / "old")
    add(write_input_file(tmp_path, "main", make_task_rows(5)), curriculum, replace=True)
    release = build(curriculum).output
    new_files = read_directory_files(release)
    observed_versions = set()
    for run_failing_build in iter_write_failures(lambda: build(curriculum), failure):
        shutil.rmtree(release)
        shutil.copytree(tmp_path / "old", release)
        if not run_failing_build():
            break
        observed_versions.add([old_files, new_files].index(read_directory_files(release)))
        assert build_release_files(curriculum) == new_files
        assert not list(curriculum.glob(".*"))
    assert observed_versions == {0, 1}


@pytest.mark.parametrize("max_file_bytes", [100, 600], ids=["jsonl", "parquet"])
def test_build_exits_3_when_disk_fills_during_write(tmp_path, max_file_bytes):
    curriculum = create_curriculum(tmp_path)
    build(curriculum)
    expected_files = read_directory_files(curriculum)
    process = subprocess.run(
        [*KCUR_COMMAND, "build", curriculum, "--json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)),
        capture_output=True,
        text=True,
    )
    assert (process.returncode, json.loads(process.stdout)["ok"]) == (3, False)
    assert "Traceback" not in process.stderr
    assert read_directory_files(curriculum) == expected_files
