import pytest

from tests.grading.kinds import COMPARISON_CASES, INPUT_CASES, WEIGHT_CASES

CASES = WEIGHT_CASES | INPUT_CASES | COMPARISON_CASES


@pytest.mark.parametrize("case_name", [name for name, case in CASES.items() if case.message is None])
def test_grade_passes_correct_variant(grader, case_name):
    grade = grader.grade(*CASES[case_name][:2])
    assert (grade.outcome, grade.error) == ("passed", None)


@pytest.mark.parametrize("case_name", [name for name, case in CASES.items() if case.message])
def test_grade_returns_mismatch_that_names_cause_for_incorrect_variant(grader, case_name):
    task, candidate, expected_message = CASES[case_name]
    grade = grader.grade(task, candidate)
    assert grade.outcome == "mismatch", grade.error
    assert expected_message in grade.error
