import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from kernel_curriculum.grading.protocol import MAX_BODY_BYTES
from kernel_curriculum.grading.results import Grade
from kernel_curriculum.ipc.grading_jobs import KernelProfile
from kernel_curriculum.serving import http_server
from tests.serving.servers import (
    TOKEN,
    URL_ENCODED_TOKEN,
    create_client,
    encode_grade,
    make_correct_grade,
    run_scripted_server,
    wait_until,
)

CORRECT_GRADE = make_correct_grade()
MISMATCH_GRADE = Grade(outcome="mismatch", error="too large")
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture
def server():
    with run_scripted_server(thread_count=1, max_queue=2) as scripted_server:
        yield scripted_server


@pytest.fixture(scope="module")
def shared_server():
    with run_scripted_server() as scripted_server:
        yield scripted_server


@pytest.fixture
def executor(server):
    with ThreadPoolExecutor(8) as thread_pool:
        yield thread_pool
        server.unblocked.set()


def make_body(task_id="a", grade=CORRECT_GRADE, **fields):
    return {"task_id": task_id, "reference_code": "reference", "kernel_code": encode_grade(grade), **fields}


def post_request(server, *args, **fields):
    return server.client.post("/evaluate", json=make_body(*args, **fields))


def get_status(server, task_id):
    return server.client.get(f"/status/{task_id}").json().get("status")


def fill_queue(server, executor):
    """Block the grader, and return the futures of one running and one pending request."""
    server.unblocked.clear()
    running_future = executor.submit(post_request, server, "running")
    wait_until(lambda: get_status(server, "running") == "processing")
    pending_future = executor.submit(post_request, server, "pending")
    wait_until(lambda: get_status(server, "pending") == "pending")
    return running_future, pending_future


@pytest.mark.parametrize(
    ("grade", "expected"),
    [
        (CORRECT_GRADE, ["completed", True, True, False, None, 1.5]),
        (MISMATCH_GRADE, ["completed", True, False, False, "CORRECTNESS_ERROR", 0]),
        (Grade(outcome="runtime-error", error="e"), ["completed", True, False, False, "RUNTIME_ERROR", 0]),
        (Grade(outcome="timeout", error="e"), ["completed", True, False, False, "TIMEOUT_ERROR", 0]),
        (Grade(outcome="compile-error", error="e"), ["failed", False, False, False, "COMPILATION_ERROR", 0]),
        (Grade(outcome="unjudgeable", error="e"), ["failed", False, False, False, "UNJUDGEABLE_TASK", 0]),
        (make_correct_grade(passed=False, outcome="no-kernel"), ["completed", True, True, True, None, 1.5]),
    ],
    ids=lambda value: getattr(value, "outcome", ""),
)
def test_evaluate_returns_kernelgym_result_on_every_route(shared_server, grade, expected):
    task_id = f"run 1/{grade.outcome}"
    response = post_request(shared_server, task_id, grade, timeout=None, entry_point=None, num_trials=5)

    result = response.json()
    names = ["status", "compiled", "correctness", "decoy_kernel", "error_code", "speedup"]
    assert (response.status_code, [result[name] for name in names]) == (200, expected)
    expected_runtimes = (0.75, 0.5) if result["correctness"] else (-1, -1)
    assert (result["reference_runtime"], result["kernel_runtime"]) == expected_runtimes
    assert shared_server.client.get(f"/results/{task_id}").json() == result
    expected_status = {"task_id": task_id, "status": expected[0]}
    expected_status |= {"error_message": grade.error} if grade.error else {}
    assert shared_server.client.get(f"/status/{task_id}").json() == expected_status


