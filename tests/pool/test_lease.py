"""A job that hangs, or is slow, must not keep the device from the other jobs."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel_curriculum.ipc.jobs import TimingResult
from tests.pool.programs import make_job, run_job, wait_until

MARK_START = "open(os.environ['HOME'] + '/started', 'w').close()\n"


def start_job(executor, lease, forward, timeout=60, **options):
    """Start a job, and return its future once its first forward pass has begun."""
    future = executor.submit(lease.run_job, make_job(forward=MARK_START + forward), timeout, **options)
    wait_until((lease.worker.scratch_directory / "started").exists)
    return future


@pytest.mark.parametrize(
    ("hang", "is_asynchronous"),
    [("while True: pass", True), ("time.sleep(60)", True), ("ctypes.PyDLL(None).sleep(60)", False)],
)
def test_timing_finishes_while_another_job_hangs_on_the_host(pool, hang, is_asynchronous):
    with ThreadPoolExecutor(1) as executor, pool.lease_worker_pair(2**30, 2**30, 0) as (other_lease, lease):
        lease.worker.is_asynchronous = is_asynchronous
        hanging_job = start_job(executor, lease, hang, max_hold_seconds=30)
        assert isinstance(other_lease.run_job(make_job(), 60), TimingResult)
        assert not hanging_job.done()
        os.kill(lease.worker.pid, signal.SIGKILL)
        hanging_job.result()


@pytest.mark.parametrize("is_asynchronous", [True, False])
def test_paused_job_makes_no_progress_and_uses_none_of_its_timeout(pool, is_asynchronous):
    forward = "while not os.path.exists('../stop'):\n    open('../ticks', 'a').write('.')\nreturn x * 3"
    with ThreadPoolExecutor(1) as executor, pool.lease_worker_pair(2**30, 2**30, 0) as (other_lease, lease):
        lease.worker.is_asynchronous = is_asynchronous
        ticks_path = lease.worker.scratch_directory / "ticks"
        paused_job = start_job(executor, lease, forward)
        wait_until(ticks_path.exists)
        start_time = time.monotonic()
        with other_lease.hold_device("exclusive"):
            time.sleep(0.05)  # A write that released the GIL can still complete.
            tick_count = ticks_path.stat().st_size
            clock_time = lease.worker._read_clock()
            time.sleep(0.5)
            assert (ticks_path.stat().st_size, lease.worker._read_clock()) == (tick_count, clock_time)
        assert lease.worker._read_clock() - clock_time < time.monotonic() - start_time - 0.5
        wait_until(lambda: ticks_path.stat().st_size > tick_count)
        (lease.worker.scratch_directory / "stop").touch()
        assert isinstance(paused_job.result(), TimingResult)


def test_job_times_out_when_it_does_not_pause_within_hold_limit(pool, device):
    # A function of a PyDLL keeps the GIL, as does a C++ extension that waits for a kernel.
    hang = "torch.cuda._sleep(10**12); x.sum().item()" if device == "cuda" else "ctypes.PyDLL(None).sleep(60)"
    with ThreadPoolExecutor(1) as executor, pool.lease_worker_pair(2**30, 2**30, 0) as (other_lease, lease):
        lease.worker.is_asynchronous = True
        hanging_job = start_job(executor, lease, hang, max_hold_seconds=0.3)
        time.sleep(0.2)
        assert isinstance(other_lease.run_job(make_job(), 60), TimingResult)
        result = hanging_job.result()
    assert (result.status, result.failure.message) == (
        "timeout",
        "kept the device from other jobs for more than 0.3 s",
    )


def test_job_times_out_when_it_hangs_with_exclusive_access(pool):
    job = make_job("calls = []", "calls.append(1)\ntime.sleep(60 * (len(calls) > 1))\nreturn x * 3")
    result = run_job(pool, job, max_hold_seconds=0.3)
    assert (result.status, result.failure.phase) == ("timeout", "time")
    assert "more than 0.3 s" in result.failure.message


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        ("with context.lock_device('exclusive'): time.sleep(0.1)", "timeout"),
        ("context._request_access('none')", "crash"),
    ],
)
def test_job_fails_when_it_requests_the_lock_repeatedly(pool, body, expected_status):
    preamble = "import inspect\n"
    preamble += (
        "context = next(f[0].f_locals['context'] for f in inspect.stack(0) if 'context' in f[0].f_locals)\n"
    )
    result = run_job(pool, make_job(f"{preamble}while True:\n    {body}"), max_hold_seconds=0.3)
    assert result.status == expected_status
    assert "requests" in result.failure.message or "more than 0.3 s" in result.failure.message


def test_pause_waits_for_queued_kernels(pool, gpu):
    forward = (
        "torch.cuda._sleep(2 * 10**9)\n" + MARK_START.replace("started", "launched") + "time.sleep(2)\n1 / 0"
    )
    with ThreadPoolExecutor(1) as executor, pool.lease_worker_pair(2**30, 2**30, 0) as (other_lease, lease):
        job = start_job(executor, lease, forward)
        wait_until((lease.worker.scratch_directory / "launched").exists)
        start_time = time.monotonic()
        with other_lease.hold_device("exclusive"):
            assert 0.5 < time.monotonic() - start_time < 1.9  # The kernel takes about a second.
        assert "ZeroDivisionError" in job.result().failure.message


def test_pause_does_not_invalidate_graph_capture(pool, gpu):
    forward = "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):\n    y = x * 3\n    time.sleep(0.2)\n"
    with ThreadPoolExecutor(1) as executor, pool.lease_worker_pair(2**30, 2**30, 0) as (other_lease, lease):
        job = start_job(executor, lease, forward + "graph.replay()\nreturn y")
        while not job.done():
            with other_lease.hold_device("exclusive"):
                pass
            time.sleep(0.02)
        assert isinstance(job.result(), TimingResult), job.result()
