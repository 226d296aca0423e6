import codecs
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel_curriculum import add, build, validate
from kernel_curriculum.curriculum.manifest import is_curriculum, read_manifest
from kernel_curriculum.curriculum.writer import ConfigUpdate, write_configs
from tests.curricula import (
    CARD_YAML,
    capture_error,
    create_curriculum,
    edit_manifest,
    iter_write_failures,
    make_task_rows,
    read_directory_files,
    write_input_file,
)
from tests.support import run_kcur


def test_add_creates_curriculum_with_unchanged_bytes(tmp_path):
    data = codecs.BOM_UTF8 + b'{"_task_id":"a",  "code":"x"}\r\n\r\n{"code":"y","_task_id":"b"}'
    process = run_kcur("add", write_input_file(tmp_path, "custom", data), "--dir", tmp_path / "new", "--json")
    [config] = json.loads(process.stdout)["configs"]
    assert (config["name"], config["rows"], config["outcome"]) == ("custom", 2, "added")
    files = read_directory_files(tmp_path / "new")
    assert files.pop("original/custom.jsonl") == data
    assert set(files) == {"manifest.json", "dataset_card/card.yaml", "original/.gitattributes"}
    assert validate(tmp_path / "new").ok
    assert "lacks its title, authors, license" in str(capture_error(build, tmp_path / "new"))


def test_add_overwrites_config_only_with_replace(tmp_path):
    directory = create_curriculum(tmp_path)
    original_files = read_directory_files(directory)
    assert add(tmp_path / "incoming/main.jsonl", directory).configs[0].outcome == "unchanged"
    changed_file = write_input_file(tmp_path, "main", make_task_rows(4))
    assert "--replace" in str(capture_error(add, changed_file, directory))
    assert read_directory_files(directory) == original_files
    assert add(changed_file, directory, replace=True).configs[0].outcome == "replaced"
    assert validate(directory).configs[0].rows == 4


def test_add_rejects_python_file_with_select_hint(tmp_path):
    (python_file := tmp_path / "task.py").write_text("import torch\n")
    assert "`kcur select`" in str(capture_error(add, python_file, tmp_path / "new"))


def test_add_never_overwrites_unpinned_file_in_original(tmp_path):
    directory = create_curriculum(tmp_path)
    unpinned_file = shutil.copy(
        write_input_file(tmp_path, "unpinned", make_task_rows(1)), directory / "original"
    )
    assert "manifest does not pin" in str(
        capture_error(add, write_input_file(tmp_path, "unpinned", make_task_rows(2)), directory)
    )
    assert add(unpinned_file, directory).configs[0].rows == 1
    assert validate(directory).ok


@pytest.mark.parametrize(
    ("name", "rows", "expected_message"),
    [
        ("bad", [{"code": "x"}], 'bad.jsonl:1: "_task_id" is a required'),
        ("bad", make_task_rows(1) * 2, "bad.jsonl:2: the id 't0' is also on line 1"),
        ("bad", b"\n\n", "no tasks"),
        ("bad", b"", "no tasks"),
        ("MAIN", make_task_rows(), "differ only in case"),
        ("verification", make_task_rows(), "reserved"),
        ("my tasks", make_task_rows(), "Rename"),
    ],
)
def test_add_changes_nothing_when_one_file_is_invalid(tmp_path, name, rows, expected_message):
    directory = create_curriculum(tmp_path)
    original_files = read_directory_files(directory)
    files = [write_input_file(tmp_path, "good", make_task_rows()), write_input_file(tmp_path, name, rows)]
    assert expected_message in str(capture_error(add, files, directory))
    assert read_directory_files(directory) == original_files


