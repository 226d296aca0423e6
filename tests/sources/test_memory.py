"""Sources in memory."""

import datetime

import numpy
import pandas
import pyarrow
import pytest
from datasets import Dataset, DatasetDict

from kernel_curriculum import KcurError, UsageError, diff, report, select
from kernel_curriculum.sources.inputs import list_source_paths, list_sources
from kernel_curriculum.sources.reader import read_source
from tests.curate.samples import make_rows, read_config_rows, write_source

ROWS = make_rows(3)
SOURCE_FACTORIES = {
    "list": lambda: ROWS,
    "generator": lambda: (row for row in ROWS),
    "dataset": lambda: Dataset.from_list(ROWS),
    "reordered-dataset": lambda: Dataset.from_list(ROWS[::-1] * 2).select([2, 1, 0]),
    "numpy-dataset": lambda: Dataset.from_list(ROWS).with_format("numpy"),
    "transformed-dataset": lambda: Dataset.from_list(
        [row | {"code": row["code"] + "!"} for row in ROWS]
    ).with_transform(lambda batch: batch | {"code": [code[:-1] for code in batch["code"]]}),
    "iterable-dataset": lambda: Dataset.from_list(ROWS).to_iterable_dataset(),
    "dataframe": lambda: pandas.DataFrame(ROWS),
    "arrow-table": lambda: pyarrow.Table.from_pylist(ROWS),
}


@pytest.mark.parametrize("name", SOURCE_FACTORIES)
def test_read_source_returns_same_tasks_for_rows_in_memory_and_file(tmp_path, name):
    [source_input] = list_sources(SOURCE_FACTORIES[name]())
    source = read_source(source_input)
    assert source.tasks == read_source(write_source(tmp_path, ROWS)).tasks
    assert source.origin == read_source(ROWS).origin != read_source(ROWS[::-1]).origin


def test_commands_accept_rows_in_memory(tmp_path):
    dataset = Dataset.from_list(ROWS)
    select(dataset, "main", exclude=ROWS[:1], folder=tmp_path / "out")
    assert read_config_rows(tmp_path / "out", "main") == ROWS[1:]
    assert diff(dataset, tmp_path / "out").configs["main"].removed == ["t0"]
    assert report(ROWS, tmp_path / "report.html").tasks == len(ROWS)


def test_read_source_reads_each_split_as_config():
    splits = DatasetDict(train=Dataset.from_list(ROWS[:2]), test=Dataset.from_list(ROWS[2:]))
    assert list(read_source(splits).configs) == ["train", "test"]
    assert [task.row for task in read_source(splits, config="test").tasks] == ROWS[2:]


def test_read_source_copies_rows_as_json_values():
    rows = [
        {
            "code": b"x = 1",
            "ops": numpy.array(["a", "b"], dtype=object),
            "nested": {"size": numpy.int64(3), "rate": float("nan"), "day": datetime.date(2025, 1, 2)},
        }
    ]
    [task] = read_source(rows).tasks
    assert task.row == {
        "code": "x = 1",
        "ops": ["a", "b"],
        "nested": {"size": 3, "rate": None, "day": "2025-01-02"},
    }
    assert rows[0]["code"] == b"x = 1"


@pytest.mark.parametrize(
    ("source", "error_type", "expected_message"),
    [
        ([], KcurError, "contains no tasks"),
        (ROWS[0], UsageError, "A dict is not a source"),
        (None, UsageError, "A NoneType is not a source"),
        ([ROWS[0], "x = 1"], UsageError, "Row 1 of the list is a str"),
        ([{"code": "x", "model": object()}], KcurError, "Row 0 .* contains a object"),
        ([{"code": b"\xff"}], KcurError, "Row 0 .* can't decode"),
        ([ROWS[0], ROWS[0]], KcurError, "row 1: the id 't0' is also on row 0"),
        (pandas.DataFrame({"code": ["x", 1]}), KcurError, "Give each column one type"),
    ],
)
def test_read_source_names_cause_for_invalid_rows(source, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        read_source(source)


def test_list_sources_distinguishes_rows_from_several_sources(tmp_path):
    splits = DatasetDict(train=Dataset.from_list(ROWS))
    for sources in (["a.jsonl", tmp_path, ROWS], [ROWS, ROWS], [splits, splits["train"]], []):
        assert list_sources(sources) == sources
    assert list_source_paths(["a.jsonl", ROWS, tmp_path]) == ["a.jsonl", str(tmp_path)]
    assert list_source_paths(ROWS) == []
