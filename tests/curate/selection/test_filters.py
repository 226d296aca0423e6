import pytest

from kernel_curriculum import KcurError
from kernel_curriculum.findings.record_store import read_records
from kernel_curriculum.findings.records import Ambiguity, Failure
from tests.curate.samples import (
    OPS,
    make_chain_program,
    make_gpu_environment,
    make_row_record,
    make_rows,
    read_manifest_entry,
    read_task_ids,
    write_source,
)
from tests.support import make_mutant, make_program, make_record


def test_select_excludes_invalid_and_duplicate_tasks_by_default(runner, output_directory):
    rows = make_rows(6)
    rows += [{"_task_id": f"copy{index}", "code": f'"""Copy."""\n{rows[index]["code"]}'} for index in (0, 1)]
    records = [
        make_row_record(rows[0]),
        make_row_record(rows[1], margins={"zeros": 1e-3}),
        make_row_record(rows[2], status="error", failure=Failure("forward", "bad shape")),
        make_row_record(rows[3], status="skipped"),
        make_record("t4", "previous code", margins={"zeros": 0.0}),
    ]
    assert runner.select_ids(rows, records) == ["t0", "t4", "t5"]
    assert {task.task_id: (task.reason, task.match) for task in runner.result.excluded} == {
        "t1": ("defective: zeros-pass", None),
        "t2": ("broken (error: forward: bad shape)", None),
        "t3": ("skipped", None),
        "copy1": ("defective: zeros-pass", None),
        "copy0": ("duplicate of t0", "t0"),
    }
    assert runner.result.unverified == 2
    assert any("CPU" in note for note in runner.result.notes)
    assert [record.task_ids for record in read_records(output_directory / "verification.jsonl")] == [["t0"]]
    assert runner.select_ids(rows, records, tolerance=1e-4) == ["t0", "t1", "t4", "t5"]
    assert runner.select_ids(rows, records, keep_duplicates=True) == ["t0", "t4", "t5", "copy0"]
    assert runner.select_ids(rows, records, keep_defects=True) == [f"t{index}" for index in range(6)]


def test_select_excludes_empty_program(runner):
    assert runner.select_ids([{"_task_id": "empty", "code": ""}, *make_rows(1)]) == ["t0"]
    assert [exclusion.task_id for exclusion in runner.result.excluded] == ["empty"]


def test_exclude_reports_matching_task_without_running_code(runner, tmp_path):
    evaluation_directory, marker_path = tmp_path / "benchmark", tmp_path / "executed"
    evaluation_directory.mkdir()
    preamble = f"open({str(marker_path)!r}, 'w')"
    (evaluation_directory / "wave.py").write_text(
        make_program("y = x.tanh()\nreturn 7 * y.sin()", inputs="[torch.rand(2)]", preamble=preamble)
    )
    rows = [*make_rows(3), {"_task_id": "writes", "code": make_chain_program("abs", preamble=preamble)}]
    assert runner.select_ids(rows, exclude=evaluation_directory) == ["t1", "t2", "writes"]
    [exclusion] = runner.result.excluded
    assert (exclusion.task_id, exclusion.match, exclusion.match_source) == ("t0", "wave", "benchmark")
    assert not marker_path.exists()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("holdout_count", [4, 6])
def test_holdout_shares_no_computation_with_main_config(runner, output_directory, seed, holdout_count):
    rows = [
        {"_task_id": f"{op}-{size}", "code": make_chain_program(op, inputs=f"[torch.randn({size})]")}
        for op in OPS
        for size in (8, 16, 32)
    ]
    main_ids = runner.select_ids(rows, holdout=holdout_count, seed=seed)
    holdout_ids = read_task_ids(output_directory, "selected_holdout")
    assert (len(holdout_ids), len(main_ids)) == (holdout_count, 18)
    assert len(runner.result.excluded) == 6 - holdout_count
    main_ops = {task_id.split("-")[0] for task_id in main_ids}
    assert not main_ops & {task_id.split("-")[0] for task_id in holdout_ids}


