"""`read_source` on each kind of source and each table layout."""

import datetime
import hashlib
import json

import pyarrow.parquet
import pytest

from kernel_curriculum import KcurError, add, build, select
from kernel_curriculum.findings.record_store import encode_records, read_records
from kernel_curriculum.sources.reader import read_source
from tests.curate.samples import (
    encode_parquet,
    make_chain_program,
    make_rows,
    read_manifest_entry,
    write_complete_card,
    write_source,
)
from tests.support import make_record

SIN_PROGRAM = make_chain_program("sin")


def get_task_ids(source):
    return [task.id for task in source.tasks]


def write_parquet(directory, rows, name="tasks.parquet"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_parquet(rows))
    return path


def make_kernelbench_rows(level):
    return [
        {
            "code": make_chain_program(op),
            "level": level,
            "name": f"{problem_id}_{op}",
            "problem_id": problem_id,
        }
        for problem_id, op in [(1, "sin"), (2, "cos"), (10, "tanh")]
    ]


def make_verl_row(uuid, op):
    return {
        "reward_model": {"style": "rule", "ground_truth": make_chain_program(op)},
        "extra_info": {"uuid": uuid, "entry_point": "Model", "ops": json.dumps([op])},
    }


def test_read_source_returns_same_tasks_for_jsonl_and_parquet(tmp_path):
    rows = make_rows(3, prefix=None)
    path = write_source(tmp_path, rows)
    source = read_source(path)
    assert source.tasks == read_source(write_parquet(tmp_path, rows)).tasks
    assert (get_task_ids(source), [task.row for task in source.tasks]) == (["0", "1", "2"], rows)
    assert source.origin.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_read_source_returns_same_tasks_for_kernelbench_programs_and_tables(tmp_path):
    for level in (1, 2):
        write_parquet(
            tmp_path, make_kernelbench_rows(level), f"hub/data/level_{level}-00000-of-00001.parquet"
        )
        for row in make_kernelbench_rows(level):
            path = tmp_path / f"git/level{level}/{row['name']}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"\xef\xbb\xbf" + row["code"].replace("\n", "\r\n").encode())
    for ignored_path in ("__init__.py", "level1/._1_sin.py", ".venv/site.py", "records.jsonl"):
        (tmp_path / "git" / ignored_path).parent.mkdir(exist_ok=True)
        (tmp_path / "git" / ignored_path).write_bytes(b"\xff")
    programs, tables = read_source(tmp_path / "git"), read_source(tmp_path / "hub")
    assert get_task_ids(programs)[:4] == ["level1/1_sin", "level1/2_cos", "level1/10_tanh", "level2/1_sin"]
    assert [(task.id, task.code) for task in programs.tasks] == [
        (task.id, task.code) for task in tables.tasks
    ]
    assert list(tables.configs) == ["level_1", "level_2"]
    assert list(read_source(tmp_path / "hub", config="level_2").configs) == ["level_2"]
    assert {task.level for task in tables.tasks} == {None}
    assert get_task_ids(read_source(tmp_path / "git/level1/2_cos.py")) == ["2_cos"]


def test_read_source_prefers_tables_unless_python_file_defines_get_inputs(tmp_path):
    write_parquet(tmp_path, make_rows(3, prefix=None))
    (tmp_path / "make.py").write_text(f"TEMPLATE = '''\n{SIN_PROGRAM}'''")
    assert get_task_ids(read_source(tmp_path)) == ["0", "1", "2"]
    (tmp_path / "task.py").write_text(SIN_PROGRAM)
    assert get_task_ids(read_source(tmp_path)) == ["make", "task"]


def test_read_source_concatenates_shards_in_order(tmp_path):
    rows = make_rows(4, prefix=None)
    write_parquet(tmp_path, rows[2:], "data/train-00001-of-00002.parquet")
    write_parquet(tmp_path, rows[:2], "data/train-00000-of-00002.parquet")
    [tasks] = read_source(tmp_path).configs.values()
    assert [(task.id, task.row) for task in tasks] == [(str(index), row) for index, row in enumerate(rows)]


