import codecs
import hashlib
import json
import os
import subprocess

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_curriculum import KcurError, build, validate
from kernel_curriculum.curriculum.manifest import parse_manifest
from kernel_curriculum.curriculum.reader import open_curriculum
from kernel_curriculum.curriculum.schemas import get_validator, load_schema
from tests.curricula import (
    capture_error,
    create_curriculum,
    edit_manifest,
    make_task_rows,
    read_directory_files,
)
from tests.support import REPOSITORY_ROOT, run_kcur, write_jsonl

CHECKSUM_KEYS = ["rows", "jsonl_sha256", "rows_sha256", "ordered_task_ids_sha256"]


def test_manifest_checksums_match_format_definition(tmp_path):
    def hash_canonical_json(value):
        text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        return hashlib.sha256(text.encode()).hexdigest()

    rows = make_task_rows(700, prefix="é\x7f\n", seconds=1e-7, pad="x" * 4000)
    directory = create_curriculum(tmp_path, main=rows)
    entry = json.loads((directory / "manifest.json").read_bytes())["configs"]["main"]
    assert [entry[key] for key in CHECKSUM_KEYS] == [
        700,
        hashlib.sha256((tmp_path / "incoming/main.jsonl").read_bytes()).hexdigest(),
        hash_canonical_json(rows),
        hash_canonical_json([row["_task_id"] for row in rows]),
    ]


def test_validate_derives_levels_from_ops_length(tmp_path):
    labels = ['["a"]', '["a", "b"]', json.dumps(["a"] * 3), json.dumps(["a"] * 5), json.dumps(["a"] * 6)]
    labels += ["[]", "HieraStage_3", None]
    rows = [{**row, "ops": ops} for row, ops in zip(make_task_rows(8), labels, strict=True)]
    [config] = validate(create_curriculum(tmp_path, main=rows)).configs
    assert config.levels == {"L1": 1, "L2": 1, "L3": 2, "none": 4}


def test_validate_reports_all_problems_in_one_run(tmp_path):
    directory = create_curriculum(
        tmp_path, a=make_task_rows(), b=make_task_rows(), c=make_task_rows(), d=make_task_rows()
    )
    first, second, third = make_task_rows()
    write_jsonl(
        directory / "original/a.jsonl", [first, first, {**third, "_n_ops": 2}, {"_task_id": 7}, second]
    )
    (directory / "original/b.jsonl").unlink()
    edit_manifest(directory, lambda manifest: manifest["configs"]["c"].pop("rows_sha256"))
    edit_manifest(directory, lambda manifest: manifest["configs"]["d"].update(rows_sha256="0" * 64))
    process = run_kcur("validate", directory, "--json")
    result = json.loads(process.stdout)
    assert (process.returncode, result["ok"]) == (1, False)
    assert {(problem["code"], problem["file"], problem["line"]) for problem in result["problems"]} == {
        ("manifest", "manifest.json", None),
        ("row-count", "original/a.jsonl", None),
        ("hash-mismatch", "original/a.jsonl", None),
        ("duplicate-id", "original/a.jsonl", 2),
        ("n-ops", "original/a.jsonl", 3),
        ("schema", "original/a.jsonl", 4),
        ("missing-file", "original/b.jsonl", None),
        ("hash-mismatch", "original/d.jsonl", None),
    }
    assert result["problems"][-1]["expected"] == "0" * 64
    assert len(result["problems"][-1]["actual"]) == 64
    assert len(capture_error(build, directory).problems) == len(result["problems"])


@pytest.mark.parametrize("key", CHECKSUM_KEYS)
@pytest.mark.parametrize("value", ["absent", None, "", 3.0, True, 4, "0" * 64])
def test_validate_rejects_missing_or_wrong_checksum(tmp_path, key, value):
    directory = create_curriculum(tmp_path)
    edit_manifest(directory, lambda manifest: manifest["configs"]["main"].update({key: value}))
    if value == "absent":
        edit_manifest(directory, lambda manifest: manifest["configs"]["main"].pop(key))
    assert key in str(validate(directory).problems[0])
    capture_error(lambda: open_curriculum(directory).read_tasks("main"))


def _transform_lines(edit):
    return lambda data: b"".join(edit(data.splitlines(keepends=True)))


@pytest.mark.parametrize(
    ("corrupt", "build_first", "expected_message"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), False, "from LF to CRLF"),
        (lambda data: codecs.BOM_UTF8 + data, False, "byte order mark"),
        (lambda data: data.replace(b'": ', b'":'), False, "the rows are the same"),
        (lambda data: data.replace(b"t = 1", b"t = 9"), False, "some row's values changed"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", False, "Git LFS pointer"),
        (lambda data: data + b'{"_task_id": "new", "code": "x"}\n', False, "ids added: new"),
        (_transform_lines(reversed), False, "rows were reordered\n"),
        (_transform_lines(lambda lines: lines[1:]), False, "1 row was dropped"),
        (_transform_lines(lambda lines: lines[1:]), True, "ids dropped: t0"),
        (lambda data: data.replace(b'"t1"', b'"u"'), True, "ids added: u; ids dropped: t1"),
    ],
)
def test_validate_reports_cause_of_hash_mismatch(tmp_path, corrupt, build_first, expected_message):
    directory = create_curriculum(tmp_path)
    if build_first:
        build(directory)
    path = directory / "original/main.jsonl"
    path.write_bytes(corrupt(path.read_bytes()))
    assert expected_message in str(validate(directory).problems[0])


