import pytest

from kernel_curriculum import UsageError
from kernel_curriculum.curriculum.output_check import check_output_path
from kernel_curriculum.findings.record_writer import open_record_writer
from tests.curricula import create_curriculum

SIGNATURE = rb'\A\{\s*"ok":'


@pytest.mark.parametrize(
    "relative_path",
    [
        "manifest.json",
        "MANIFEST.json",
        "verification.jsonl",
        "original/main.jsonl",
        "original/new.jsonl",
        "dataset_card/card.yaml",
        "data/main/train.parquet",
        ".kcur-pending",
        "original/../manifest.json",
    ],
)
def test_check_output_path_rejects_path_of_curriculum(tmp_path, relative_path):
    directory = create_curriculum(tmp_path)
    (tmp_path / "link").symlink_to(directory)
    for root in (directory, tmp_path / "link"):
        with pytest.raises(UsageError, match="part of the curriculum"):
            check_output_path(root / relative_path)


@pytest.mark.parametrize("contents", [None, b"", b'{\n "ok": true}'])
def test_check_output_path_accepts_missing_empty_or_own_file(tmp_path, contents):
    path = create_curriculum(tmp_path) / "grades.json"
    if contents is not None:
        path.write_bytes(contents)
    check_output_path(path, inputs=[path.parent, "hf://datasets/a/b@c", [{"code": ""}]], signature=SIGNATURE)
    assert path.exists() == (contents is not None)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("settings.json", "did not write it"),
        ("hard_link.json", "one of the inputs"),
        ("settings.json/grades.json", "not a writable directory"),
        (".", "not a regular file"),
    ],
)
def test_check_output_path_rejects_unusable_path(tmp_path, name, expected_message):
    (tmp_path / "settings.json").write_text('{"learning_rate": 1}')
    (tmp_path / "input.json").write_text('{"ok": true}')
    (tmp_path / "hard_link.json").hardlink_to(tmp_path / "input.json")
    with pytest.raises(UsageError, match=expected_message):
        check_output_path(tmp_path / name, inputs=[tmp_path / "input.json"], signature=SIGNATURE)


def test_open_record_writer_rejects_config_path_of_curriculum(tmp_path):
    path = create_curriculum(tmp_path) / "original/new.jsonl"
    with pytest.raises(UsageError, match="part of the curriculum"), open_record_writer(path):
        pass
