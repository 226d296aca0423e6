import json
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_curriculum import KcurError, add, build
from kernel_curriculum.curriculum.manifest import read_manifest
from kernel_curriculum.release.parquet import table_writer
from kernel_curriculum.release.parquet.arrow_arrays import build_arrow_array
from kernel_curriculum.tasks.task import hash_code
from tests.curricula import capture_error, create_curriculum, make_task_rows, write_input_file


def make_rows_with_column(values):
    return [{**row, "x": value} for row, value in zip(make_task_rows(len(values)), values, strict=True)]


def make_nested_value(depth, wrap):
    return wrap(make_nested_value(depth - 1, wrap)) if depth else 1


def is_equivalent(expected, actual):
    """Compare types and values, except that an absent key may read as null, and 1 as 1.0."""
    if isinstance(expected, dict):
        return expected.keys() <= actual.keys() and all(
            is_equivalent(expected.get(key), actual[key]) for key in actual
        )
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(is_equivalent, expected, actual))
    if (type(expected), type(actual)) == (int, float):
        return expected == actual
    return repr(expected) == repr(actual)


def read_parquet_rows(release):
    """Return the rows of the config `main`, after asserting that the card's schema matches the file."""
    table = pq.read_table(release / "data/main/train.parquet")
    info = datasets.DatasetInfo._from_yaml_dict(DatasetCard.load(release / "README.md").data.dataset_info[0])
    assert info.features == datasets.Features.from_arrow_schema(table.schema)
    assert info.splits["train"].num_examples == len(table)
    return table.to_pylist()


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-02", "2024-01-02T03:04:05Z", "", None, "\0"],
        [2**63 - 1, -(2**63), 2**53 + 1],
        [2**64 - 1, 0],
        [-0.0, 5e-324, 1e308, None],
        [True, None, False] * 5,
        [None, None],
        [[], [None], None],
        [[[1], None, []], [[2]]],
        [{"a": {"b": ["c"]}}, None, {"a": None}],
        [make_nested_value(32, lambda inner: [inner])],
        [make_nested_value(32, lambda inner: {"k": inner})],
    ],
)
def test_load_dataset_returns_source_types_and_values(tmp_path, values):
    rows = make_rows_with_column(values)
    release = build(create_curriculum(tmp_path, main=rows)).output
    dataset = datasets.load_dataset(str(release), split="train", cache_dir=tmp_path / "cache")
    assert repr(dataset.to_list()) == repr(rows)


def test_build_uses_final_schema_when_columns_change_after_first_batch(tmp_path):
    rows = make_task_rows(600, padding="x" * 20_000, number=1, empty={}, nullable=None)
    rows[-1] |= {"number": 0.5, "empty": {"k": 1}, "nullable": "text", "late": [1]}
    release = build(create_curriculum(tmp_path, main=rows)).output
    actual_rows = read_parquet_rows(release)
    assert is_equivalent(rows, actual_rows)
    assert list(actual_rows[0]) == list(rows[-1])
    metadata = pq.read_metadata(release / "data/main/train.parquet")
    assert metadata.num_row_groups > 1
    assert metadata.row_group(0).column(0).has_offset_index
    task_index = pq.read_table(release / "data/task_index/train.parquet")
    assert task_index["position"].to_pylist() == list(range(600))


def test_task_index_lists_every_task(tmp_path):
    rows = [{"_task_id": "a", "code": "x", "ops": ["p", "q"]}, {"_task_id": "b", "code": "y"}]
    release = build(create_curriculum(tmp_path, one=rows, two=rows[1:])).output
    assert pq.read_table(release / "data/task_index/train.parquet").to_pydict() == {
        "config": ["one", "one", "two"],
        "position": [0, 1, 0],
        "_task_id": ["a", "b", "b"],
        "code_sha256": list(map(hash_code, "xyy")),
        "n_ops": [2, None, None],
        "level": ["L2", None, None],
    }
    manifest = read_manifest(release)
    assert (list(manifest.configs), list(manifest.derived_configs)) == (["one", "two"], ["task_index"])