def test_build_output_is_unchanged_after_git_clone_with_autocrlf(tmp_path):
    def run_git(*args):
        git_options = [
            "-c",
            "core.autocrlf=true",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.org",
        ]
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        subprocess.run(
            ["git", *git_options, *args], cwd=directory, env=environment, check=True, capture_output=True
        )

    directory = create_curriculum(
        tmp_path, unix=make_task_rows(), windows=b'{"_task_id": "a", "code": "x"}\r\n'
    )
    run_git("init")
    run_git("add", ".")
    run_git("commit", "-m", "Pin")
    run_git("clone", ".", "../clone")
    assert b"\r\n" in (tmp_path / "clone/manifest.json").read_bytes()
    assert read_directory_files(build(tmp_path / "clone").output) == read_directory_files(
        build(directory).output
    )


def test_build_ignores_bom_in_metadata_files(tmp_path):
    directory = create_curriculum(tmp_path)
    expected_files = read_directory_files(build(directory).output)
    for path in (directory / "manifest.json", directory / "dataset_card/card.yaml"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert read_directory_files(build(directory).output) == expected_files


def _add_config_named(name):
    return lambda manifest: manifest["configs"].update(
        {name: {**manifest["configs"]["main"], "jsonl_path": f"original/{name}.jsonl"}}
    )


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (
            lambda manifest: manifest["configs"]["main"].update(jsonl_path="../incoming/main.jsonl"),
            "unsafe-path",
        ),
        (
            lambda manifest: manifest["configs"]["main"].update(parquet_path="/x", parquet_sha256="0" * 64),
            "unsafe-path",
        ),
        (lambda manifest: manifest.update(files={"a/../../b": "0" * 64}), "unsafe-path"),
        (lambda manifest: manifest.update(files={".huggingface.yaml": "0" * 64}), "unsafe-path"),
        (lambda manifest: manifest.update(schema_version=2, configs="unknown"), "schema-version"),
        *(
            (_add_config_named(name), "config-name")
            for name in ("../x", "a b", "MAIN", "Task_Index", "nul", "a\n", "")
        ),
    ],
)
def test_manifest_parser_rejects_unsafe_or_unsupported_entry(tmp_path, edit, code):
    directory = create_curriculum(tmp_path)
    edit_manifest(directory, edit)
    assert validate(directory).problems[0].code == code
    assert capture_error(build, directory).problems[0].code == code
    assert capture_error(parse_manifest, (directory / "manifest.json").read_bytes()).problems[0].code == code


@pytest.mark.parametrize(
    "relative_path", ["original", "original/main.jsonl", "dataset_card/card.yaml", "manifest.json"]
)
def test_build_rejects_symlink_outside_curriculum(tmp_path, relative_path):
    directory = create_curriculum(tmp_path)
    (directory / relative_path).symlink_to((directory / relative_path).rename(tmp_path / "outside"))
    assert "unsafe-path" in [problem.code for problem in capture_error(build, directory).problems]


def test_validate_rejects_fifo_without_blocking(tmp_path):
    directory = create_curriculum(tmp_path)
    (directory / "original/main.jsonl").unlink()
    os.mkfifo(directory / "original/main.jsonl")
    assert "not a regular file" in str(validate(directory).problems[0])


RANDOM_JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.sampled_from(["", "x", "0" * 64]),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(["main", *CHECKSUM_KEYS]), children)
    ),
    max_leaves=4,
)


def test_validate_agrees_with_jsonschema_on_random_manifests(tmp_path):
    directory = build(create_curriculum(tmp_path)).output
    valid_manifest = (directory / "manifest.json").read_bytes()
    entry_keys = list(load_schema("manifest")["$defs"]["config"]["properties"])
    reference_validator = jsonschema.Draft202012Validator(load_schema("manifest"))

    @settings(derandomize=True, deadline=None, max_examples=150, database=None)
    @given(st.sampled_from([*load_schema("manifest")["properties"], *entry_keys]), RANDOM_JSON_VALUES)
    def check_manifest_value(key, value):
        document = json.loads(valid_manifest)
        (document["configs"]["main"] if key in entry_keys else document)[key] = value
        (directory / "manifest.json").write_text(json.dumps(document))
        assert get_validator("manifest").is_valid(document) == reference_validator.is_valid(document)
        is_valid = validate(directory).ok
        assert reference_validator.is_valid(document) or not is_valid
        try:
            assert validate(build(directory, tmp_path / "out").output).ok
        except KcurError as error:
            assert error.message

    check_manifest_value()


def test_starter_curriculum_conforms_to_shipped_schemas():
    for name in ("manifest", "task"):
        jsonschema.Draft202012Validator.check_schema(load_schema(name))
    jsonschema.validate(json.loads((REPOSITORY_ROOT / "manifest.json").read_bytes()), load_schema("manifest"))
    for task in open_curriculum(REPOSITORY_ROOT).read_tasks("starter_l3"):
        jsonschema.validate(task.row, load_schema("task"))


def test_validate_explains_why_path_is_not_curriculum(tmp_path):
    (python_file := tmp_path / "task.py").touch()
    assert "it is a file" in str(capture_error(validate, python_file))
    assert "it does not exist" in str(capture_error(validate, tmp_path / "new"))
