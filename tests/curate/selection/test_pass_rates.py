import json

import pytest

from kernel_curriculum import KcurError
from kernel_curriculum.tasks.task import hash_code
from tests.curate.samples import make_rows
from tests.support import write_jsonl


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("rates.json", '{"t0": 0, "t1": 0.5, "t2": 1, "t3": 0.75}'),
        ("rates.csv", "task_id,pass_rate\nt0,0\nt1,0.5\nt2,1\nt3,0.75\nt4,\n"),
        ("rates.csv", '\ufeffRun 7\r\n\r\nTask ID;"Pass rate"\r\nt0;0\r\nt1;0,5\r\n;\r\nt2;1\r\nt3;75%\r\n'),
        (
            "rates.jsonl",
            "".join(
                json.dumps({"task_id": f"t{task_index}", "passed": rollout_index < pass_count}) + "\n"
                for rollout_index in range(4)
                for task_index, pass_count in enumerate([0, 2, 4, 3])
            ),
        ),
    ],
    ids=["json", "csv", "spreadsheet-csv", "jsonl-rollouts"],
)
def test_difficulty_file_provides_pass_rates_to_order_and_where(runner, tmp_path, file_name, text):
    path, rows = tmp_path / file_name, make_rows(5)
    path.write_bytes(text.encode())
    assert runner.select_ids(rows, difficulty=path, order="easy-first") == ["t2", "t3", "t1", "t0", "t4"]
    assert any("1 of the 5 selected tasks" in note and "no pass rate" in note for note in runner.result.notes)
    assert runner.select_ids(rows, difficulty=path, where="0 < pass_rate < 1") == ["t1", "t3"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("task_id,pass_rate\nt0,75\n", r"rates.csv:2: '75' is not a pass rate"),
        ("task_id,pass_rate\nt0,0,5\n", "rates.csv:2: more cells"),
        ("task_id,reward\nt0,1\n", "'task_id', 'reward'"),
        ("", "Check the header"),
        ("task_id,pass_rate\nother,1\n", "matches none of the source's tasks"),
    ],
)
def test_select_rejects_invalid_difficulty_file(runner, tmp_path, output_directory, text, expected_message):
    (tmp_path / "rates.csv").write_text(text)
    with pytest.raises(KcurError, match=expected_message):
        runner.select_ids(make_rows(2), difficulty=tmp_path / "rates.csv")
    assert not output_directory.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_difficulty_file_is_read_as_excel_saves_it(runner, tmp_path, encoding, delimiter):
    rows = make_rows(3, prefix="größe€")
    text = 'task_id,passed,comment\r\ngröße€0,FALSE,"a ""b""\nc"\r\ngröße€2,TRUE,\r\n'.replace(",", delimiter)
    (path := tmp_path / "rates.csv").write_bytes(text.encode(encoding))
    assert runner.select_ids(rows, difficulty=path, order="easy-first") == ["größe€2", "größe€0", "größe€1"]


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_difficulty_ignores_unscored_samples_of_grade_output(runner, tmp_path, suffix):
    rows = make_rows(3)
    samples = [
        # The first task had another id when it was graded, and the second had other code.
        {
            "task_id": task_id,
            "task_sha256": hash_code(code),
            "passed": outcome == "passed",
            "outcome": outcome,
        }
        for task_id, code, outcomes in [
            ("t2", rows[0]["code"], ["passed", "mismatch", "infra-error"]),
            ("t1", "old code", ["unjudgeable", "passed", "timeout"]),
            ("t2", rows[2]["code"], ["unjudgeable"]),
        ]
        for outcome in outcomes
    ]
    path = write_jsonl(tmp_path / f"grades{suffix}", samples if suffix == ".jsonl" else [{"rows": samples}])
    assert runner.select_ids(rows, difficulty=path, where="pass_rate == 0.5") == ["t0", "t1"]
    assert runner.select_ids(rows, difficulty=path, where="pass_rate is None") == ["t2"]
