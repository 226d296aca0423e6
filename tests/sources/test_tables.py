"""`read_source` on each table format, as pandas, `datasets` and Windows write it."""

import gzip
import json

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from datasets import Dataset, DatasetDict, Features, Json, List

from kernel_curriculum import KcurError, select
from kernel_curriculum.sources.reader import read_source
from tests.curate.samples import make_chain_program, read_config_rows

ROWS = [
    {
        "_task_id": f"{index:04d}",
        "code": make_chain_program(op) + '# "é", \u2028;\n',
        "ops": json.dumps([op] * (index + 1)),
        "size": index,
        "rate": None if index else 0.5,
        "is_easy": index == 0,
        "created": "2025-01-02",
    }
    for index, op in enumerate(["sin", "cos"])
]
JSONL_TEXT = "".join(json.dumps(row) + "\n" for row in ROWS)
VERL_ROWS = [
    {
        "reward_model": {"ground_truth": row["code"]} | ({"tolerance": 0.01} if index else {}),
        "extra_info": {"uuid": f"u{index}", "entry_point": "Model", "ops": ["torch.sin"]},
    }
    for index, row in enumerate(ROWS)
]
WRITERS = {
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "utf16.json": lambda path: path.write_text(json.dumps(ROWS), encoding="utf-16"),
    "lines.json": lambda path: Dataset.from_list(ROWS).to_json(path),
    "columns.json": lambda path: pandas.DataFrame(ROWS).to_json(path),
    "lists.json": lambda path: path.write_text(json.dumps(Dataset.from_list(ROWS).to_dict())),
    "utf16.jsonl": lambda path: path.write_text(JSONL_TEXT, encoding="utf-16", newline="\r\n"),
    "tasks.jsonl.gz": lambda path: path.write_bytes(gzip.compress(JSONL_TEXT.encode())),
    "tasks.json.gz": lambda path: pandas.DataFrame(ROWS).to_json(path, orient="records"),
    "tasks.csv": lambda path: Dataset.from_list(ROWS).to_csv(path),
    "tasks.csv.gz": lambda path: pandas.DataFrame(ROWS).to_csv(path, index=False),
    "excel.CSV": lambda path: pandas.DataFrame(ROWS).to_csv(
        path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "utf16.tsv": lambda path: pandas.DataFrame(ROWS).to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "saved": lambda path: Dataset.from_list(ROWS).save_to_disk(path, num_shards=2),
}


def read_rows(source, **options):
    return [task.row for task in read_source(source, **options).tasks]


def write_table(path, columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, **options)
    return path


@pytest.mark.parametrize("name", WRITERS)
def test_read_source_returns_same_rows_for_every_format(tmp_path, name):
    WRITERS[name](tmp_path / name)
    # The JSON text distinguishes 1 from 1.0 and True.
    assert json.dumps(read_rows(tmp_path / name)) == json.dumps(read_rows(tmp_path)) == json.dumps(ROWS)
    assert read_source(tmp_path / name).name == name.partition(".")[0]


@pytest.mark.parametrize("name", ["tasks.csv", "tasks.jsonl.gz", "saved"])
def test_read_source_prefers_hub_table_to_script(tmp_path, hub, name):
    directory = tmp_path / "repo"
    directory.mkdir()
    WRITERS[name](directory / name)
    (directory / "make.py").write_text("print()")
    assert read_rows(f"hf://datasets/ada/tasks@{hub.create_commit('ada/tasks', directory)}") == ROWS


def test_read_source_prefers_hub_programs_to_json_file(hub):
    commit = hub.create_commit("ada/tasks", {"config.json": b"{}", "a.py": ROWS[0]["code"].encode()})
    assert [task.id for task in read_source(f"hf://datasets/ada/tasks@{commit}").tasks] == ["a"]


def test_read_source_reads_compressed_copy_once(tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL_TEXT)
    for name in ("a.jsonl.gz", "b.jsonl.gz"):
        (tmp_path / name).write_bytes(gzip.compress(JSONL_TEXT.encode()))
    assert {name: len(tasks) for name, tasks in read_source(tmp_path).configs.items()} == {"a": 2, "b": 2}


def test_read_source_ignores_stale_files_of_saved_dataset(tmp_path):
    dataset = Dataset.from_list(ROWS)
    DatasetDict(train=dataset, old=dataset).save_to_disk(tmp_path, num_shards={"train": 2, "old": 1})
    DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path)
    (tmp_path / "train/cache-0123.arrow").write_bytes(b"")
    assert list(read_source(tmp_path).configs) == ["train", "test"]
    assert read_rows(tmp_path) == [*ROWS, ROWS[1]]
    (tmp_path / "test/data-00000-of-00001.arrow").unlink()
    with pytest.raises(KcurError, match=r"lacks the file test/data-00000-of-00001\.arrow"):
        read_source(tmp_path)


def test_read_source_reads_csv_from_excel_in_western_code_page(tmp_path):
    (tmp_path / "a.csv").write_bytes('Code,Note,\r\n"# é €\r\nx = 1",,\r\n  \r\n,,\r\n'.encode("cp1252"))
    assert read_rows(tmp_path) == [{"code": "# é €\nx = 1", "Note": None}]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig"])
