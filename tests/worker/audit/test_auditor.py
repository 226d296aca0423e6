import pytest

from kernel_curriculum import verify
from tests.support import get_finding_codes, index_by_task_id, make_program, write_jsonl, write_tasks
from tests.worker.audit.cases import CASES_WITH_PASSING_MUTANT, DEFECT_CASES, NOTE_CASES


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    programs = {name: code for name, (code, _) in DEFECT_CASES.items()}
    return write_tasks(tmp_path_factory.mktemp("cases") / "cases.jsonl", programs)


@pytest.fixture(scope="module")
def tasks(source, device):
    return index_by_task_id(verify(source, device=device, output=source.with_name("records.jsonl")))


@pytest.mark.parametrize("name", DEFECT_CASES)
def test_audit_reports_expected_defects(tasks, name):
    assert tasks[name].failure is None
    expected_codes = DEFECT_CASES[name][1] | (
        {"mutant-passes"} if name in CASES_WITH_PASSING_MUTANT else set()
    )
    assert get_finding_codes(tasks[name].defects) == expected_codes


@pytest.mark.parametrize("note", NOTE_CASES)
def test_audit_reports_note_only_for_positive_case(tasks, note):
    positive_case, negative_case = NOTE_CASES[note]
    assert note in get_finding_codes(tasks[positive_case].findings)
    assert note not in get_finding_codes(tasks[negative_case].findings)


def test_defect_lists_affected_modes(tasks):
    assert [defect.modes for defect in tasks["normalizes normal inputs"].defects] == [
        ("eval",),
        ("eval", "train"),
    ]
    assert [defect.modes for defect in tasks["dropout"].defects] == [("train",)]
    assert [defect.modes for defect in tasks["input within tolerance"].defects] == [("eval", "train")]


def test_safe_range_spans_dtype_tolerance_to_smallest_trivial_margin(tasks):
    safe_range = tasks["input within tolerance"].safe_range
    assert safe_range.low == 1e-4
    assert 7e-4 < safe_range.high < 1e-3
    assert tasks["bfloat16"].safe_range.low == 1e-2
    assert tasks["mask"].safe_range.low == 0
    for name in (
        "ignores input",
        "nan",
        "torch noise",
        "output depends on call count",
        "global input",
        "none",
    ):
        assert tasks[name].safe_range is None


def test_profile_describes_forward_pass(tasks):
    linear, recurrent = tasks["linear"].profile, tasks["recurrent"].profile
    assert [str(leaf) for leaf in linear.inputs + linear.outputs] == ["float32[64, 64]", "float32[64, 32]"]
    assert (linear.parameters, linear.flops, linear.traced_ops) == (65 * 32, 2 * 64 * 64 * 32, 1)
    assert recurrent.flops >= 2 * 5 * 4 * (4 * 16) * (8 + 16)
    assert "lstm" in recurrent.operators


def test_verify_reuses_records_when_tolerance_or_mode_changes(source, tasks, device):
    records_path = source.with_name("records.jsonl")
    original_bytes = records_path.read_bytes()
    result = verify(source, device=device, output=records_path, tolerance=2e-4, mode="eval")
    assert result.summary.reused == result.summary.programs
    assert records_path.read_bytes() == original_bytes
    assert not index_by_task_id(result)["input within tolerance"].defects
    assert not index_by_task_id(result)["dropout"].defects
    assert index_by_task_id(result)["all false"].defects


def test_audit_reports_same_defects_when_isolated_with_different_seed(source, tasks, device):
    isolated_result = verify(source, device=device, isolate=True, seed=7)
    assert {task.task_id: get_finding_codes(task.defects) for task in isolated_result.tasks} == {
        name: get_finding_codes(task.defects) for name, task in tasks.items()
    }


def test_dry_run_reports_shapes_without_defects(source, tasks):
    result = verify(source)
    dry_run_tasks = index_by_task_id(result)
    assert not result.summary.judged_values
    assert not result.summary.defective
    assert set(result.summary.statuses) == {"ok", "skipped"}
    assert (
        dry_run_tasks["shape depends on values"].status == dry_run_tasks["python float"].status == "skipped"
    )
    for name in ("linear", "lazy", "recurrent", "nested", "numpy input"):
        assert dry_run_tasks[name].profile.outputs == tasks[name].profile.outputs
        assert dry_run_tasks[name].profile.parameters == tasks[name].profile.parameters


def test_verify_reports_notes_for_mislabeled_duplicate(tmp_path):
    layers = "self.act = nn.Sigmoid()\nself.unused = nn.GELU()"
    code = make_program("return self.act(x).clamp(0.4) * 3", init=layers)
    rows = [
        {"code": code, "ops": ["torch.sigmoid", "torch.clip", "mul"]},
        {"code": f"# reformatted\n{code}", "ops": ["F.sigmoid", "nn.GELU", "torch.cumsum"]},
        {"code": code.replace("0.4", "0.5"), "ops": "Bare_3"},
    ]
    first, second, third = verify(write_jsonl(tmp_path / "tasks.jsonl", rows)).tasks
    assert first.findings == third.findings == []
    assert {finding.code: finding.detail for finding in second.findings} == {
        "label-mismatch": "the program never uses nn.GELU, torch.cumsum",
        "duplicate": "the same program as 0",
    }


def test_verify_reports_host_output_only_for_tensors(tmp_path, device):
    programs = {
        "host": make_program("return x * 3, torch.arange(3)"),
        "scalar": make_program("return x * 3, 3"),
    }
    tasks = index_by_task_id(
        verify(write_tasks(tmp_path / "tasks.jsonl", programs), device=device.replace("cpu", "meta"))
    )
    assert "host-output" in get_finding_codes(tasks["host"].findings)
    assert "host-output" not in get_finding_codes(tasks["scalar"].findings)
