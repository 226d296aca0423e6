import json

import pytest

from kernel_curriculum import select
from tests.curate.samples import (
    make_chain_program,
    make_rows,
    read_config_rows,
    read_task_ids,
    write_source,
)


def test_select_prefixes_only_colliding_ids_with_source_name(tmp_path, output_directory):
    first_path = write_source(tmp_path, make_rows(2), "first")
    second_path = write_source(tmp_path, make_rows(1, n_ops=1), "second")
    select([first_path, second_path], "both", folder=output_directory)
    assert read_task_ids(output_directory, "both") == ["first/t0", "t1", "second/t0"]
    same_name_path = write_source(tmp_path / "other", make_rows(1, n_ops=3), "first")
    select([first_path, same_name_path], "same_name", folder=output_directory)
    assert read_task_ids(output_directory, "same_name") == ["first-1/t0", "t1", "first-2/t0"]


def test_select_converts_mixed_type_column_to_text(tmp_path, output_directory):
    first_path = write_source(tmp_path, [make_rows(1)[0] | {"level": "easy", "weight": 1}], "first")
    row = {
        "_task_id": "u",
        "ops": ["torch.abs"],
        "code": make_chain_program("abs"),
        "level": 2,
        "weight": 0.5,
    }
    result = select([first_path, write_source(tmp_path, [row], "second")], "both", folder=output_directory)
    assert read_config_rows(output_directory, "both")[1] == row | {"ops": '["torch.abs"]', "level": "2"}
    assert any("ops, level" in note for note in result.notes)


@pytest.mark.parametrize("values", [[{"a": 1}, {"a": "x"}], [{}, {}], [[1], ["x"]], [2**60, 0.5]])
def test_select_converts_column_without_parquet_type_to_json_text(output_directory, values):
    rows = [row | {"extra": value} for row, value in zip(make_rows(2), values, strict=True)]
    select(rows, "new", folder=output_directory)
    assert [json.loads(row["extra"]) for row in read_config_rows(output_directory, "new")] == values
