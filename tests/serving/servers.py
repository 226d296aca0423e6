"""Starts servers on loopback ports: the real command, and one whose grades the test chooses."""

import os
import re
import subprocess
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
from msgspec import json

from kernel_curriculum.grading.results import Grade
from kernel_curriculum.serving.access import open_listening_socket
from kernel_curriculum.serving.http_server import HttpServer
from kernel_curriculum.serving.job_queue import JobQueue
from tests.support import KCUR_COMMAND

TOKEN = "s3cret:/@token"
URL_ENCODED_TOKEN = "s3cret%3A%2F%40token"


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, "the condition is still false after the timeout"
        time.sleep(0.01)


def create_client(url, **options):
    return httpx2.Client(base_url=url, timeout=600, trust_env=False, **options)


def make_correct_grade(**fields):
    defaults = {"cuda_us": 500.0, "speedup": 1.5, "own_kernel_time_share": 1.0, "seed": 987654321}
    return Grade(**{"passed": True, "outcome": "passed", **defaults, **fields})


def encode_grade(grade):
    """Return candidate code for which the scripted server returns `grade`."""
    return f"ModelNew = {json.encode(grade).hex()!r}"


@contextmanager
def run_scripted_server(*, token="", port=0, thread_count=2, max_queue=8, **queue_options):
    """Run the HTTP server in a thread. Its gradings wait while `unblocked` is clear."""
    server = SimpleNamespace(requests=[], unblocked=threading.Event(), stop_event=threading.Event())
    server.unblocked.set()

    def grade_request(request):
        server.requests.append(request)
        server.unblocked.wait()
        return json.decode(bytes.fromhex(request.kernel_code.split("'")[1]), type=Grade)

    with open_listening_socket("127.0.0.1", port, token) as listener:
        server.port = listener.getsockname()[1]
        server.url = f"http://127.0.0.1:{server.port}"
        server.queue = JobQueue(grade_request, thread_count, max_queue, **queue_options)
        http_server = HttpServer(server.queue, token, thread_count, lambda: None, server.stop_event)
        thread = threading.Thread(target=http_server.run, args=([listener],))
        thread.start()
        try:
            with create_client(server.url) as server.client:
                yield server
        finally:
            server.unblocked.set()
            server.stop_event.set()
            thread.join()


@contextmanager
def run_server_process(device, *arguments, env=None):
    """Run `kcur serve` with `TOKEN`, and yield the process. Its `url` contains the token."""
    command = [*KCUR_COMMAND, "serve", "--cpu" if device == "cpu" else "--gpu", "--port", "0", *arguments]
    with subprocess.Popen(
        command,
        env={**os.environ, "KCUR_TOKEN": TOKEN, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output = ""
            while not (match := re.search(r"Listening on http://(\S+)\.", output)):
                line = process.stderr.readline()
                assert line, output
                output += line
            process.url = f"http://kcur:{URL_ENCODED_TOKEN}@{match[1]}"
            yield process
        finally:
            if process.returncode is None:
                process.terminate()
                process.communicate()
