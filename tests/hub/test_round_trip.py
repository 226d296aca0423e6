"""Publishes releases, and reads them back with both `datasets` and kcur."""

import json

import datasets
import pytest

import kernel_curriculum as kc
from tests.curricula import read_directory_files
from tests.hub.releases import REPO_ID, build_release, make_tasks


def load_with_datasets(name, commit):
    return datasets.load_dataset(REPO_ID, name=name, split="train", revision=commit)


def check_configs(commit, source, output_directory):
    configs = json.loads((source / "manifest.json").read_text())["configs"]
    assert len(configs) == 4
    for name, entry in configs.items():
        original_bytes = (source / entry["jsonl_path"]).read_bytes()
        rows = [json.loads(line) for line in original_bytes.splitlines()]
        expected, actual = load_with_datasets(name, commit), kc.load(REPO_ID, name, revision=commit)
        assert expected.to_list() == actual.to_list() == rows
        assert expected.column_names == actual.column_names == list(rows[0])
        output = output_directory / f"{name}.jsonl"
        kc.download(
            REPO_ID, revision=commit, config=name, expected_sha256=entry["jsonl_sha256"], output=output
        )
        assert output.read_bytes() == original_bytes


def test_kernel_rlm_release_is_unchanged_by_round_trip(hub, test_data, tmp_path):
    source = test_data / "v1_release"
    release = kc.build(source, tmp_path / "built").output
    commit = kc.publish(release, repo_id=REPO_ID).commit
    check_configs(commit, source, tmp_path)
    kc.download(REPO_ID, revision=commit, output=tmp_path / "downloaded")
    assert read_directory_files(tmp_path / "downloaded") == read_directory_files(release)
    assert not kc.publish(tmp_path / "downloaded", repo_id=REPO_ID).changed


def test_publish_updates_downloaded_kernel_rlm_release(hub, test_data, tmp_path):
    source, work_directory = test_data / "v1_release", tmp_path / "work"
    original_commit = hub.create_commit(REPO_ID, source)
    kc.download(REPO_ID, revision=original_commit, output=work_directory)
    assert read_directory_files(work_directory) == read_directory_files(source)
    result = kc.publish(kc.build(work_directory).output, repo_id=REPO_ID, revision=original_commit)
    assert (result.parent, result.deleted) == (original_commit, [])
    assert not [path for path in result.updated if path.endswith(".jsonl")]
    check_configs(result.commit, source, tmp_path)
    assert len(kc.load(REPO_ID, "lvl2_seed42", revision=original_commit)) == 100


@pytest.mark.parametrize("name", ["mixed", "task_index"])
def test_load_matches_load_dataset(hub, tmp_path, name):
    first, second = make_tasks(1, 2)
    mixed = [
        first | {"day": "2026-01-02", "n": 2**60, "meta": {"tags": ["a"]}},
        second | {"x": 0.1, "no": None},
    ]
    commit = kc.publish(build_release(tmp_path, mixed=mixed), repo_id=REPO_ID).commit
    expected, actual = load_with_datasets(name, commit), kc.load(REPO_ID, name, revision=commit)
    assert (actual.to_list(), actual.features, actual.split) == (
        expected.to_list(),
        expected.features,
        expected.split,
    )
    assert actual.filter(lambda row: row["_task_id"] == "t2").num_rows == 1