@pytest.mark.parametrize(
    ("values", "expected_line", "expected_message"),
    [
        ([1, None, "1"], 3, "column 'x': a string here, but a number before"),
        ([True, 1], 2, "column 'x'"),
        (["ab", ["a", "b"]], 2, "column 'x'"),
        ([{"a": [1]}, {"a": [[1]]}], 2, "column 'x.a[]'"),
        ([0.5, 2**53 + 1], 2, "2^53"),
        ([2**53 + 1, 0.5], 2, "2^53"),
        ([0, 2**64], 2, "64 bits"),
        ([-1, 2**63], 2, "64 bits"),
        ([{"a\0b": 1}], 1, "a column with this name"),
        ([None, {}], 2, "column 'x': the object is empty in every row"),
        ([make_nested_value(33, lambda inner: [inner])], 1, "more than 32 levels deep"),
        ([{f"k{index}": 0} for index in range(1100)], 998, "over 1,000 different keys"),
    ],
)
def test_add_rejects_value_that_parquet_cannot_store(tmp_path, values, expected_line, expected_message):
    input_path = write_input_file(tmp_path, "main", make_rows_with_column(values))
    [problem] = capture_error(add, input_path, tmp_path / "new").problems
    assert problem.line == expected_line
    assert expected_message in problem.message


def test_add_reports_line_of_empty_object_when_another_column_is_invalid(tmp_path):
    rows = make_task_rows(2)
    rows[1] |= {"mixed": [1, "1"], "x": [None, {"empty": {}}]}
    problems = capture_error(add, write_input_file(tmp_path, "main", rows), tmp_path / "new").problems
    assert [problem.line for problem in problems] == [2, 2]


@pytest.mark.parametrize(
    "corrupt_values",
    [lambda values: values[::-1], lambda values: [int(value) for value in values]],
    ids=["reordered", "truncated"],
)
def test_build_writes_no_release_when_parquet_reads_back_differently(tmp_path, monkeypatch, corrupt_values):
    def build_corrupt_array(column_type, values):
        if column_type.kind == "float":
            return pa.array(corrupt_values(values), pa.float64())
        return build_arrow_array(column_type, values)

    monkeypatch.setattr(table_writer, "build_arrow_array", build_corrupt_array)
    curriculum = create_curriculum(tmp_path, main=make_rows_with_column([1.5, 2.0]))
    assert "did not read back" in str(capture_error(build, curriculum))
    assert not (curriculum / "release").exists()


STRINGS = st.text(st.characters(), max_size=4)
KEYS = st.sampled_from(["a", "b", "_type", "dtype", "a.b", "1e3", "null", "\n---\n"]) | STRINGS
SCALARS = [st.booleans(), st.integers(-(2**65), 2**65), st.integers(-9, 9) | st.floats(), STRINGS, st.none()]
JSON_VALUES = st.recursive(
    st.one_of(SCALARS), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=5
)
# This generates one strategy per column, because independent rows would almost always have conflicting types.
COLUMN_STRATEGIES = st.recursive(
    st.sampled_from([*SCALARS, JSON_VALUES]),
    lambda inner: (
        inner.map(lambda item: st.lists(item | st.none(), max_size=3))
        | st.dictionaries(KEYS, inner, max_size=2).map(lambda keys: st.fixed_dictionaries({}, optional=keys))
    ),
    max_leaves=4,
)
ROWS = st.dictionaries(KEYS, COLUMN_STRATEGIES, min_size=1, max_size=3).flatmap(
    lambda columns: st.lists(st.fixed_dictionaries({}, optional=columns), min_size=1, max_size=5)
)


def test_arbitrary_rows_round_trip_exactly_unless_rejected():
    outcomes = []

    @settings(derandomize=True, deadline=None, max_examples=200, database=None)
    @given(ROWS)
    def check_round_trip(extra_columns):
        base_rows = make_task_rows(len(extra_columns))
        rows = [row | columns for row, columns in zip(base_rows, extra_columns, strict=True)]
        with tempfile.TemporaryDirectory() as parent:
            try:
                curriculum = create_curriculum(Path(parent), main=rows)
            except KcurError as error:
                assert error.problems and all(problem.line for problem in error.problems)
                outcomes.append("rejected")
                return
            assert is_equivalent(json.loads(json.dumps(rows)), read_parquet_rows(build(curriculum).output))
            outcomes.append("exact")

    check_round_trip()
    assert outcomes.count("exact") > 100
    assert outcomes.count("rejected") > 5
