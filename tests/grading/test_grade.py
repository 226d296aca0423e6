import json

import pytest

from kernel_curriculum import KcurError, UsageError, grade
from tests.grading.candidates import CORRECT_OUTPUT, REFERENCE_CODE, TRITON_CANDIDATE, make_candidate
from tests.support import make_program, run_kcur, write_tasks

DELAYED_CANDIDATE = make_candidate(
    f"time.sleep(DELAY)\nreturn {CORRECT_OUTPUT} * SCALE", preamble="import time\nDELAY, SCALE = 0, 1"
)


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "task.py").write_text(REFERENCE_CODE)
    (tmp_path / "delayed.py").write_text(DELAYED_CANDIDATE)
    (tmp_path / "incorrect.json").write_text(json.dumps({"kernel_code": make_candidate("return x")}))
    return tmp_path


def test_grade_selects_fastest_passing_variant_for_each_size(input_directory):
    sweep_options = ["--sweep", "DELAY=0.01,0", "--sweep", "SCALE=2,1", "--sweep", "ROWS=32,64"]
    options = ["--cpu", *sweep_options, "--json", "-o", "report.json"]
    process = run_kcur("grade", "task.py", "delayed.py", *options, cwd=input_directory)
    report = json.loads(process.stdout)
    assert process.returncode == 0
    assert report == json.loads((input_directory / "report.json").read_text())
    assert len(report["rows"]) == 8
    assert all(row["passed"] == (row["constants"]["SCALE"] == 1) for row in report["rows"])
    assert {size: row["constants"] for size, row in report["selected"].items()} == {
        f"ROWS={row_count}": {"DELAY": 0, "SCALE": 1, "ROWS": row_count} for row_count in (32, 64)
    }
    assert len({baseline["code_sha256"] for baseline in report["references"].values()}) == 2


def test_grade_exits_1_with_sorted_table_when_candidate_fails(input_directory):
    process = run_kcur("grade", "task.py", "incorrect.json", "delayed.py", "--cpu", cwd=input_directory)
    table = process.stdout
    assert process.returncode == 1
    assert table.index("delayed.py") < table.index("incorrect.json") < table.index("(eager")
    assert "outside the tolerance" in table


def test_grade_exits_3_when_no_gpu_is_visible(input_directory):
    process = run_kcur(
        "grade", "task.py", "delayed.py", cwd=input_directory, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert process.returncode == 3
    assert "--cpu" in process.stderr


def test_grade_rejects_invalid_arguments_before_starting_workers(input_directory):
    source = write_tasks(input_directory / "tasks.jsonl", {"a": REFERENCE_CODE, "b": make_program()})
    candidate_path = input_directory / "delayed.py"
    with pytest.raises(UsageError, match="--task a"):
        grade(source, candidate_path)
    with pytest.raises(KcurError, match="No task has the id c"):
        grade(source, candidate_path, task="c")
    with pytest.raises(UsageError, match="can be swept: DELAY, ROWS, SCALE"):
        grade(source, candidate_path, task="a", sweep={"WARPS": [1]})
    with pytest.raises(UsageError, match="combinations"):
        grade(source, candidate_path, task="a", sweep={"DELAY": range(999), "SCALE": range(999)})
    with pytest.raises(UsageError, match="one of the inputs"):
        grade(source, candidate_path, task="a", output=candidate_path)
    with pytest.raises(UsageError, match="did not write it"):
        grade(source, candidate_path, task="a", output=input_directory / "task.py")


def test_grade_measures_triton_sweep_with_all_gpu_options(input_directory, gpu):
    triton_path, decoy_path = input_directory / "tiles.py", input_directory / "decoy.py"
    triton_path.write_text(TRITON_CANDIDATE)
    # The decoy launches one block of its kernel, and computes the output with torch.
    decoy_path.write_text(
        TRITON_CANDIDATE.replace("return y", "return torch.tanh(x) * 3")
        .replace("triton.cdiv(x.numel(), BLOCK)", "1")
        .replace("BLOCK, WARPS = 1024, 4", "BLOCK = 128")
        .replace("WARPS", "1")
    )
    report = grade(
        input_directory / "task.py",
        [triton_path, decoy_path],
        sweep={"WARPS": [1, 8], "ROWS": [2**18]},
        compile=True,
        energy=True,
        require_kernel=0.1,
    )
    one_warp_row, eight_warp_row, decoy_row = report.rows
    assert [row.outcome for row in report.rows] == ["passed", "passed", "no-kernel"], decoy_row.error
    assert one_warp_row.n_regs > eight_warp_row.n_regs
    assert eight_warp_row.speedup_over_compile > 0.5
    power_watts = eight_warp_row.energy.joules_per_call / eight_warp_row.cuda_us * 1e6
    assert 50 < power_watts < 1500