def test_add_removes_new_directory_when_input_is_invalid(tmp_path):
    capture_error(add, write_input_file(tmp_path, "bad", b"{"), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_add_raises_usage_error_when_files_share_stem(tmp_path):
    files = [write_input_file(tmp_path / subdirectory, "main", make_task_rows()) for subdirectory in "ab"]
    assert capture_error(add, files, tmp_path / "new").exit_code == 2


def test_add_preserves_unknown_manifest_keys_through_build(tmp_path):
    directory = create_curriculum(tmp_path)
    edit_manifest(
        directory,
        lambda manifest: (manifest.update(extra={"a": [1]}), manifest["configs"]["main"].update(custom=None)),
    )
    add(write_input_file(tmp_path, "more", make_task_rows()), directory)
    document = json.loads((build(directory).output / "manifest.json").read_bytes())
    assert (document["extra"], document["configs"]["main"]["custom"]) == ({"a": [1]}, None)


def test_write_configs_applies_edit_only_to_matching_base_sha256(tmp_path):
    directory = create_curriculum(tmp_path)
    edit_manifest(directory, lambda manifest: manifest["configs"]["main"].update(custom=1))
    base_sha256 = read_manifest(directory).configs["main"].jsonl_sha256
    write_configs(
        directory,
        {"main": ConfigUpdate(b'{"_task_id": "a", "code": "x"}', {"patches": []}, base_sha256=base_sha256)},
    )
    assert read_manifest(directory).configs["main"].extra == {"custom": 1, "patches": []}
    stale_updates = {"main": ConfigUpdate(b'{"_task_id": "b", "code": "y"}', base_sha256=base_sha256)}
    assert "changed while" in str(capture_error(write_configs, directory, stale_updates, replace=True))


def test_add_keeps_all_configs_when_called_concurrently(tmp_path):
    files = [write_input_file(tmp_path, f"c{index}", make_task_rows()) for index in range(6)]
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(lambda file: add(file, tmp_path / "new"), files))
    assert len(validate(tmp_path / "new").configs) == 6


@pytest.mark.parametrize("failure", ["kill", "full"])
@pytest.mark.parametrize("curriculum_exists", [False, True])
def test_add_is_atomic_when_write_fails(tmp_path, failure, curriculum_exists):
    def read_state():
        has_manifest = is_curriculum(directory)
        assert not has_manifest or validate(directory).ok
        return {
            file: data
            for file, data in read_directory_files(directory).items()
            if not re.search("kcur-(partial|lock)", file)
        }

    def reset_directory():
        shutil.rmtree(directory, ignore_errors=True)
        if curriculum_exists:
            shutil.copytree(original_directory, directory)

    def add_files():
        add(files, directory, replace=curriculum_exists)

    original_directory, directory = create_curriculum(tmp_path), tmp_path / "work"
    files = [
        write_input_file(tmp_path, "main", make_task_rows(5)),
        write_input_file(tmp_path, "more", make_task_rows(2)),
    ]
    reset_directory()
    old_state = read_state()
    add_files()
    new_state = read_directory_files(directory)
    observed_states = []
    for run_with_failure in iter_write_failures(add_files, failure):
        reset_directory()
        if not run_with_failure():
            break
        observed_states.append([old_state, new_state].index(read_state()))
        add_files()
        assert read_directory_files(directory) == new_state
        assert not list(directory.glob(".kcur*"))
    assert set(observed_states) == {0, 1}


def test_add_changes_nothing_when_manifest_would_exceed_limit(tmp_path, monkeypatch):
    directory = create_curriculum(tmp_path)
    expected_files = read_directory_files(directory)
    monkeypatch.setattr(
        "kernel_curriculum.curriculum.writer.MAX_TEXT_BYTES", len(expected_files["manifest.json"])
    )
    assert "over the limit" in str(
        capture_error(add, write_input_file(tmp_path, "more", make_task_rows()), directory)
    )
    assert read_directory_files(directory) == expected_files


@pytest.mark.parametrize("license_id", ["EUPL-1.2", "openmdw-1.0", "llama3.1"])
def test_validate_accepts_recent_hub_license(tmp_path, license_id):
    directory = create_curriculum(tmp_path, CARD_YAML.replace("cc-by-4.0", license_id))
    assert validate(directory).before_build == []
