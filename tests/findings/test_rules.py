import pytest
from msgspec.structs import replace

from kernel_curriculum.findings.record_store import RecordStore
from kernel_curriculum.findings.records import Timing
from kernel_curriculum.findings.rules import evaluate_records, find_defects
from kernel_curriculum.tasks.syntax import hash_syntax
from kernel_curriculum.tasks.task import Task
from tests.support import get_finding_codes, make_program, make_record

CODE = make_program()


def evaluate_finding_codes(record, tolerance=0.01):
    [assessment] = evaluate_records([Task("a", CODE)], RecordStore([record]), tolerance)
    return get_finding_codes(assessment.findings)


def test_evaluate_records_returns_stale_or_missing_without_current_record():
    record = make_record("dry", "1")
    dry_run_record = replace(record, environment=replace(record.environment, device="meta"))
    records = RecordStore([make_record("a", "2"), dry_run_record])
    tasks = [Task("a", CODE), Task("b", CODE), Task("dry", "1")]
    statuses = [assessment.status for assessment in evaluate_records(tasks, records)]
    assert statuses == ["stale", "missing", "missing"]


@pytest.mark.parametrize(
    ("tolerance", "expected_codes"), [(0.01, {"zeros-pass"}), (0.001, set()), (0.0009, {"unstable-output"})]
)
def test_evaluate_records_treats_margin_equal_to_tolerance_as_passing(tolerance, expected_codes):
    record = make_record("a", CODE, margins={"zeros": 0.01, "noise": 0.001})
    assert evaluate_finding_codes(record, tolerance) == expected_codes


@pytest.mark.parametrize(("launch_us", "is_launch_bound"), [(19.0, True), (8.0, False), (None, False)])
def test_evaluate_records_notes_launch_bound_when_launch_time_dominates(launch_us, is_launch_bound):
    record = make_record("a", CODE, eager=Timing(20.0, 1.0, 9, launch_us))
    assert ("launch-bound" in evaluate_finding_codes(record)) == is_launch_bound


@pytest.mark.parametrize(
    ("field", "value", "expected_code"),
    [
        ("zeros", 0.01, "zeros-pass"),
        ("constant", 0.01, "constant-passes"),
        ("input", 0.01, "input-passes"),
        ("nonfinite", True, "nonfinite-output"),
        ("randomness", 0.02, "random-output"),
        ("noise", 0.02, "unstable-output"),
    ],
)
def test_find_defects_reports_one_defect_per_margin(field, value, expected_code):
    record = make_record("a", CODE, margins={field: value})
    assert get_finding_codes(find_defects(record, 0.01)) == {expected_code}


@pytest.mark.parametrize(
    ("margins", "expected_ending"),
    [
        ({"zeros": 0.0}, "an all-zero output passes: its largest error is 0, and the tolerance is 0.01"),
        ({"input": 0.00432}, "its largest error is 0.0043, and the tolerance is 0.01"),
        ({"noise": 0.0102}, "the largest error between two runs is 0.0102, and the tolerance is 0.01"),
        ({"randomness": 1.0}, "the largest error between two runs is 1 or more, and the tolerance is 0.01"),
    ],
)
def test_find_defects_compares_largest_error_with_tolerance_in_detail(margins, expected_ending):
    [defect] = find_defects(make_record("a", CODE, margins=margins), 0.01)
    assert defect.detail.endswith(expected_ending)


def test_hash_syntax_ignores_formatting_comments_and_docstrings():
    reformatted_code = '"""Doc."""\r\ndef f( x ):\r\n  "Doc."\r\n  return (x+1)  # one'
    assert hash_syntax(reformatted_code) == hash_syntax("def f(x):\n    return x + 1")


@pytest.mark.parametrize("expression", ["x + 1.0", "x + True", "1 + x", "x + '1'"])
def test_hash_syntax_differs_for_different_expression(expression):
    assert hash_syntax(f"def f(x):\n    return {expression}") != hash_syntax("def f(x):\n    return x + 1")
