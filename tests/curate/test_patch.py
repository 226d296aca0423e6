import codecs
import json
import subprocess

import pytest

from kernel_curriculum import KcurError, add, build, patch, validate
from kernel_curriculum.tasks.task import hash_code
from tests.curate.samples import (
    make_chain_program,
    make_rows,
    read_config_rows,
    read_manifest_entry,
    read_task_ids,
    write_complete_card,
    write_source,
)
from tests.curricula import read_directory_files
from tests.support import KCUR_COMMAND, run_kcur

ROWS = make_rows(3)
NEW_CODE = make_chain_program("abs") + "# ≥ 0\n"


@pytest.fixture
def directory(tmp_path):
    """A curriculum with the configs `irregular`, `reversed` and `other`.

    `irregular` has a byte order mark, CRLF line endings, a blank line, custom JSON separators and no
    final newline.
    """
    lines = [json.dumps(row, separators=(" ,", ":")).encode() for row in ROWS]
    (tmp_path / "irregular.jsonl").write_bytes(codecs.BOM_UTF8 + b"\r\n".join([lines[0], b"", *lines[1:]]))
    other_files = [
        write_source(tmp_path, ROWS[::-1], "reversed"),
        write_source(tmp_path, [ROWS[1] | {"_task_id": "u"}], "other"),
    ]
    add([tmp_path / "irregular.jsonl", *other_files], folder=tmp_path / "curriculum")
    write_complete_card(tmp_path / "curriculum")
    return tmp_path / "curriculum"


@pytest.fixture
def code_file(tmp_path):
    """A file that contains `NEW_CODE`, with a byte order mark and CRLF line endings."""
    (tmp_path / "fix.py").write_bytes(NEW_CODE.replace("\n", "\r\n").encode("utf-8-sig"))
    return tmp_path / "fix.py"


def read_config_lines(directory, config):
    return (directory / f"original/{config}.jsonl").read_bytes().split(b"\n")


def test_patch_changes_one_line_in_every_config_that_contains_task(directory, code_file):
    old_lines = {name: read_config_lines(directory, name) for name in ("irregular", "reversed", "other")}
    old_entry = read_manifest_entry(directory, "irregular")
    result = patch("t1", code_file, reason="It <b>saturated</b>.", folder=directory)
    assert [config.name for config in result.configs] == ["irregular", "reversed"]
    assert result.copies == {"other": ["u"]}
    for name, expected_indices in (("irregular", [2]), ("reversed", [1]), ("other", [])):
        line_pairs = enumerate(zip(old_lines[name], read_config_lines(directory, name), strict=True))
        assert [index for index, (old, new) in line_pairs if old != new] == expected_indices
    assert read_config_lines(directory, "irregular")[2].endswith(b"}\r")
    assert read_config_rows(directory, "reversed")[1] == ROWS[1] | {"code": NEW_CODE}
    [patch_entry] = read_manifest_entry(directory, "irregular")["patches"]
    assert patch_entry["old_code_sha256"] == hash_code(ROWS[1]["code"])
    assert patch_entry["new_code_sha256"] == hash_code(NEW_CODE)
    assert patch_entry["old_jsonl_sha256"] == old_entry["jsonl_sha256"]
    card = (build(directory).output / "README.md").read_text()
    assert "saturated" in card and "<b>" not in card and patch_entry["old_code_sha256"] in card


def test_patch_preserves_other_bytes_when_dropping_tasks(directory):
    old_lines = read_config_lines(directory, "irregular")
    patch("t0", drop=True, reason="first", folder=directory)
    patch("t2", drop=True, reason="last", folder=directory)
    assert read_config_lines(directory, "irregular") == [codecs.BOM_UTF8 + b"\r", old_lines[2], b""]
    assert read_task_ids(directory, "reversed") == ["t1"]
    patches = read_manifest_entry(directory, "reversed")["patches"]
    assert [(entry["action"], entry["reason"]) for entry in patches] == [("drop", "first"), ("drop", "last")]
    assert validate(directory).ok


def test_patch_drops_every_task_or_none_when_task_is_repeated(directory, code_file):
    def run_patch(*arguments):
        return run_kcur("patch", "--task", "t0", "--task", *arguments, "--reason", "test", cwd=directory)

    original_files = read_directory_files(directory)
    assert run_patch("t2", code_file).returncode == run_patch("t2", "--show").returncode == 2
    assert "no task 't9'" in run_patch("t9", "--drop").stderr
    assert "cannot be empty" in run_patch("t1", "--task", "t2", "--drop").stderr
    assert read_directory_files(directory) == original_files
    assert "Dropped t0, t2." in run_patch("t2", "--drop").stdout
    assert [row["_task_id"] for row in read_config_rows(directory, "reversed")] == ["t1"]
    assert [entry["task_id"] for entry in read_manifest_entry(directory, "irregular")["patches"]] == [
        "t0",
        "t2",
    ]


def test_patch_replaces_code_embedded_in_trainer_columns(tmp_path, code_file):
    def make_trainer_row(code):
        return {
            "_task_id": "a",
            "code": code,
            "prompt": [f"Speed up: {code}"],
            "reward_model": {"ground_truth": code},
        }

    directory = tmp_path / "curriculum"
    add([write_source(tmp_path, [make_trainer_row(make_chain_program("sin"))])], folder=directory)
    patch("a", code_file, reason="test", folder=directory)
    assert read_config_rows(directory, "source") == [make_trainer_row(NEW_CODE)]


@pytest.mark.parametrize(
    ("task_id", "code", "reason", "expected_message"),
    [
        pytest.param("t11", NEW_CODE, "test", "Did you mean t1", id="unknown-id"),
        pytest.param("t1", "def broken(:\n", "test", "fix.py:1", id="syntax-error"),
        pytest.param(
            "t1", "class ModelNew: ...", "test", "does not define Model or get_inputs", id="no-model"
        ),
        pytest.param("t1", ROWS[1]["code"], "test", "already has the code", id="unchanged-code"),
        pytest.param("t1", NEW_CODE, " ", "--reason", id="blank-reason"),
        pytest.param("u", None, "test", "only task of other", id="only-task"),
    ],
)
def test_patch_changes_no_file_when_rejected(directory, code_file, task_id, code, reason, expected_message):
    original_files = read_directory_files(directory)
    code_file.write_text(code or "")
    with pytest.raises(KcurError, match=expected_message):
        patch(task_id, code and code_file, drop=code is None, reason=reason, folder=directory)
    assert read_directory_files(directory) == original_files


def test_patch_requires_config_when_id_is_ambiguous(directory, tmp_path, code_file):
    add([write_source(tmp_path, make_rows(2, n_ops=3), "colliding")], folder=directory)
    with pytest.raises(KcurError, match="--config"):
        patch("t1", code_file, reason="test", folder=directory)
    result = patch("t1", code_file, reason="test", folder=directory, config="colliding")
    assert [config.name for config in result.configs] == ["colliding"]


def test_patch_command_shows_exact_code_after_replacement(directory, code_file):
    process = run_kcur("patch", "--task", "t1", code_file, "--reason", "test", "--json", cwd=directory)
    assert len(json.loads(process.stdout)["configs"]) == 2
    assert "other still contains the old code, as u" in process.stderr
    output = subprocess.check_output([*KCUR_COMMAND, "patch", "--task", "t1", "--show"], cwd=directory)
    assert output == NEW_CODE.encode()


def test_patch_command_rejects_file_combined_with_drop(directory, code_file):
    process = run_kcur("patch", "--task", "t1", code_file, "--drop", "--reason", "test", cwd=directory)
    assert process.returncode == 2
