import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from kernel_curriculum import RemoteGrader, UnavailableError, UsageError
from kernel_curriculum.grading import remote_grader
from kernel_curriculum.grading.protocol import MAX_BODY_BYTES
from kernel_curriculum.grading.results import Grade
from kernel_curriculum.ipc.grading_jobs import KernelProfile
from tests.serving.servers import TOKEN, encode_grade, make_correct_grade, run_scripted_server, wait_until

CORRECT_CANDIDATE = encode_grade(make_correct_grade())


@pytest.fixture(autouse=True)
def shorten_retry_delay(monkeypatch):
    monkeypatch.setattr(remote_grader, "_MAX_RETRY_DELAY", 0.02)


@pytest.fixture(scope="module")
def server():
    with run_scripted_server(thread_count=1, max_queue=1) as scripted_server:
        yield scripted_server


@pytest.mark.parametrize(
    "grade",
    [
        make_correct_grade(kernels=[KernelProfile(name="k", own=True, launches=2, cuda_us=1.5)], n_regs=32),
        Grade(outcome="mismatch", error="1 µ", margin=0.5, seed=3),
        Grade(outcome="infra-error", error="the disk is full"),
    ],
    ids=lambda grade: grade.outcome,
)
def test_grade_returns_server_grade_without_seed(server, grade):
    with RemoteGrader(server.url + "/", timeout=7) as grader:
        assert grader.grade("\ud800", encode_grade(grade), entry_point="Net") == replace(grade, seed=None)
    request = server.requests[-1]
    assert (request.reference_code, request.timeout, request.entry_point) == ("\ud800", 7, "Net")


@pytest.mark.parametrize(
    ("require_kernel", "custom_fraction", "expected_outcome"),
    [(None, 0.0, "passed"), (0, 0.0, "no-kernel"), (0, 0.2, "passed"), (0.5, 0.2, "no-kernel")],
)
def test_grade_applies_own_kernel_requirement(server, require_kernel, custom_fraction, expected_outcome):
    grade = make_correct_grade(passed=False, outcome="no-kernel", own_kernel_time_share=custom_fraction)
    grader = RemoteGrader(server.url, require_kernel=require_kernel)
    assert grader.grade("", encode_grade(grade)).outcome == expected_outcome


def test_grade_grades_once_despite_full_queue_and_socket_timeouts(server, monkeypatch):
    monkeypatch.setattr(remote_grader, "_SOCKET_TIMEOUT", 0.5)
    grader = RemoteGrader(server.url, retry_timeout=10)
    server.requests.clear()
    server.unblocked.clear()
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(grader.grade, name, CORRECT_CANDIDATE) for name in "abc"]
        time.sleep(0.7)
        server.unblocked.set()
        assert all(future.result().passed for future in futures)
    assert sorted(request.reference_code for request in server.requests) == ["a", "b", "c"]


def test_grade_retries_until_server_restarts():
    with run_scripted_server() as first_server:
        grader = RemoteGrader(first_server.url)
        short_timeout_grader = RemoteGrader(first_server.url, retry_timeout=0.05)
    with pytest.raises(UnavailableError, match="Cannot connect"):
        RemoteGrader(first_server.url)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(grader.grade, "", CORRECT_CANDIDATE)
        with pytest.raises(UnavailableError, match=r"unavailable for 0\.05 seconds"):
            short_timeout_grader.grade("", CORRECT_CANDIDATE)
        with run_scripted_server(port=first_server.port):
            wait_until(future.done)
    assert future.result().passed


def test_grade_sends_token_and_omits_it_from_errors(monkeypatch):
    monkeypatch.setenv("KCUR_TOKEN", TOKEN + "\n")
    with run_scripted_server(token=TOKEN) as server:
        assert RemoteGrader(server.url).grade("", CORRECT_CANDIDATE).passed
        with pytest.raises(UnavailableError, match="401") as error_info:
            RemoteGrader(server.url.replace("//", "//:hunter2@")).grade("", CORRECT_CANDIDATE)
    assert "hunter2" not in str(error_info.value)


def test_grade_returns_compile_error_for_oversized_candidate(server):
    assert RemoteGrader(server.url).grade("", "x" * MAX_BODY_BYTES).outcome == "compile-error"


@pytest.mark.parametrize("url", ["localhost:1", "ftp://localhost", "http://:hunter2@localhost:x", "http://"])
def test_remote_grader_rejects_malformed_url(url):
    with pytest.raises(UsageError, match="http://HOST:PORT") as error_info:
        RemoteGrader(url)
    assert "hunter2" not in str(error_info.value)
