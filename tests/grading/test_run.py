"""Samples files, from `grade` to the output file. One shared `Grader` serves every run."""

import json
import shutil
from contextlib import nullcontext

import pytest

from kernel_curriculum import KcurError, UsageError, add, grade, select
from kernel_curriculum.cli import main
from kernel_curriculum.grading.results import Grade
from kernel_curriculum.grading.run import order_gradings
from tests.curate.samples import read_task_ids
from tests.grading.candidates import make_candidate
from tests.support import make_program, write_jsonl

FORWARDS = {"tanh": "return torch.tanh(x) * 3", "sin": "return torch.sin(x) + x"}
TASKS = [
    {"_task_id": "tanh", "ops": ["torch.tanh"], "code": make_program(FORWARDS["tanh"])},
    {"_task_id": "sin", "ops": ["torch.sin", "torch.add"], "code": make_program(FORWARDS["sin"])},
    {"_task_id": "broken", "ops": ["torch.cos"], "code": make_program("return torch.cos(x) @ x[:3]")},
    {"_task_id": "unsampled", "ops": ["torch.exp"], "code": make_program("return torch.exp(x)")},
]
TANH_CANDIDATE, SIN_CANDIDATE = (make_candidate(forward, init="pass") for forward in FORWARDS.values())
SAMPLES = [
    {"task_id": "tanh", "kernel_code": TANH_CANDIDATE},
    {"task_id": "sin", "kernel_code": TANH_CANDIDATE},
    {"task_id": "sin", "completion": f"My kernel:\n```python\n{SIN_CANDIDATE}```"},
    {"task_id": "tanh", "kernel_code": TANH_CANDIDATE},
    {"task_id": "broken", "kernel_code": TANH_CANDIDATE},
]
EXPECTED_OUTCOMES = ["passed", "mismatch", "passed", "passed", "unjudgeable"]


class RecordingGrader:
    """Forwards to a shared `Grader`, and grades each pair of programs only once in this module."""

    capacity = 1

    def __init__(self, grader, grade_cache):
        self.environment, self.baseline = grader.environment, grader.baseline
        self.call_count = 0
        self.failing_candidate = None
        self._grader, self._grade_cache = grader, grade_cache

    def grade(self, *programs):
        self.call_count += 1
        if self.failing_candidate and self.failing_candidate.strip() in programs[1]:
            return Grade(outcome="infra-error", error="no space left on device")
        if programs not in self._grade_cache:
            self._grade_cache[programs] = self._grader.grade(*programs)
        return self._grade_cache[programs]

    def close(self):
        pass


@pytest.fixture(scope="module")
def grade_cache():
    return {}


@pytest.fixture
def recorder(grader, grade_cache, monkeypatch, tmp_path):
    recording_grader = RecordingGrader(grader, grade_cache)
    monkeypatch.setitem(grade.__globals__, "create_grader", lambda *_, **__: nullcontext(recording_grader))
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "tasks.jsonl", TASKS)
    write_jsonl(tmp_path / "samples.jsonl", SAMPLES)
    return recording_grader


def read_rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_grade_uses_task_of_each_sample(recorder, tmp_path):
    report = grade("tasks.jsonl", "samples.jsonl", output="results.jsonl")
    expected_rows = list(zip((sample["task_id"] for sample in SAMPLES), EXPECTED_OUTCOMES, strict=True))
    assert [(row.task_id, row.outcome) for row in report.rows] == expected_rows
    assert [
        (row["task_id"], row["outcome"]) for row in read_rows(tmp_path / "results.jsonl")
    ] == expected_rows
    assert [task.status for task in report.tasks] == ["scored", "scored", "unjudgeable", "no-samples"]
    assert report.metrics.pass_at_k == {"1": 0.75, "2": 1}
    assert report.metrics.by_level["L2"].pass_at_k == {"1": 0.5, "2": 1}
    assert report.ok


def test_grade_command_prints_metrics_with_their_denominator(recorder, capsys):
    with pytest.raises(SystemExit) as raised:
        main(["grade", "tasks.jsonl", "samples.jsonl"])
    output = capsys.readouterr().out
    assert raised.value.code == 0
    assert ["pass@1", "0.75", "1.0", "0.5"] in map(str.split, output.splitlines())
    assert "The metrics cover 2 of 4 tasks" in output
    assert (
        "  1 task without a sample: unsampled\n  1 task that cannot judge samples (unjudgeable): broken\n"
        in output
    )


def test_grade_skips_other_tasks_when_task_is_selected(recorder):
    report = grade("tasks.jsonl", "samples.jsonl", task="sin")
    assert [row.outcome for row in report.rows] == ["mismatch", "passed"]
    assert (report.ok, report.notes) == (False, ["Skipped 3 samples for other tasks."])


