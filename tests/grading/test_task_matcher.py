import pytest

from kernel_curriculum import KcurError, UsageError
from kernel_curriculum.grading.candidate_reader import Candidate
from kernel_curriculum.grading.task_matcher import TaskMatcher
from kernel_curriculum.sources.reader import read_source
from tests.support import make_program, write_jsonl, write_tasks

PROBLEMS = [(1, 1), (1, 10), (2, 1)]


def make_task_code(label):
    return make_program(preamble=f"LABEL = {label!r}")


def match_codes(source, *fields):
    """Return the code of the task that each candidate matches. `fields` has one dict per candidate."""
    candidates = [
        Candidate(name="samples", code="", file="samples", line=line, **candidate_fields)
        for line, candidate_fields in enumerate(fields, 1)
    ]
    matcher = TaskMatcher(read_source(source))
    return [task.code for task in matcher.match_candidates(candidates, matcher.select_task(None))]


@pytest.fixture
def kernelbench_directory(tmp_path):
    for level, problem in PROBLEMS:
        path = tmp_path / "KernelBench" / f"level{level}" / f"{problem}_Matmul.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(make_task_code((level, problem)))
    return tmp_path / "KernelBench"


def test_match_candidates_finds_kernelbench_problem_in_every_layout(kernelbench_directory, tmp_path):
    rows = [
        {"level": level, "problem_id": problem, "name": "Matmul", "code": make_task_code((level, problem))}
        for level, problem in PROBLEMS
    ]
    for source, problems in [
        (kernelbench_directory, PROBLEMS),
        (kernelbench_directory / "level1", PROBLEMS[:2]),
        (kernelbench_directory / "level2" / "1_Matmul.py", PROBLEMS[2:]),
        (write_jsonl(tmp_path / "table.jsonl", rows), PROBLEMS),
    ]:
        codes = match_codes(source, *({"kernelbench_problem": problem} for problem in problems))
        assert codes == list(map(make_task_code, problems))


@pytest.mark.parametrize("relative_path", ["level1", "level1/1_Matmul.py"])
def test_match_candidates_rejects_problem_when_level_differs(kernelbench_directory, relative_path):
    with pytest.raises(KcurError, match="no task has level 2 and problem 1"):
        match_codes(kernelbench_directory / relative_path, {"kernelbench_problem": (2, 1)})


def test_match_candidates_accepts_unnumbered_task_only_for_one_problem(tmp_path):
    source = write_tasks(tmp_path / "task.jsonl", {"copy": make_task_code("copy")})
    assert match_codes(source, {"kernelbench_problem": (1, 1)}) == [make_task_code("copy")]
    with pytest.raises(KcurError, match="no task has level 1 and problem 1"):
        match_codes(source, {"kernelbench_problem": (1, 1)}, {"kernelbench_problem": (1, 2)})


def test_match_candidates_reports_line_of_each_unknown_id(tmp_path):
    source = write_tasks(tmp_path / "task.jsonl", {"a": make_task_code("a")})
    with pytest.raises(KcurError) as raised:
        match_codes(source, {"task_id": "b"}, {"task_id": "a"}, {}, {"task_id": "c"})
    assert [(problem.line, problem.message) for problem in raised.value.problems] == [
        (1, "no task has the id 'b'"),
        (4, "no task has the id 'c'"),
    ]


def test_match_candidates_requires_config_when_id_is_ambiguous(tmp_path):
    for config in ("train", "test"):
        write_tasks(tmp_path / f"{config}.jsonl", {"a": make_task_code(config), "b": make_task_code("b")})
    codes = match_codes(tmp_path, {"task_id": "test/a"}, {"task_id": "b"})
    assert codes == [make_task_code("test"), make_task_code("b")]
    assert sorted(task.id for task in TaskMatcher(read_source(tmp_path)).tasks) == ["b", "test/a", "train/a"]
    with pytest.raises(KcurError, match="use the id test/a or train/a"):
        match_codes(tmp_path, {"task_id": "a"})
    with pytest.raises(UsageError, match="samples:2 has no `task_id`"):
        match_codes(tmp_path, {"task_id": "b"}, {})
