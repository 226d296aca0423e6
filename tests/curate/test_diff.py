import json
import random
import shutil

import pytest

from kernel_curriculum import KcurError, add, diff
from tests.curate.samples import encode_parquet, make_chain_program, make_rows, write_source
from tests.support import run_kcur


def diff_rows(tmp_path, old_rows, new_rows):
    result = diff(write_source(tmp_path, old_rows, "a"), write_source(tmp_path, new_rows, "b"))
    [config_diff] = result.configs.values()
    return config_diff


def compute_longest_increasing_length(values):
    """Return the length of the longest increasing subsequence of `values`."""
    lengths = []
    for value in values:
        prefix_lengths = (length for length, earlier in zip(lengths, values, strict=False) if earlier < value)
        lengths.append(1 + max(prefix_lengths, default=0))
    return max(lengths)


def test_diff_classifies_each_kind_of_change(tmp_path):
    old_rows = make_rows(6)
    new_rows = [
        old_rows[5],
        old_rows[0],
        old_rows[1] | {"code": make_chain_program("abs")},
        old_rows[3] | {"note": "x"},
        *make_rows(1, prefix="n"),
        old_rows[4],
    ]
    result = diff_rows(tmp_path, old_rows, new_rows)
    assert (result.added, result.removed, result.reordered, result.unchanged) == (["n0"], ["t2"], ["t5"], 3)
    assert [(task.task_id, task.columns) for task in result.changed] == [("t1", ["code"]), ("t3", ["note"])]
    assert "\n+        return torch.abs(x) * 3\n" in result.changed[0].diff


@pytest.mark.parametrize("seed", range(10))
def test_diff_reports_minimal_set_of_reordered_tasks(tmp_path, seed):
    old_rows = make_rows(9)
    new_rows = random.Random(seed).sample(old_rows, 9)
    reordered_ids = diff_rows(tmp_path, old_rows, new_rows).reordered
    assert [row for row in new_rows if row["_task_id"] not in reordered_ids] == [
        row for row in old_rows if row["_task_id"] not in reordered_ids
    ]
    assert len(reordered_ids) == 9 - compute_longest_increasing_length([row["_task_id"] for row in new_rows])


def test_diff_aligns_rows_without_ids_after_insertion(tmp_path):
    old_rows = make_rows(5, prefix=None)
    old_rows.append(old_rows[1])
    edited_row = old_rows[3] | {"code": make_chain_program("abs")}
    new_rows = [{"code": make_chain_program("erf")}, *old_rows[:3], edited_row, *old_rows[4:]]
    result = diff_rows(tmp_path, old_rows, new_rows)
    assert (result.added, result.removed, result.reordered) == (["0"], [], [])
    assert [task.task_id for task in result.changed] == ["4"]


def test_diff_finds_no_change_between_jsonl_and_equivalent_parquet(tmp_path):
    rows = make_rows(2)
    rows[0] |= {"weight": 1, "note": "only in this row"}
    rows[1] |= {"weight": 0.5}
    (tmp_path / "b.parquet").write_bytes(encode_parquet(rows))
    assert not diff(write_source(tmp_path, rows), tmp_path / "b.parquet").differs


def test_diff_compares_curricula_by_config_name_and_pinned_bytes(tmp_path):
    old_directory, new_directory = tmp_path / "a", tmp_path / "b"
    old_files = [write_source(tmp_path, make_rows(2), name) for name in ("same", "reformatted", "removed")]
    add(old_files, folder=old_directory)
    (tmp_path / "reformatted.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in make_rows(2)))
    add([*old_files[:2], write_source(tmp_path, make_rows(1), "new")], folder=new_directory)
    configs = diff(old_directory, new_directory).configs
    assert {name: (config.differs, config.only_in) for name, config in configs.items()} == {
        "same": (False, None),
        "reformatted": (True, None),
        "removed": (True, "a"),
        "new": (True, "b"),
    }
    assert (configs["removed"].removed, configs["reformatted"].changed) == (["t0", "t1"], [])
    assert not diff(old_directory, new_directory, config="same").differs
    assert not diff(tmp_path / "removed.jsonl", old_directory).differs
    with pytest.raises(KcurError, match="--config: same, reformatted, removed"):
        diff(old_directory, tmp_path / "new.jsonl")


def test_diff_command_exits_with_1_only_when_hub_commit_differs(tmp_path, hub):
    rows = make_rows(2)
    first_commit = hub.create_commit("ada/tasks", {"tasks.parquet": encode_parquet(rows)})
    rows[1]["code"] += "# \x1b[2J\n"
    second_commit = hub.create_commit("ada/tasks", {"tasks.parquet": encode_parquet(rows)})
    old_uri, new_uri = (f"hf://datasets/ada/tasks@{commit}" for commit in (first_commit, second_commit))
    process = run_kcur("diff", old_uri, new_uri)
    assert process.returncode == 1
    assert "+# \\x1b[2J" in process.stdout
    process = run_kcur("diff", new_uri, write_source(tmp_path, rows), "--json")
    assert (process.returncode, json.loads(process.stdout)["configs"]["tasks"]["changed"]) == (0, [])


def test_diff_reports_location_of_invalid_line_among_shared_lines(tmp_path):
    old_path, new_path = write_source(tmp_path, make_rows(3), "a"), tmp_path / "b.jsonl"
    first_line, *other_lines = old_path.read_text().splitlines(keepends=True)
    for line, expected_message in [
        ('{"a": 1, "a": 2}\n', "'a' is duplicated"),
        (first_line, "also on line 1"),
    ]:
        new_path.write_text("".join([first_line, "\n", line, *other_lines]))
        with pytest.raises(KcurError, match=rf"b\.jsonl:3: .*{expected_message}"):
            diff(old_path, new_path)


def test_diff_derives_ids_independently_for_each_source(tmp_path):
    old_rows = [row | {"uuid": f"u{index}"} for index, row in enumerate(make_rows(3, prefix=None))]
    new_rows = [old_rows[0], old_rows[1] | {"code": make_chain_program("abs")}, old_rows[2]]
    result = diff_rows(tmp_path, old_rows, new_rows)
    assert ([task.task_id for task in result.changed], result.unchanged) == (["u1"], 2)


@pytest.mark.parametrize(
    ("relative_path", "original_text"), [("original/tasks.jsonl", "tanh"), ("manifest.json", '"rows": 2')]
)
def test_diff_rejects_corrupted_copy_of_curriculum(tmp_path, relative_path, original_text):
    add(write_source(tmp_path, make_rows(2), "tasks"), folder=tmp_path / "a")
    copied_file = shutil.copytree(tmp_path / "a", tmp_path / "b") / relative_path
    assert not diff(tmp_path / "a", tmp_path / "b").differs
    copied_file.write_text(copied_file.read_text().replace(original_text, original_text + "0"))
    with pytest.raises(KcurError, match="differs from the manifest"):
        diff(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("old_value", "new_value", "expected_columns"),
    [
        (True, 1, [["value"]]),
        (0.0, False, [["value"]]),
        ({"a": [True]}, {"a": [1]}, [["value"]]),
        ({"a": [1], "b": True}, {"b": True, "a": [1.0]}, []),
    ],
)
def test_diff_distinguishes_booleans_from_numbers(tmp_path, old_value, new_value, expected_columns):
    [row] = make_rows(1)
    result = diff_rows(tmp_path, [row | {"value": old_value}], [row | {"value": new_value}])
    assert [change.columns for change in result.changed] == expected_columns