def test_grade_rejects_unknown_task_before_any_work(recorder, tmp_path):
    write_jsonl(tmp_path / "samples.jsonl", [*SAMPLES, {"task_id": "cos", "kernel_code": ""}])
    with pytest.raises(KcurError, match=r"samples.jsonl:6: no task has the id 'cos'"):
        grade("tasks.jsonl", "samples.jsonl", output="results.jsonl")
    assert recorder.call_count == 0
    assert not (tmp_path / "results.jsonl").exists()


@pytest.mark.parametrize(
    ("output", "journal"), [("results.jsonl", "results.jsonl"), ("report.json", "report.json.partial")]
)
def test_grade_resumes_when_previous_run_was_interrupted(recorder, tmp_path, output, journal):
    def interrupt_after_two_rows(stage, done, total):
        if (stage, done) == ("Grading", 2):
            assert len(read_rows(tmp_path / journal)) == 2
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        grade("tasks.jsonl", "samples.jsonl", output=output, progress=interrupt_after_two_rows)
    with (tmp_path / journal).open("a") as file:
        file.write('{"passed":true,"outco')
    recorder.call_count = 0
    report = grade("tasks.jsonl", "samples.jsonl", output=output)
    assert [row.outcome for row in report.rows] == EXPECTED_OUTCOMES
    assert (report.reused_count, recorder.call_count) == (2, 3)
    assert {path.name for path in tmp_path.iterdir()} == {"tasks.jsonl", "samples.jsonl", output}
    assert grade("tasks.jsonl", "samples.jsonl", output=output).rows == report.rows
    assert recorder.call_count == 3


@pytest.mark.parametrize("output", ["results.jsonl", "report.json"])
def test_grade_retries_only_infra_errors_when_run_again(recorder, output):
    recorder.failing_candidate = SIN_CANDIDATE
    report = grade("tasks.jsonl", "samples.jsonl", output=output)
    assert (report.ok, report.metrics.pass_at_k, recorder.call_count) == (False, {"1": 0.5}, 6)
    recorder.failing_candidate = None
    report = grade("tasks.jsonl", "samples.jsonl", output=output)
    assert (report.ok, report.reused_count, report.notes) == (True, 4, [])


@pytest.mark.parametrize("options", [{"tolerance": 1e-3}, {"mode": "eval"}, {"seed": 1}, {"rerun": True}])
def test_grade_reuses_no_row_when_options_differ(recorder, tmp_path, options):
    grade("tasks.jsonl", "samples.jsonl", output="results.jsonl")
    first_rows = read_rows(tmp_path / "results.jsonl")
    assert grade("tasks.jsonl", "samples.jsonl", output="results.jsonl", **options).reused_count == 0
    assert read_rows(tmp_path / "results.jsonl.superseded") == first_rows


def test_grade_regrades_only_changed_sample_when_file_is_reordered(recorder, tmp_path):
    grade("tasks.jsonl", "samples.jsonl", output="results.jsonl")
    samples = [SAMPLES[0], {"task_id": "sin", "kernel_code": SIN_CANDIDATE + "\n"}, *SAMPLES[2:]]
    write_jsonl(tmp_path / "samples.jsonl", samples[::-1])
    assert grade("tasks.jsonl", "samples.jsonl", output="results.jsonl").reused_count == 4
    assert [(row["candidate"], row["passed"]) for row in read_rows(tmp_path / "results.jsonl")] == [
        (f"samples.jsonl:{number}", number > 1) for number in range(1, 6)
    ]
    assert [row["outcome"] for row in read_rows(tmp_path / "results.jsonl.superseded")] == ["mismatch"]


@pytest.mark.parametrize("output", ["results.jsonl", "report.json"])
def test_select_orders_by_difficulty_from_grade_output(recorder, tmp_path, output):
    grade("tasks.jsonl", "samples.jsonl", output=output)
    select("tasks.jsonl", name="hard", folder="curriculum", difficulty=output, order="hard-first")
    assert read_task_ids(tmp_path / "curriculum", "hard")[:2] == ["sin", "tanh"]


@pytest.mark.parametrize(
    "output",
    ["c/manifest.json", "c/original/tasks.jsonl", "c/verification.jsonl", "samples.jsonl", "other.jsonl"],
)
def test_grade_changes_no_file_when_output_is_not_its_own(recorder, tmp_path, output):
    add("tasks.jsonl", folder="c")
    shutil.copy("samples.jsonl", "other.jsonl")
    contents_by_path = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(UsageError, match="-o"):
        grade("c", "samples.jsonl", output=output)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == contents_by_path


def test_order_gradings_starts_each_reference_ahead_of_its_group():
    references = "aaabbbccc"
    order = order_gradings(dict(enumerate(references)), lookahead_count=2)
    assert sorted(order) == list(range(9))
    assert "".join(references[index] for index in order) == "abaacbbcc"
