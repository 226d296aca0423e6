import json

import pytest

from kernel_curriculum import KcurError
from kernel_curriculum.grading.candidate_reader import read_candidates
from tests.curate.samples import encode_parquet
from tests.support import write_jsonl

JSON_OBJECT = json.dumps({"kernel_code": "a", "other": 1})
CODE = "class ModelNew:\n    pass\n"
REPLY = f"<think>```python\nclass ModelNew: 1 / 0\n```</think>\nHere it is:\n```python\n{CODE}```\nDone."


@pytest.mark.parametrize(
    "text",
    [f"[{JSON_OBJECT},\n\n{JSON_OBJECT}]", f"\ufeff{JSON_OBJECT}\r\n\r\n{JSON_OBJECT}"],
    ids=["array", "lines with BOM"],
)
@pytest.mark.parametrize("file_name", ["samples.jsonl", "reply.txt"])
def test_read_candidates_numbers_candidates_when_file_has_several(tmp_path, file_name, text):
    path = tmp_path / file_name
    path.write_text(text)
    candidates = read_candidates([path, path])
    assert [(each.name, each.line) for each in candidates] == [(f"{path}:1", 1), (f"{path}:2", 3)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_candidates_reads_task_id_and_code_of_each_sample(tmp_path, encoding):
    samples = [
        {"task_id": "é", "kernel_code": CODE, "completion": "ignored", "logprob": float("-inf")},
        {"task_id": 0, "kernel_code": None, "completion": REPLY.replace("Done.", "\u2028")},
        {"_task_id": "c", "completion": [{"role": "assistant", "content": REPLY}]},
        {"task_id": "d", "kernel_code": " ", "completion": ""},
    ]
    path = tmp_path / "samples.jsonl"
    path.write_text("\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in samples), encoding)
    assert [(each.line, each.task_id, each.code.strip("\n")) for each in read_candidates([path])] == [
        (1, "é", CODE.strip()),
        (3, "0", CODE.strip()),
        (5, "c", CODE.strip()),
        (7, "d", ""),
    ]


def test_read_candidates_reads_parquet_samples(tmp_path):
    path = tmp_path / "samples.parquet"
    path.write_bytes(encode_parquet([{"task_id": 7, "kernel_code": CODE}]))
    assert [(each.task_id, each.code) for each in read_candidates([path])] == [("7", CODE)]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('{"code": "b"}', r"the sample has no text in `kernel_code` or `completion`; .*'code'"),
        ('{"completion": 3}', "`completion` must be a string or a list of chat messages"),
        ('{"task_id": 1.5, "kernel_code": "b"}', "`task_id` must be a string or an integer, got 1.5"),
        ('"b"', "the sample is not a JSON object"),
        ('{"kernel_code": "b', "invalid JSON"),
    ],
)
@pytest.mark.parametrize("file_name", ["samples.jsonl", "reply.txt"])
def test_read_candidates_reports_line_when_sample_is_invalid(tmp_path, file_name, line, expected_message):
    path = tmp_path / file_name
    path.write_text(f"{JSON_OBJECT}\n\n{line}\n")
    with pytest.raises(KcurError, match=f"{file_name}:3: {expected_message}"):
        read_candidates([path])


def test_read_candidates_reads_only_kernels_of_run_directory_in_numeric_order(tmp_path):
    for problem in (10, 2):
        (tmp_path / f"level_1_problem_{problem}_sample_0_kernel.py").write_text(f"# {problem}")
    (tmp_path / "level_1_problem_2_sample_0_prompt.txt").write_text("prompt")
    write_jsonl(tmp_path / "eval_results.json", [{}])
    assert [(each.kernelbench_problem, each.code) for each in read_candidates([tmp_path])] == [
        ((1, 2), "# 2"),
        ((1, 10), "# 10"),
    ]


def test_read_candidates_rejects_directory_when_it_is_not_a_run(tmp_path):
    with pytest.raises(KcurError, match="has no file named level_L_problem_P_sample_S_kernel"):
        read_candidates([tmp_path])
