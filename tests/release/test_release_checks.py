import pyarrow.parquet as pq
import pytest

from kernel_curriculum import add, build, validate
from kernel_curriculum.findings.record_store import encode_records
from kernel_curriculum.release.release_checks import check_up_to_date, validate_release
from kernel_curriculum.utils.files import hash_file
from tests.curricula import (
    CARD_YAML,
    capture_error,
    copy_starter_curriculum,
    create_curriculum,
    edit_manifest,
    make_task_rows,
    write_card,
    write_input_file,
)
from tests.support import make_record


def write_record(directory, code):
    (directory / "verification.jsonl").write_bytes(encode_records([make_record("other", code)]))


@pytest.mark.parametrize(
    "relative_path",
    ["README.md", "original/main.jsonl", "data/main/train.parquet", "data/task_index/train.parquet"],
)
def test_validate_release_rejects_modified_or_missing_file(tmp_path, relative_path):
    release = build(create_curriculum(tmp_path)).output
    with (release / relative_path).open("ab") as file:
        file.write(b"\n")
    assert [problem.file for problem in capture_error(validate_release, release).problems] == [relative_path]
    assert validate(release).ok == (relative_path == "README.md")
    (release / relative_path).unlink()
    capture_error(validate_release, release)


def test_validate_release_rejects_reordered_parquet_with_matching_hash(tmp_path):
    release = build(create_curriculum(tmp_path)).output
    path = release / "data/main/train.parquet"
    pq.write_table(pq.read_table(path).take([1, 0, 2]), path)
    edit_manifest(
        release, lambda manifest: manifest["configs"]["main"].update(parquet_sha256=hash_file(path))
    )
    assert "does not contain the rows of original/main.jsonl" in str(capture_error(validate_release, release))


def test_validate_release_rejects_records_written_after_build(tmp_path):
    release = build(create_curriculum(tmp_path)).output
    write_record(release, make_task_rows()[0]["code"])
    assert "does not report them" in str(capture_error(validate_release, release))


def test_validate_release_reports_progress_when_type_widens_in_last_batch(tmp_path):
    rows = make_task_rows(5, padding="x" * 2**19, seconds=1)
    rows[-1]["seconds"] = 0.5
    release = build(create_curriculum(tmp_path, main=rows)).output
    progress_calls = []
    validate_release(release, lambda *arguments: progress_calls.append(arguments))
    assert len(progress_calls) > 1
    assert progress_calls[-1] == ("Checking main", 2, 2)


@pytest.mark.parametrize(
    ("modify_curriculum", "expected_file"),
    [
        (lambda path: add(write_input_file(path.parent, "more", make_task_rows()), path), "manifest.json"),
        (lambda path: (path / "original/main.jsonl").write_text("{}"), "original/main.jsonl"),
        (lambda path: write_card(path, CARD_YAML.replace("Some", "Few")), "card.yaml"),
        (lambda path: write_record(path, make_task_rows()[0]["code"]), "verification.jsonl"),
    ],
)
def test_check_up_to_date_raises_after_curriculum_changes(tmp_path, modify_curriculum, expected_file):
    curriculum = create_curriculum(tmp_path)
    release = validate_release(build(curriculum).output)
    write_record(curriculum, "code that is not in the release")
    check_up_to_date(release)
    modify_curriculum(curriculum)
    assert f"{expected_file}. Run `kcur build`" in str(capture_error(check_up_to_date, release))


def test_check_up_to_date_ignores_unrelated_parent_curriculum(tmp_path):
    release = build(create_curriculum(tmp_path), copy_starter_curriculum(tmp_path) / "release").output
    assert check_up_to_date(validate_release(release)) is None
