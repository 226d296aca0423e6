import json
import os
import socket
import subprocess
import sys

import pytest

from tests.grading.candidates import make_candidate
from tests.support import REPOSITORY_ROOT, make_program, run_kcur, write_jsonl, write_tasks

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SAMPLE_COUNT = 8


@pytest.fixture(scope="module")
def cluster_run(tmp_path_factory):
    """The directory of a run of `two_node_cluster.py`, its task ids, and the results of its commands."""
    pytest.importorskip("ray")
    tmp_path = tmp_path_factory.mktemp("ray")
    if subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("this user cannot create namespaces")
    # Without this file, Ray tries to detect its cloud provider.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (tmp_path / "token").write_text("mock")
    programs = {
        str(index): make_program(preamble=f"import time\ntime.sleep(0.2)  # {index}") for index in range(20)
    }
    programs["reads private file"] = make_program(
        preamble=f"try: open({str(tmp_path / 'token')!r})\nexcept OSError: pass\nelse: 1 / 0"
    )
    write_tasks(tmp_path / "tasks.jsonl", programs)
    candidates = [
        make_candidate(
            f"return torch.tanh(x) * {scale}", init="pass", preamble="import time; time.sleep(0.5)"
        )
        for scale in (3, 2)
    ]
    samples = [{"task_id": "0", "kernel_code": candidates[index % 2]} for index in range(SAMPLE_COUNT)]
    write_jsonl(tmp_path / "samples.jsonl", samples)
    process = subprocess.run(
        [
            *UNSHARE_COMMAND,
            sys.executable,
            REPOSITORY_ROOT / "tests/verification/two_node_cluster.py",
            tmp_path,
        ],
        env={
            **os.environ,
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return tmp_path, list(programs), *map(json.loads, process.stdout.splitlines())


def test_ray_runner_records_each_task_once_when_node_fails(cluster_run):
    directory, task_ids, first_result, resumed_result, _ = cluster_run
    records_path = directory / "records.jsonl"
    assert first_result["summary"]["statuses"] == {"ok": 21}
    assert resumed_result["summary"]["reused"] == 21
    assert all(task["eager"] for task in resumed_result["tasks"])
    recorded_task_ids = [json.loads(line)["task_ids"] for line in records_path.read_text().splitlines()]
    assert sorted(recorded_task_ids) == sorted([name] for name in task_ids)


def test_ray_grader_grades_each_sample_once_when_node_fails(cluster_run):
    directory, *_, report = cluster_run
    assert [row["outcome"] for row in report["rows"]] == ["passed", "mismatch"] * (SAMPLE_COUNT // 2)
    assert list(map(json.loads, (directory / "results.jsonl").read_text().splitlines())) == report["rows"]


def test_ray_runner_fails_immediately_when_address_is_unreachable():
    pytest.importorskip("ray")
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        process = run_kcur(
            "verify", REPOSITORY_ROOT, "--ray", f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        )
    assert (process.returncode, "ray status" in process.stderr) == (3, True)
