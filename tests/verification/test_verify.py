"""Reuse of records across runs, interrupted runs, and the options of `verify`."""

import json
import re
import signal
import subprocess
import time

import psutil
import pytest
from msgspec.structs import replace

from kernel_curriculum import KcurError, UsageError, verify
from kernel_curriculum.findings.record_store import encode_records, read_records
from kernel_curriculum.findings.records import Environment, Timing
from tests.curricula import copy_starter_curriculum
from tests.support import KCUR_COMMAND, index_by_task_id, make_program, make_record, run_kcur, write_tasks

DAEMONIZING_PREAMBLE = "import os, time\nif not os.fork():\n    os.setsid()\n    os.fork()\ntime.sleep(600)"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_verify_resumes_without_leaked_resources_after_signal(tmp_path, signal_number):
    programs = {name: make_program(preamble=f"# {name}") for name in "ab"}
    source = write_tasks(
        tmp_path / "tasks.jsonl", programs | {"c": make_program(preamble=DAEMONIZING_PREAMBLE)}
    )
    records_path, temp_directory = tmp_path / "records.jsonl", tmp_path / "tmp"
    temp_directory.mkdir()
    command = [
        "env",
        f"TMPDIR={temp_directory}",
        *KCUR_COMMAND,
        "verify",
        source,
        "--cpu",
        "--workers",
        "1",
        "-o",
        records_path,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(
            lambda: (
                len(read_records(records_path)) == 2 and len(psutil.Process(process.pid).children(True)) == 4
            )
        )
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    wait_until(lambda: not any(map(is_running, descendants)) and not any(temp_directory.iterdir()))
    with records_path.open("ab") as file:
        file.write(b'{"format":1,"code_sha')  # Simulates termination during a write.
    result = verify(write_tasks(source, programs | {"c": make_program()}), device="cpu", output=records_path)
    assert (result.summary.reused, result.summary.statuses) == (2, {"ok": 3})
    assert len(records_path.read_text().splitlines()) == 3


def test_verify_writes_curriculum_records_except_in_dry_run(tmp_path):
    curriculum_directory = copy_starter_curriculum(tmp_path)
    assert "checked only shapes" in run_kcur("verify", cwd=curriculum_directory).stdout
    assert not (curriculum_directory / "verification.jsonl").exists()
    result = verify(curriculum_directory, device="cpu", strict=True, time=True)
    assert result.ok
    assert result.summary.tasks == result.summary.programs == len(read_records(result.output)) >= 20
    assert any(len(task.configs) > 1 for task in result.tasks)
    assert all(task.eager.median_us > 0 and task.eager.runs >= 3 for task in result.tasks)


def test_verify_preserves_other_records_in_partial_cpu_run(tmp_path):
    code = make_program()
    gpu_environment = Environment(device="cuda", gpu="H100", torch="2.11.0", python="3.12.3", kcur="0.1.0")
    existing_records = [
        replace(make_record("a", code), environment=gpu_environment),
        make_record("removed", make_program(preamble="# removed")),
    ]
    output = tmp_path / "records.jsonl"
    output.write_bytes(encode_records(existing_records))
    source = write_tasks(tmp_path / "tasks.jsonl", {"a": code, "b": code, "c": make_program(preamble="# c")})
    assert [task.task_id for task in verify(source, device="cpu", output=output, limit=2).tasks] == ["a", "b"]
    verify(source, device="cpu", output=output, tasks=["a"], mode="train", seed=1)
    records = read_records(output)
    assert all(record in list(records) for record in existing_records)
    assert [
        (record.environment.hardware, record.modes)
        for record in records.get_records(existing_records[0].code_sha256)
    ] == [
        ("H100", ("eval", "train")),
        ("cpu", ("eval", "train")),
        ("cpu", ("train",)),
    ]


def test_verify_command_returns_exit_code_for_each_outcome(tmp_path):
    source = write_tasks(tmp_path / "tasks.jsonl", {"zeros": make_program("return x * 0"), "invalid": "("})
    common_arguments = ("verify", source, "--cpu", "-o", tmp_path / "records.jsonl")
    assert run_kcur(*common_arguments, "--task", "zeros").returncode == 0
    strict_process = run_kcur(*common_arguments, "--task", "zeros", "--strict")
    assert (strict_process.returncode, "Safe range: none" in strict_process.stdout) == (1, True)
    process = run_kcur(*common_arguments, "--json")
    report = json.loads(process.stdout)
    assert (process.returncode, report["environment"]["device"]) == (1, "cpu")
    assert [task["status"] for task in report["tasks"]] == ["ok", "invalid"]
    no_gpu_process = run_kcur("verify", source, "--gpu", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert no_gpu_process.returncode == 3
    assert "No usable GPU" in json.loads(no_gpu_process.stdout)["error"]


def test_verify_rejects_invalid_arguments_without_modifying_source(tmp_path):
    source = write_tasks(tmp_path / "tasks.jsonl", {"a": make_program()})
    original_bytes = source.read_bytes()
    with pytest.raises(KcurError, match=r"tasks.jsonl:1: this is not a verification record"):
        verify(source, device="cpu", output=source)
    with pytest.raises(KcurError, match="No task has the id b"):
        verify(source, tasks=["b"])
    for options in (
        {"tolerance": 1},
        {"tolerance": float("nan")},
        {"time": True},
        {"workers": 0},
        {"limit": 0},
    ):
        with pytest.raises(UsageError):
            verify(source, **options)
    assert source.read_bytes() == original_bytes


def test_verify_adds_timing_or_failure_note_with_compile(tmp_path, device):
    uncompilable_code = make_program(
        preamble="import torch._inductor.config as config\nconfig.post_grad_custom_pre_pass = int"
    )
    source = write_tasks(
        tmp_path / "tasks.jsonl",
        {"compilable": make_program("return x.t()[1:]"), "uncompilable": uncompilable_code},
    )
    compilable_task, uncompilable_task = index_by_task_id(
        verify(source, device=device, compile=True)
    ).values()
    assert compilable_task.compiled.median_us > 0
    assert "compile-failed" not in {finding.code for finding in compilable_task.findings}
    assert uncompilable_task.eager.median_us > 0
    assert "compile-failed" in {finding.code for finding in uncompilable_task.findings}


def test_verify_reports_gpu_metrics_with_time(tmp_path, gpu):
    programs = {
        "many small": make_program("for _ in range(50):\n    x = x + 1\nreturn x"),
        "one large": make_program("return x * 3", inputs="[torch.randn(2**28)]"),
        "synchronizes": make_program("return x * x.max().item()", inputs="[torch.randn(2**28)]"),
    }
    tasks = index_by_task_id(
        verify(write_tasks(tmp_path / "tasks.jsonl", programs), device="cuda", time=True)
    )
    assert [name for name, task in tasks.items() if task.eager.launch_bound] == ["many small"]
    assert tasks["one large"].profile.peak_memory_bytes == 2 * 4 * 2**28


def test_strict_dry_run_fails(tmp_path):
    process = run_kcur("verify", write_tasks(tmp_path / "tasks.jsonl", {"a": make_program()}), "--strict")
    assert (process.returncode, "cannot pass --strict" in process.stdout) == (1, True)


def test_verify_skips_task_that_exceeds_host_memory(tmp_path):
    programs = {"large": make_program(inputs="[torch.randn(2**20, 2**18)]"), "small": make_program()}
    result = verify(write_tasks(tmp_path / "tasks.jsonl", programs), device="cpu")
    large_task, small_task = result.tasks
    assert (result.ok, large_task.status, small_task.status) == (True, "skipped", "ok")
    assert re.match(r"needs about 4,0\d\d\.\d GiB", large_task.failure.message)


def test_verify_reruns_only_records_with_too_few_samples_for_tolerance(tmp_path):
    programs = {
        "near constant": make_program("return x.sin() * 0.02", inputs="[torch.randn(4)]"),
        "near mutant": make_program("return x.sin() * 9 + 0.05", inputs="[torch.randn(64, 64)]"),
        "clear": make_program(),
    }
    options = {"device": "cpu", "output": tmp_path / "records.jsonl"}
    source = write_tasks(tmp_path / "tasks.jsonl", programs)
    first = index_by_task_id(verify(source, tolerance=1e-3, **options))
    result = verify(source, tolerance=0.06, **options)
    second = index_by_task_id(result)
    assert result.summary.reused == 1
    draw_counts = [tasks["near constant"].audit.margins["eval"].draws for tasks in (first, second)]
    assert draw_counts[0] < draw_counts[1]
    assert second["near mutant"].audit.tolerance == 0.06


def test_verify_keeps_timings_and_rare_defect_of_earlier_run(tmp_path):
    # The seeds of the inputs are below 1,000 only in the run with seed 0.
    code = make_program("return x.sin() * (3 if torch.initial_seed() >= 1000 else torch.nan)")
    source = write_tasks(tmp_path / "tasks.jsonl", {"a": code})
    options = {"device": "cpu", "output": tmp_path / "records.jsonl"}
    timing = verify(source, time=True, **options).tasks[0].eager
    for rerun_options in ({"seed": 1}, {"seed": 1, "rerun": True}):
        (task,) = verify(source, **rerun_options, **options).tasks
        assert not task.audit.margins["eval"].nonfinite
        assert [(defect.code, defect.detail[-13:]) for defect in task.defects] == [
            ("nonfinite-output", "(with seed 0)")
        ]
        assert (task.safe_range, task.eager) == (None, timing)


def test_verify_replaces_outdated_record_and_keeps_its_timing(tmp_path):
    code = make_program("return x.relu().sin()", inputs="[torch.rand(64, 64)]")
    old_record = make_record("a", code, variants=None, eager=Timing(5.0, 1.0, 3))
    records_path = tmp_path / "records.jsonl"
    records_path.write_bytes(encode_records([old_record]))
    (task,) = verify(
        write_tasks(tmp_path / "tasks.jsonl", {"a": code}), device="cpu", output=records_path
    ).tasks
    assert [defect.code for defect in task.defects] == ["mutant-passes"]
    assert task.eager == Timing(5.0, 1.0, 3, environment=old_record.environment)