def test_read_source_recognizes_verl_layout(tmp_path):
    source = read_source(write_parquet(tmp_path, [make_verl_row("a", "sin"), make_verl_row("b", "cos")]))
    assert [(task.id, task.code, task.level) for task in source.tasks] == [
        ("a", SIN_PROGRAM, "L1"),
        ("b", make_chain_program("cos"), "L1"),
    ]


def test_read_source_uses_row_indices_as_ids_when_uuid_repeats(tmp_path):
    path = write_parquet(tmp_path, [make_verl_row("a", "sin"), make_verl_row("a", "cos")])
    assert get_task_ids(read_source(path)) == ["0", "1"]


def test_read_source_requires_code_column_for_unknown_layout(tmp_path):
    path = write_source(tmp_path, [{"title": "sine", "task": {"reference": SIN_PROGRAM}}])
    with pytest.raises(KcurError, match=r"title, task\.reference.*--code-column"):
        read_source(path)
    assert read_source(path, code_column="task.reference").tasks[0].row["code"] == SIN_PROGRAM


def test_read_source_rejects_mistyped_code_column_when_default_column_exists(tmp_path):
    path = write_source(tmp_path, [{"code": "a kernel", "reference": SIN_PROGRAM}])
    with pytest.raises(KcurError, match="refrence"):
        read_source(path, code_column="refrence")
    row = read_source(path, code_column="reference").tasks[0].row
    assert row == {"code": SIN_PROGRAM, "original_code": "a kernel"}


def test_read_source_rejects_code_column_for_empty_curriculum(tmp_path):
    (tmp_path / "manifest.json").write_text('{"schema_version": 1, "configs": {}}')
    with pytest.raises(KcurError, match="columns are: none"):
        read_source(tmp_path, code_column="program")


def test_read_source_converts_parquet_values_to_json(tmp_path):
    row = {"code": SIN_PROGRAM, "score": float("nan"), "created": datetime.datetime(2025, 1, 2, 3, 4)}
    [task] = read_source(write_parquet(tmp_path, [row])).tasks
    assert (task.row["score"], task.row["created"]) == (None, "2025-01-02T03:04:00")


def read_timestamp(directory, value, unit):
    column = pyarrow.array([value], pyarrow.timestamp(unit))
    pyarrow.parquet.write_table(pyarrow.table({"code": ["x"], "created": column}), directory / "a.parquet")
    return read_source(directory / "a.parquet").tasks[0].row["created"]


@pytest.mark.parametrize(("value", "unit"), [(10**9, "ns"), (10**6, "us")])
def test_read_source_formats_timestamps_as_iso_8601(tmp_path, value, unit):
    assert read_timestamp(tmp_path, value, unit) == "1970-01-01T00:00:01"


def test_read_source_rejects_timestamp_out_of_range(tmp_path):
    with pytest.raises(KcurError, match="outside the years"):
        read_timestamp(tmp_path, 2**62, "us")


def test_read_source_reports_line_of_every_invalid_row(tmp_path):
    rows = [
        *make_rows(2),
        {"_task_id": "t0", "code": "x"},
        {"_task_id": "u", "code": None},
        {"_task_id": [], "code": "x"},
    ]
    with pytest.raises(KcurError) as exc_info:
        read_source(write_source(tmp_path, rows))
    assert [problem.line for problem in exc_info.value.problems] == [3, 4, 5]
    assert "also on line 1" in str(exc_info.value)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", b"", "as Parquet"),
        ("a.jsonl", b"\n", "contains no tasks"),
        ("a.jsonl", b'{"code": "x"}\n{"code"\n', r"a\.jsonl:2"),
        ("a.py", "x = 'é'".encode("cp1252"), "UTF-8"),
        ("a.xlsx", b"PK", "not a supported source"),
        ("a.py", None, "does not exist"),
    ],
)
def test_read_source_names_cause_for_invalid_file(tmp_path, file_name, content, expected_message):
    if content is not None:
        (tmp_path / file_name).write_bytes(content)
    with pytest.raises(KcurError, match=expected_message):
        read_source(tmp_path / file_name)


