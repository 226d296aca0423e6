import hashlib
import json
import shutil

import pytest

from kernel_curriculum import KcurError, UsageError, add, build, patch, select, validate
from kernel_curriculum.findings.record_store import read_records
from kernel_curriculum.findings.records import Timing
from kernel_curriculum.release.dataset_card.changelog import describe_recipe
from tests.curate.samples import (
    OPS,
    make_chain_program,
    make_gpu_environment,
    make_row_record,
    make_rows,
    read_config_rows,
    read_manifest_entry,
    read_task_ids,
    write_complete_card,
    write_source,
)
from tests.curricula import read_directory_files
from tests.support import make_record, run_kcur


def test_select_reproduces_kernel_rlm_level_1_bytes(test_data, output_directory):
    options = ["--name", "lvl1_seed42", "--level", 1, "--count", 50, "--seed", 42, "--keep-duplicates"]
    process = run_kcur("select", test_data / "ops6k.parquet", *options, "--dir", output_directory, "--json")
    assert json.loads(process.stdout)["config"] == "lvl1_seed42"
    path = "original/lvl1_seed42.jsonl"
    assert (output_directory / path).read_bytes() == (test_data / "v1_release" / path).read_bytes()


def test_select_writes_same_bytes_for_any_directory_and_hash_seed(tmp_path):
    source_path = write_source(tmp_path, make_rows(40, prefix=None))
    evaluation_path = write_source(tmp_path, make_rows(3), "evaluation")
    shutil.copytree(tmp_path, tmp_path / "copy")
    options = ["--name", "a_b", "--count", 9, "--holdout", 4, "--seed", 5, "--order", "easy-first"]
    for hash_seed, parent in (("1", tmp_path), ("2", tmp_path / "copy")):
        paths = [
            parent / source_path.name,
            "--exclude",
            parent / evaluation_path.name,
            "--dir",
            parent / "curriculum",
        ]
        assert run_kcur("select", *paths, *options, env={"PYTHONHASHSEED": hash_seed}).returncode == 0
    directory = tmp_path / "curriculum"
    assert read_directory_files(directory) == read_directory_files(tmp_path / "copy/curriculum")
    recipe = read_manifest_entry(directory, "a_b")["recipe"]
    assert recipe["sources"] == [
        {"sha256": hashlib.sha256(source_path.read_bytes()).hexdigest(), "tasks": 40}
    ]
    assert recipe["options"].items() >= {"count": 9, "holdout": 4, "seed": 5, "order": "easy-first"}.items()
    assert recipe["dropped"] == {"evaluation-match": 3}
    assert sorted(read_task_ids(directory, "a_b_holdout")) == [
        f"a-b-holdout-000{index}" for index in range(4)
    ]


def test_select_samples_same_tasks_as_earlier_versions_for_fixed_seed(runner, output_directory):
    assert runner.select_ids(make_rows(30), count=4, seed=1, holdout=2) == ["t4", "t19", "t29", "t27"]
    assert read_task_ids(output_directory, "selected_holdout") == ["t20", "t7"]


def test_select_writes_same_tasks_and_ids_for_every_order(runner, output_directory):
    rows = [row for op_count in (3, 1, 2) for row in make_rows(5, prefix=None, n_ops=op_count)]
    rows_by_order = {}
    for order in ("drawn", "source", "easy-first", "hard-first"):
        runner.select_ids(rows, count=10, order=order)
        rows_by_order[order] = read_config_rows(output_directory, "selected")
    for ordered_rows in rows_by_order.values():
        assert sorted(map(str, ordered_rows)) == sorted(map(str, rows_by_order["drawn"]))
    programs = [row["code"] for row in rows_by_order["source"]]
    assert programs == [row["code"] for row in rows if row["code"] in programs]
    assert programs != [row["code"] for row in rows_by_order["drawn"]]
    op_counts = [row["_n_ops"] for row in rows_by_order["easy-first"]]
    assert op_counts == sorted(op_counts) == [row["_n_ops"] for row in rows_by_order["hard-first"]][::-1]


def test_select_warns_when_task_was_verified_in_one_mode(runner):
    rows, environment = make_rows(2), make_gpu_environment("H100")
    records = [
        make_row_record(rows[0], modes=("eval",), environment=environment),
        make_row_record(rows[1], environment=environment),
    ]
    runner.select_ids(rows, records)
    [note] = [note for note in runner.result.notes if "verified" in note]
    assert note.startswith("1 of the 2 selected tasks were verified in eval mode only")


