import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kernel_curriculum import RemoteGrader
from tests.docs.page_runner import DOCS_DIRECTORY, run_page
from tests.grading.candidates import REFERENCE_CODE, make_candidate
from tests.serving.servers import TOKEN, create_client, run_server_process, wait_until
from tests.support import run_kcur


def test_serve_grades_requests_and_leaves_no_process_after_sigterm(device, tmp_path):
    def post_candidate(task_id, candidate_code, **fields):
        body = {"task_id": task_id, "reference_code": REFERENCE_CODE, "kernel_code": candidate_code}
        return client.post("/evaluate", json=body | fields)

    with (
        run_server_process(device, "--workers", "1", "--json", env={"TMPDIR": str(tmp_path)}) as process,
        create_client(process.url) as client,
        ThreadPoolExecutor() as executor,
    ):
        result = post_candidate("torch only", make_candidate()).json()
        assert result["correctness"] and result["decoy_kernel"] and result["kernel_runtime"] > 0
        grade = RemoteGrader(process.url).grade(
            REFERENCE_CODE, "import os\nraise Exception(dict(os.environ))"
        )
        assert grade.outcome == "runtime-error" and "PATH" in grade.error and TOKEN not in grade.error

        hanging_future = executor.submit(post_candidate, "hang", "import time\ntime.sleep(600)", timeout=600)
        wait_until(lambda: client.get("/status/hang").json().get("status") == "processing")
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        wait_until(lambda: client.get("/health").status_code == 503)
        process.terminate()  # Ends the grace period.
        stdout, stderr = process.communicate(timeout=60)

    assert hanging_future.result().status_code == 503
    assert (process.returncode, stderr) == (0, "")
    assert json.loads(stdout)["outcomes"] == {"no-kernel": 1, "runtime-error": 1}
    assert descendants and psutil.wait_procs(descendants, timeout=5)[1] == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_serving_page_starts_uses_and_stops_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    try:
        session = run_page(DOCS_DIRECTORY / "serving.md", tmp_path, replacements={"10907": str(port)})
        assert '"status": "healthy"' in session.outputs[0]
        wait_until(lambda: "Stopped. Outcomes: 1 no-kernel." in (tmp_path / "serve.log").read_text())
    finally:
        for process in psutil.process_iter(["cwd", "cmdline"]):
            if process.info["cwd"] == str(tmp_path) and str(port) in process.info["cmdline"]:
                process.terminate()


@pytest.mark.parametrize("token", ["", " "])
def test_serve_refuses_other_address_without_token(token):
    process = run_kcur("serve", "--cpu", "--host", "0.0.0.0", "--port", 0, env={"KCUR_TOKEN": token})
    assert process.returncode == 2 and "Set KCUR_TOKEN" in process.stderr


def test_serve_exits_3_when_port_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = run_kcur("serve", "--cpu", "--port", listener.getsockname()[1])
    assert process.returncode == 3 and "already in use" in process.stderr