def test_read_source_checks_curriculum_against_manifest(tmp_path):
    directory = tmp_path / "curriculum"
    files = [write_source(tmp_path, make_rows(2), "one"), write_source(tmp_path, make_rows(3), "two")]
    add(files, folder=directory)
    source = read_source(directory, config="two")
    assert (source.curriculum_directory, list(source.configs)) == (directory, ["two"])
    assert source.origin.sha256 == read_manifest_entry(directory, "two")["jsonl_sha256"]
    with pytest.raises(KcurError, match="Choose from: one, two"):
        read_source(directory, config="three")
    write_source(directory / "original", make_rows(1), "two")
    with pytest.raises(KcurError, match="not valid"):
        read_source(directory)


def test_read_source_includes_records_and_attributions_of_hub_release(tmp_path, hub):
    directory, rows = tmp_path / "curriculum", make_rows(3)
    add([write_source(tmp_path, rows, "one")], folder=directory)
    write_complete_card(directory)
    (directory / "verification.jsonl").write_bytes(encode_records([make_record("t0", rows[0]["code"])]))
    commit = hub.create_commit("ada/tasks", build(directory).output)
    hub.create_commit("ada/tasks", {"original/one.jsonl": b"later"})
    url = f"hf://datasets/ada/tasks@{commit}"
    source = read_source(url)
    assert source.configs == read_source(directory).configs
    assert (source.name, source.origin.commit, source.curriculum_directory) == ("tasks", commit, None)
    assert len(read_records(source.records_path)) == 1
    assert [attribution.title for attribution in source.get_attributions("one")] == ["Test source"]
    assert read_source(f"{url}/original/one.jsonl").get_attributions("one") == [None]


@pytest.fixture
def dataset_commit(hub):
    """A commit of ada/bench, which is not a release: two Parquet configs, a README and two Python files."""
    files = {
        f"data/level_{level}-00000-of-00001.parquet": encode_parquet(make_kernelbench_rows(level))
        for level in (1, 2)
    }
    files["README.md"] = b"---\nlicense: mit\n---\n"
    files |= {"make.py": b"", "extra/a.py": make_chain_program("erf").encode()}
    return hub.create_commit("ada/bench", files)


def test_read_source_downloads_only_requested_config_or_path(hub, dataset_commit):
    url = f"hf://datasets/ada/bench@{dataset_commit}"
    assert get_task_ids(read_source(url, config="level_2"))[0] == "level2/1_sin"
    assert not list(hub.home.rglob("level_1*"))
    assert len(read_source(url).tasks) == 6
    assert len(read_source(f"{url}/data/level_1-00000-of-00001.parquet").tasks) == 3
    assert get_task_ids(read_source(f"{url}/extra/")) == ["a"]


def test_select_infers_attribution_from_hub_readme(tmp_path, dataset_commit):
    select(f"hf://datasets/ada/bench@{dataset_commit}", "sample", folder=tmp_path)
    card = (build(tmp_path).output / "README.md").read_text()
    assert dataset_commit in card and "license: mit" in card


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("hf://datasets/ada/bench", "main is now {commit}"),
        ("hf://datasets/ada/bench@{commit}/missing", "at missing"),
        ("hf://ada/bench", "not a Hub source"),
    ],
)
def test_read_source_rejects_invalid_hub_url(dataset_commit, url, expected_message):
    with pytest.raises(KcurError, match=expected_message.format(commit=dataset_commit)):
        read_source(url.format(commit=dataset_commit))