@pytest.mark.parametrize(
    ("code", "variants"),
    [
        ("mutant-passes", {"mutants": [make_mutant()]}),
        ("exact-answer-fails", {"exact": 0.05}),
        ("ambiguous-output", {"ambiguity": Ambiguity("eigh", 3, 0.9)}),
        ("no-compute", {"only_views": True}),
    ],
)
def test_select_filters_on_defect_from_mutation_testing(runner, code, variants):
    rows = make_rows(2)
    records = [make_row_record(rows[0]), make_row_record(rows[1], variants=variants)]
    assert runner.select_ids(rows, records) == ["t0"]
    assert runner.result.excluded[0].reason == f"defective: {code}"
    assert any("--keep-repairable" in note for note in runner.result.notes)
    assert runner.select_ids(rows, records, keep_defects=True, where=f"{code!r} in defects") == ["t1"]


def test_keep_repairable_drops_only_tasks_that_do_not_run(runner, output_directory):
    rows = make_rows(4)
    fields = [{}, {"margins": {"zeros": 0.0}}, {"status": "crash"}, {"status": "skipped"}]
    records = [make_row_record(row, **each) for row, each in zip(rows, fields, strict=True)]
    assert runner.select_ids(rows, records, keep_repairable=True) == ["t0", "t1"]
    assert any(f"kcur repair {output_directory} --cpu" in note for note in runner.result.notes)
    assert read_manifest_entry(output_directory, "selected")["recipe"]["options"]["keep_repairable"] is True
    assert len(read_records(output_directory / "verification.jsonl")) == 2


def test_select_reports_partly_checked_tasks(runner, output_directory):
    rows = make_rows(2)
    records = [make_row_record(rows[0]), make_row_record(rows[1], variants=None)]
    assert runner.select_ids(rows, records) == ["t0", "t1"]
    assert runner.result.partly_checked == runner.result.recipe.partly_checked == 1
    assert "sound" not in [step.filter for step in runner.result.steps]
    assert any("not tested with mutants" in note for note in runner.result.notes)
    assert runner.select_ids(rows, records, where="'partly-checked' not in notes") == ["t0"]


def test_select_replaces_partly_checked_record_of_curriculum(runner, output_directory):
    [row] = make_rows(1)
    for record in (make_row_record(row, variants=None), make_row_record(row, seed=1), make_row_record(row)):
        runner.select_ids([row], [record])
    assert [record.seed for record in read_records(output_directory / "verification.jsonl")] == [1]


def test_select_prefers_fully_checked_cpu_record_to_partly_checked_gpu_record(runner):
    rows = make_rows(2)
    records = [
        make_row_record(rows[1], variants=None, environment=make_gpu_environment("H100")),
        make_row_record(rows[1], variants={"mutants": [make_mutant()]}),
    ]
    assert runner.select_ids(rows, records) == ["t0"]


@pytest.mark.parametrize(
    ("records", "expected_cause"),
    [
        ([], "no records"),
        ([make_record("other", "other code")], "other programs"),
        ([make_record("t0", "old code")], "different code"),
    ],
)
def test_select_rejects_verified_file_that_matches_no_task(runner, output_directory, records, expected_cause):
    with pytest.raises(KcurError, match=f"records.jsonl matches no task of source: .*{expected_cause}"):
        runner.select_ids(make_rows(2), records)
    assert not output_directory.exists()


def test_exclude_reports_programs_that_cannot_be_analyzed(runner, tmp_path):
    evaluation_rows = [{"_task_id": "benchmark", "code": make_program("return x +")}]
    rows = [*make_rows(1), {"_task_id": "unknown", "code": make_program("return x - - -")}]
    assert runner.select_ids(rows, exclude=write_source(tmp_path, evaluation_rows, "evaluation")) == ["t0"]
    assert [(task.task_id, task.kind) for task in runner.result.excluded] == [("unknown", "unanalyzed")]
    unanalyzed_tasks = [(task.task_id, task.is_evaluation_task) for task in runner.result.unanalyzed]
    assert unanalyzed_tasks == [("benchmark", True), ("unknown", False)]
    assert sum("could not analyze" in note for note in runner.result.notes) == 2