def test_select_copies_records_under_new_ids_without_replacing_existing_records(runner, output_directory):
    [row] = make_rows(1, prefix=None)
    runner.select_ids([row], [make_record("0", row["code"], eager=Timing(5, 1, 9))])
    gpu_record = make_record("0", row["code"], environment=make_gpu_environment("H100"))
    runner.select_ids([row], [make_record("0", row["code"]), gpu_record])
    records = read_records(output_directory / "verification.jsonl")
    records_by_hardware = {record.environment.hardware: record for record in records}
    assert records_by_hardware["cpu"].eager.median_us == 5
    assert records_by_hardware["H100"].task_ids == ["selected-0000"]


def test_select_requires_holdout_when_config_already_has_one(runner):
    runner.select_ids(make_rows(9), holdout=2)
    with pytest.raises(KcurError, match="selected_holdout was held out"):
        runner.select_ids(make_rows(9))


def test_select_inherits_tasks_attributions_and_patches_from_curriculum(tmp_path, output_directory):
    source_directory = tmp_path / "upstream"
    files = [write_source(tmp_path, make_rows(3), "a"), write_source(tmp_path, make_rows(3)[::-1], "b")]
    add(files, folder=source_directory)
    write_complete_card(source_directory)
    (tmp_path / "fix.py").write_text(make_chain_program("abs"))
    patch("t1", tmp_path / "fix.py", reason="It saturated.", folder=source_directory)
    select(source_directory, "all", folder=output_directory, keep_duplicates=True)
    assert read_task_ids(output_directory, "all") == ["t0", "t1", "t2"]
    card = (build(output_directory).output / "README.md").read_text()
    assert "Test source" in card and "It saturated" in card and str(tmp_path) not in card
    select(source_directory, "only_b", config="b", folder=output_directory)
    assert read_task_ids(output_directory, "only_b") == ["t2", "t1", "t0"]


def test_select_uses_traced_op_count_when_source_has_no_ops(runner, output_directory):
    rows = [{"_task_id": op, "code": make_chain_program(op)} for op in OPS[:2]]
    with pytest.raises(KcurError, match="traced_ops"):
        runner.select_ids(rows, level=1)
    with pytest.raises(KcurError, match="Cannot order the tasks by difficulty"):
        runner.select_ids(rows, order="easy-first")
    records = [make_row_record(row, profile={"traced_ops": count}) for count, row in enumerate(rows, 1)]
    assert runner.select_ids(rows, records, where="traced_ops == 2") == ["sin"]
    assert read_config_rows(output_directory, "selected")[0]["_traced_ops"] == 2
    assert any("no level" in note for note in runner.result.notes)


def test_select_warns_when_card_is_blank(runner):
    runner.select_ids(make_rows(1))
    assert "card.yaml" in runner.result.notes[-1]


def test_select_reports_count_after_each_filter_when_too_few_tasks_remain(tmp_path, output_directory):
    rows = [*make_rows(5, prefix=None), *make_rows(2, prefix=None), *make_rows(3, prefix=None, n_ops=1)]
    options = ["--name", "a", "--level", 2, "--count", 6, "--dir", output_directory]
    process = run_kcur("select", write_source(tmp_path, rows), *options)
    assert process.returncode == 1
    assert "10 read; 7 after --level L2; 5 after distinct." in process.stderr
    assert not output_directory.exists()


def test_select_requires_replace_to_change_existing_config(tmp_path, output_directory):
    source_path = write_source(tmp_path, make_rows(9))
    select(source_path, "a", count=3, folder=output_directory)
    original_files = read_directory_files(output_directory)
    assert select(source_path, "a", count=3, folder=output_directory).configs[0].outcome == "unchanged"
    with pytest.raises(KcurError, match="--replace"):
        select(source_path, "a", count=3, seed=1, holdout=1, folder=output_directory)
    assert read_directory_files(output_directory) == original_files
    assert validate(output_directory).ok


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"count": 0}, UsageError),
        ({"level": 4}, UsageError),
        ({"order": "random"}, UsageError),
        ({"tolerance": float("nan")}, UsageError),
        ({"config": "missing"}, KcurError),
        ({"verified": "missing.jsonl"}, KcurError),
        ({"holdout": 3}, KcurError),
    ],
)
def test_select_writes_nothing_when_option_is_invalid(runner, output_directory, options, expected_error):
    with pytest.raises(expected_error):
        runner.select_ids(make_rows(3), **options)
    assert not output_directory.exists()


def test_describe_recipe_ignores_unknown_recipe_keys(runner, output_directory):
    runner.select_ids(make_rows(9), count=3, seed=7, level=2, where="n_ops > 1", holdout=1)
    recipe = read_manifest_entry(output_directory, "selected")["recipe"] | {"unknown_key": True}
    description = " ".join(describe_recipe(recipe))
    for expected_text in ("level L2", "n_ops > 1", "Sampled 3 tasks with seed 7", "selected_holdout"):
        assert expected_text in description
    with pytest.raises(KcurError, match="`recipe` is malformed"):
        describe_recipe(recipe | {"sources": 1})