def test_evaluate_reports_kernel_times_and_compiled_baseline_without_seed(shared_server):
    kernels = [
        KernelProfile(name="cudnn", own=False, launches=1, cuda_us=300.0),
        KernelProfile(name="epilogue", own=True, launches=1, cuda_us=100.0),
    ]
    grade = make_correct_grade(kernels=kernels, own_kernel_time_share=0.25, speedup_over_compile=0.5)

    response = post_request(shared_server, "b", grade, reference_backend="torch_compile", include_grade=True)

    result = response.json()
    assert (result["speedup"], result["reference_runtime"]) == (0.5, 0.25)
    expected_metadata = {
        "num_custom_kernels": 1,
        "num_total_kernels": 2,
        "custom_kernel_cuda_time_in_profiling_us": 100,
        "total_kernel_run_time_in_profiling_us": 400,
    }
    assert result["metadata"].items() >= expected_metadata.items()
    assert "seed" not in response.text and str(grade.seed) not in response.text


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b"{", "not a valid JSON"),
        (b"\xff", "not a valid JSON"),
        (b"[" * 100_000, "not a valid JSON"),
        (b"[]", "Expected `object`"),
        (json.dumps(make_body(kernel_code=None)), "kernel_code"),
        (json.dumps(make_body(task_id="")), "task_id"),
        (json.dumps(make_body(timeout="soon")), "timeout"),
        (json.dumps(make_body(timeout=-1)), "timeout"),
    ],
    ids=range(8),
)
def test_evaluate_returns_400_for_malformed_body(shared_server, body, expected_message):
    response = shared_server.client.post("/evaluate", content=body, headers=JSON_HEADERS)
    assert response.status_code == 400 and expected_message in response.json()["detail"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_evaluate_returns_413_for_large_body(shared_server, is_chunked):
    body = json.dumps(make_body(reference_code="x" * MAX_BODY_BYTES)).encode()
    content = iter([body]) if is_chunked else body
    assert shared_server.client.post("/evaluate", content=content, headers=JSON_HEADERS).status_code == 413


def test_evaluate_continues_after_disconnect_and_joins_repeated_id(server, executor):
    server.unblocked.clear()
    with pytest.raises(httpx2.ReadTimeout):
        server.client.post("/evaluate", json=make_body(), timeout=0.2)
    wait_until(lambda: get_status(server, "a") == "processing")
    assert server.client.get("/results/a").status_code == 404
    repeated_future = executor.submit(post_request, server)

    server.unblocked.set()

    assert repeated_future.result().json()["correctness"]
    assert post_request(server).json()["correctness"] and len(server.requests) == 1
    assert post_request(server, force_refresh=True).is_success and len(server.requests) == 2


def test_evaluate_grades_again_when_id_has_other_content(server, executor):
    server.unblocked.clear()
    first_future = executor.submit(post_request, server)
    wait_until(lambda: get_status(server, "a") == "processing")
    second_future = executor.submit(post_request, server, "a", MISMATCH_GRADE)
    wait_until(lambda: get_status(server, "a") == "pending")

    server.unblocked.set()

    assert [future.result().json()["correctness"] for future in (first_future, second_future)] == [
        True,
        False,
    ]
    assert not server.client.get("/results/a").json()["correctness"]
    changes = [{"reference_code": "other"}, {"entry_point": "Net"}, {"reference_backend": "torch_compile"}]
    for fields in [*changes, {"timeout": 5}]:
        post_request(server)
        request_count = len(server.requests)
        assert post_request(server, **fields).is_success and len(server.requests) == request_count + 1


@pytest.mark.parametrize("kernel_code", [encode_grade(Grade(outcome="infra-error", error="no disk")), "bug"])
def test_evaluate_returns_503_and_stores_nothing_when_grader_fails(server, kernel_code):
    assert [post_request(server, kernel_code=kernel_code).status_code for _ in range(2)] == [503, 503]
    assert len(server.requests) == 2
    assert [server.client.get(f"/{route}/a").status_code for route in ("status", "results")] == [404, 404]


def test_evaluate_returns_429_until_cancellation_frees_queue(server, executor):
    running_future, pending_future = fill_queue(server, executor)
    rejection = post_request(server)
    assert (rejection.status_code, rejection.headers["Retry-After"]) == (429, "1")

    assert server.client.delete("/tasks/pending").is_success
    accepted_future = executor.submit(post_request, server)
    wait_until(lambda: get_status(server, "a") == "pending")
    assert server.client.delete("/tasks/running").is_success

    for future in (running_future, pending_future):
        assert future.result().json()["error_code"] == "CANCELLED"
    server.unblocked.set()
    assert accepted_future.result().json()["correctness"]
    assert [request.task_id for request in server.requests] == ["running", "a"]
    assert get_status(server, "running") == "failed"
    assert [server.client.delete(f"/tasks/{task_id}").status_code for task_id in ("a", "b")] == [404, 404]
    assert post_request(server, "pending").json()["correctness"]


def test_server_evicts_oldest_results_at_size_limit():
    large_grade = Grade(outcome="mismatch", error="e" * 40_000)
    with run_scripted_server(max_stored_bytes=100_000) as server:
        for task_id in "abcd":
            post_request(server, task_id, large_grade)
        assert [get_status(server, task_id) for task_id in "abcd"] == [None, None, "completed", "completed"]


@pytest.mark.parametrize(("finishes_in_time", "expected_status"), [(True, 200), (False, 503)])
def test_server_answers_open_requests_when_stopped(
    server, executor, monkeypatch, finishes_in_time, expected_status
):
    monkeypatch.setattr(http_server, "GRACE_PERIOD", 60 if finishes_in_time else 0.01)
    running_future, pending_future = fill_queue(server, executor)

    server.stop_event.set()

    assert pending_future.result().status_code == 503
    if finishes_in_time:
        assert post_request(server).status_code == server.client.get("/health").status_code == 503
        server.unblocked.set()
    assert running_future.result().status_code == expected_status
    if finishes_in_time:
        time.sleep(0.2)
        assert server.client.get("/results/running").is_success


def test_server_requires_token_on_every_route_except_health():
    with run_scripted_server(token=TOKEN) as server:
        assert server.client.get("/health").json()["status"] == "healthy"
        routes = [("POST", "/evaluate"), ("GET", "/status/a"), ("GET", "/results/a"), ("DELETE", "/tasks/a")]
        for authorization in ["", "Bearer", f"Bearer {TOKEN}x", "Basic !", "Basic dXNlcjo=", b"Bearer \xe9"]:
            for method, route in routes:
                headers = {"Authorization": authorization}
                assert (
                    server.client.request(method, route, json=make_body(), headers=headers).status_code == 401
                )
        assert server.requests == []

        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "grader.test"}
        assert server.client.post("/evaluate", json=make_body(), headers=headers).is_success
        with create_client(server.url.replace("//", f"//anyone:{URL_ENCODED_TOKEN}@")) as client:
            assert client.get("/results/a").is_success


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Origin": "http://page.test"}, 403),
        ({"Origin": "http://localhost:8888"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.test:10907"}, 403),
        ({"Host": "localhost.page.test"}, 403),
        ({"Content-Type": "text/plain"}, 400),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Content-Type": "application/json; charset=utf-8"}, 200),
    ],
    ids=str,
)
def test_server_rejects_only_requests_that_web_pages_can_send(shared_server, headers, expected_status):
    body = make_body(str(headers))
    assert shared_server.client.post("/evaluate", json=body, headers=headers).status_code == expected_status
    was_graded = body["task_id"] in [request.task_id for request in shared_server.requests]
    assert was_graded == (expected_status == 200)


def test_server_logs_no_error_when_client_disconnects_during_upload(server, caplog):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        headers = "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: 100"
        connection.sendall(f"POST /evaluate HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
    assert post_request(server).is_success and caplog.text == ""