def test_read_source_decodes_program_from_powershell(tmp_path, encoding):
    (tmp_path / "a.py").write_text(ROWS[0]["code"], encoding=encoding, newline="\r\n")
    assert read_source(tmp_path).tasks[0].code == ROWS[0]["code"]


def test_read_source_derives_levels_from_ops_that_pandas_wrote(tmp_path):
    ops = [["torch.relu"], [f"nn.ConvTranspose{rank}d_with_long_name" for rank in range(4)]]
    columns = {"code": ["a", "b"], "ops": ops}
    # From Parquet, pandas gets NumPy arrays, which it writes without commas and on several lines.
    for frame in (
        pandas.DataFrame(columns),
        pandas.read_parquet(write_table(tmp_path / "a.parquet", columns)),
    ):
        frame.to_csv(tmp_path / "a.csv")
        tasks = read_source(tmp_path / "a.csv").tasks
        assert [(task.ops, task.level) for task in tasks] == [(ops[0], "L1"), (ops[1], "L3")]


@pytest.mark.parametrize("binary_type", [pyarrow.binary(), pyarrow.large_binary()])
def test_select_pins_source_code_from_binary_columns(tmp_path, binary_type):
    columns = {
        name: pyarrow.array([row[name].encode() for row in ROWS], binary_type)
        for name in ("_task_id", "code", "ops")
    }
    path = write_table(tmp_path / "a.parquet", columns | {"blob": [b"text", b"\xff"]}, row_group_size=1)
    select(path, "main", level=[1, 2], folder=tmp_path / "out")
    assert read_config_rows(tmp_path / "out", "main") == [
        {name: row[name] for name in columns} | {"blob": blob}
        for row, blob in zip(ROWS, ["dGV4dA==", "/w=="], strict=True)
    ]


def test_read_source_rejects_binary_code_that_is_not_text(tmp_path):
    columns = {"reward_model": [{"ground_truth": b"x = 1"}, {"ground_truth": gzip.compress(b"x = 1")}]}
    with pytest.raises(KcurError, match=r"`reward_model\.ground_truth` of .*a\.parquet is not UTF-8"):
        read_source(write_table(tmp_path / "a.parquet", columns))


@pytest.mark.parametrize("encoding", ["arrow.json", "string", "pandas-csv"])
def test_select_reads_verl_rows_from_encoded_objects(tmp_path, encoding):
    path = tmp_path / ("a.csv" if encoding == "pandas-csv" else "a.parquet")
    if encoding == "arrow.json":
        Dataset.from_list(VERL_ROWS, Features(reward_model=Json(), extra_info=Json())).to_parquet(path)
    elif encoding == "string":
        write_table(path, {name: [json.dumps(row[name]) for row in VERL_ROWS] for name in VERL_ROWS[0]})
    else:
        pandas.DataFrame(VERL_ROWS).to_csv(path)
    select(path, "main", level=1, folder=tmp_path / "out")
    rows = read_config_rows(tmp_path / "out", "main")
    assert [(row["_task_id"], row["code"]) for row in rows] == [
        ("u0", ROWS[0]["code"]),
        ("u1", ROWS[1]["code"]),
    ]


def test_read_source_parses_nested_json_columns(tmp_path):
    rows = [{"code": "x", "items": [{"a": 1}, {"b": [2]}], "nested": {"value": {"c": None}}}]
    features = Features(code=Json(), items=List(Json()), nested={"value": Json()})
    Dataset.from_list([rows[0] | {"code": '"x"'}], features).to_parquet(tmp_path / "a.parquet")
    assert read_rows(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.json", b'[{"code": "x"},\n{"code"]', r"a\.json:2: not JSON"),
        ("a.json", b'{"code": "x"}\n{"code"\n', r"a\.json:2: not JSON"),
        ("a.json", b'[{"code": "x", "code": "y"}]', "duplicated"),
        ("a.json", b'["x = 1"]', "Row 0 of .* is not a JSON object"),
        ("a.json", b"[]", "contains no tasks"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"code\n", "contains no tasks"),
        ("a.csv", b'code\n"x = 1\ny', "unbalanced quotation mark"),
        ("a.csv", b"code,ops\nx,a,b\n", "Expected 2 columns, got 3"),
        ("a.csv", b"code,code\nx,y\n", "2 columns named `code`"),
        ("a.csv", b"code,ops\nx,a\n,b\n", "row 1: `code` is not a string"),
        ("a.jsonl", b'{"reward_model": {"ground_truth": "x"}, "extra_info": "{uuid"}', "`extra_info` is not"),
        ("a.jsonl.gz", b'{"code": "x"}', "as gzip: Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(JSONL_TEXT.encode())[:-20], "as gzip: Compressed file ended"),
        ("a.arrow", b"not Arrow", "as Arrow"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_read_source_names_cause_for_invalid_table(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KcurError, match=expected_message):
        read_source(tmp_path / name)
