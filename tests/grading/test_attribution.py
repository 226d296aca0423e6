import logging

import psutil
import pytest

from kernel_curriculum.findings.records import Failure
from kernel_curriculum.grading import attribution
from kernel_curriculum.grading.attribution import classify_candidate_failure, classify_task_failure
from kernel_curriculum.ipc.jobs import InsufficientMemory, JobFailure
from kernel_curriculum.pool.worker_handle import WorkerKilled
from tests.grading.candidates import REFERENCE_CODE, make_candidate
from tests.support import make_program

FAILURE = Failure("forward", "text")
MISSING_TRITON = JobFailure("skipped", FAILURE, "missing_package", "triton")


@pytest.mark.parametrize(
    ("result", "device", "has_resources", "expected_outcome"),
    [
        (MISSING_TRITON, "cuda", False, "infra-error"),
        (MISSING_TRITON, "cuda", True, "runtime-error"),
        (MISSING_TRITON, "cpu", False, "runtime-error"),
        (JobFailure("error", FAILURE, "disk_full"), "cpu", False, "infra-error"),
        (JobFailure("error", FAILURE, "disk_full"), "cpu", True, "runtime-error"),
        (JobFailure("error", Failure("forward", "No space left on device")), "cpu", False, "runtime-error"),
    ],
)
def test_classify_candidate_failure_blames_environment_only_when_cause_is_confirmed(
    monkeypatch, result, device, has_resources, expected_outcome
):
    monkeypatch.setattr(attribution, "find_spec", lambda name: object() if has_resources else None)
    disk_usage = psutil.disk_usage("/")._replace(free=2**40 if has_resources else 0)
    monkeypatch.setattr("shutil.disk_usage", lambda path: disk_usage)
    assert classify_candidate_failure(result, device).outcome == expected_outcome


@pytest.mark.parametrize(
    ("result", "expected_outcome"),
    [
        (JobFailure("oom", FAILURE), "infra-error"),
        (InsufficientMemory(2**40), "infra-error"),
        (WorkerKilled("crash", FAILURE), "infra-error"),
        (JobFailure("crash", FAILURE), "unjudgeable"),
        (JobFailure("error", FAILURE), "unjudgeable"),
    ],
)
def test_classify_task_failure_separates_environment_from_task(result, expected_outcome):
    assert classify_task_failure(result).outcome == expected_outcome


def test_grade_does_not_cache_infra_error_when_task_needs_missing_package(grader):
    task = make_program(preamble="import fast_kernels_9000")
    first_grade, second_grade = (grader.grade(task, make_candidate()) for _ in range(2))
    assert (first_grade.outcome, second_grade.outcome) == ("infra-error", "infra-error")
    assert "fast_kernels_9000" in first_grade.error
    assert first_grade is not second_grade


def test_grade_returns_infra_error_when_profiler_records_nothing(grader):
    preamble = "from kernel_curriculum.worker.profiler.kernel_profile import CallProfile\n"
    task = make_program(preamble=f"{preamble}CallProfile.list_kernels = lambda *arguments: []")
    grade = grader.grade(task, make_candidate("return torch.tanh(x) * 3"))
    assert (grade.outcome, "profiler records no kernels" in grade.error) == ("infra-error", True)


def test_grade_warns_once_and_treats_candidates_alike_when_rounding_determines_output(grader, caplog):
    forward = "x = x.sigmoid()\nfor _ in range(60): x = (3.9 * x).mul(1 - x).exp().log()\nreturn x"
    with caplog.at_level(logging.WARNING):
        grades = [grader.grade(make_program(forward), make_candidate(body)) for body in (forward, "return x")]
    assert [grade.outcome for grade in grades] == ["unjudgeable", "unjudgeable"]
    assert "rounding errors determine the output" in grades[0].error
    assert len(caplog.records) == 1


def test_grade_blames_candidate_when_it_kills_its_own_process(grader):
    grade = grader.grade(REFERENCE_CODE, make_candidate(preamble="import os\nos.kill(os.getpid(), 9)"))
    assert (grade.outcome, "signal 9" in grade.error) == ("runtime-error", True)
