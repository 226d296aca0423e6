import pytest
from click.testing import CliRunner

from kernel_curriculum import add
from kernel_curriculum.cli import main
from tests.curate.samples import make_chain_program, make_rows, write_source

TASK_ID = "a\nb\u202ec\x1b[2Jd\u2028e"
ESCAPED_TASK_ID = r"a\nb\u202ec\x1b[2Jd\u2028e"


@pytest.mark.parametrize(
    "arguments",
    [
        ["diff", "tasks.jsonl", "changed.jsonl"],
        ["select", "duplicates.jsonl", "--name", "new"],
        ["select", "tasks.jsonl", "--name", "new", "--where", "1 / 0"],
        ["patch", "--task", TASK_ID, "--drop", "--reason", "test"],
        ["verify", "tasks.jsonl", "--task", "unknown"],
        ["validate", TASK_ID],
    ],
    ids=lambda arguments: arguments[0],
)
def test_command_escapes_control_characters(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    first_row, second_row = make_rows(2)
    row = first_row | {"_task_id": TASK_ID}
    add(write_source(tmp_path, [row, second_row], "tasks"), tmp_path)
    write_source(tmp_path, [row | {"code": make_chain_program("abs")}], "changed")
    write_source(tmp_path, [first_row, row], "duplicates")
    output = CliRunner().invoke(main, arguments).output
    assert ESCAPED_TASK_ID in output
    assert "a\nb" not in output
    assert output.replace("\n", "").isprintable()
