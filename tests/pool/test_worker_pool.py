"""Nothing that a program leaves behind, and no killed process, may affect a later job."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kernel_curriculum.ipc.jobs import JobFailure, TimingResult
from kernel_curriculum.pool.sandbox_policy import LimitPolicy
from kernel_curriculum.pool.worker_handle import WorkerKilled
from tests.pool.programs import is_running, make_job, run_job, wait_until

MIB = 2**20
LEFTOVERS = {
    "nested directories": "for _ in range(1200): os.mkdir('d'); os.chdir('d')",
    "paths over PATH_MAX": "for _ in range(100): os.mkdir('d' * 99); os.chdir('d' * 99)",
    "unreadable directory": "os.mkdir('d', 0o300); open('d/file', 'w').close(); os.mkdir('empty', 0)",
    "special files": "os.mkfifo('fifo'); os.symlink('loop', 'loop'); open(b'\\xff\\n', 'w').close()",
    "daemon": "subprocess.run('sleep 60 &', shell=True, start_new_session=True, close_fds=False)",
    "stopped child": "if not os.fork(): os.kill(os.getpid(), signal.SIGSTOP); os._exit(0)",
    "fork that outlives the worker": "if os.fork(): os._exit(3)\ntime.sleep(60)",
}

SMALL_LIMITS = LimitPolicy(
    extra_host_memory_bytes=1024 * MIB,
    disk_bytes=8 * MIB,
    file_count=200,
    process_count=8,
    extra_thread_count=32,
)
WRITE_FILES = "for file in files: file.write(bytes(2**20)); file.flush()"
# The code that exceeds a limit by a bounded amount, and the end of the expected message.
VIOLATIONS = {
    "large file": ("open('file', 'wb').write(bytes(9 * 2**20))", "8 MiB of disk space"),
    "small files": (f"files = [open(str(i), 'wb') for i in range(9)]\n{WRITE_FILES}", "8 MiB of disk space"),
    "deleted files": (
        f"files = [tempfile.TemporaryFile() for _ in range(9)]\n{WRITE_FILES}",
        "of disk space",
    ),
    "preallocated file": ("os.posix_fallocate(os.open('f', os.O_CREAT | os.O_RDWR), 0, 2**24)", "disk space"),
    "empty files": ("for index in range(201): open(str(index), 'w').close()", "200 files"),
    "descriptors": ("for _ in range(201): os.dup(0)", "200 files"),
    "children": ("for _ in range(8): subprocess.Popen(['sleep', '60'])", "8 processes"),
    "orphans": ("for _ in range(8): os.system('sleep 60 &')", "8 processes"),
    "doubling processes": (
        "os.system('f() { [ $1 = 0 ] && exec sleep 60; f $(($1-1)) & f $(($1-1)); }; f 5')",
        "8 processes",
    ),
    "threads": (
        "threading.stack_size(2**16)\nfor _ in range(33 + 4 * os.cpu_count()):\n"
        "    threading.Thread(target=time.sleep, args=[60]).start()",
        "threads",
    ),
    "shared memory": ("memory = mmap.mmap(-1, 2**30, mmap.MAP_SHARED | mmap.MAP_POPULATE)", "of host memory"),
    "memfd": (
        "file = os.memfd_create('')\nfor _ in range(2**10): os.write(file, bytes(2**20))",
        "host memory",
    ),
}


def test_lease_leaves_no_process_file_or_descriptor_behind(pool):
    run_job(pool, make_job())
    wait_until(lambda: pool.standby_workers._ready_workers)
    descriptor_count = psutil.Process().num_fds()
    for name, code in LEFTOVERS.items():
        with pool.lease_worker(new_process=True) as lease:
            result = lease.run_job(make_job(code), 30)
        assert isinstance(result, TimingResult) or result.status == "crash", name
        assert not isinstance(result, WorkerKilled), name
        assert not lease.worker.scratch_directory.exists(), name
        with pytest.raises(ProcessLookupError):
            os.killpg(lease.worker.pid, 0)
    wait_until(lambda: pool.standby_workers._ready_workers)
    assert psutil.Process().num_fds() == descriptor_count
    with pool.lease_worker(pool.max_memory_bytes) as lease:
        assert isinstance(lease.run_job(make_job(), 30), TimingResult)


def test_lease_does_not_delete_target_of_symbolic_link(pool, tmp_path):
    (tmp_path / "file").write_text("content")
    run_job(pool, make_job(f"{LEFTOVERS['nested directories']}\nos.symlink({str(tmp_path)!r}, 'link')"))
    assert (tmp_path / "file").read_text() == "content"


@pytest.mark.parametrize("name", VIOLATIONS)
def test_job_crashes_without_affecting_other_worker_when_it_exceeds_limit(pool, name):
    code, expected_message = VIOLATIONS[name]
    with pool.lease_worker_pair(2**30, 64 * MIB, 0) as (other_lease, lease):
        lease.worker._limit_policy = SMALL_LIMITS
        result = lease.run_job(make_job(f"{code}\ntime.sleep(30)"), 60)
        assert (type(result), result.status) == (JobFailure, "crash"), result
        assert result.failure.message.endswith(expected_message)
        assert isinstance(other_lease.run_job(make_job(), 30), TimingResult)


def test_job_cannot_raise_its_memory_limit(pool, device):
    if device == "cuda":
        pytest.skip("KCUR_TEST_DEVICE is cuda")
    code = """unlimited = (ctypes.c_long * 2)(-1, -1)
assert ctypes.CDLL(None).setrlimit(resource.RLIMIT_DATA, unlimited) == -1
assert ctypes.CDLL(None).prlimit(os.getpid(), resource.RLIMIT_DATA, unlimited, None) == -1
torch.empty(2**28, dtype=torch.uint8)"""
    with pool.lease_worker_pair(2**30, 64 * MIB, 0) as (_, lease):
        assert lease.run_job(make_job(code), 30).status == "oom"


def test_lease_replaces_idle_and_standby_workers_that_were_killed(pool):
    with pool.lease_worker() as lease:
        fork_server = psutil.Process(lease.worker.pid).parent()
    pool.standby_workers.start_missing_workers()
    wait_until(lambda: pool.standby_workers._ready_workers)
    for process in fork_server.children():
        process.kill()
    with pool.lease_worker_pair(2**30, 2**30, 0) as leases:
        assert [type(lease.run_job(make_job(), 30)) for lease in leases] == [TimingResult] * 2


def test_lease_worker_pair_prefers_worker_with_same_affinity(pool):
    with (
        pool.lease_worker_pair(2**30, 2**30, 0, affinity="first") as (first_lease, _),
        pool.lease_worker_pair(2**30, 2**30, 0, affinity="second") as (second_lease, _),
    ):
        pass
    for affinity, expected_lease in (("second", second_lease), ("first", first_lease)):
        with pool.lease_worker_pair(2**30, 2**30, 0, affinity=affinity) as (lease, _):
            assert lease.worker is expected_lease.worker


@pytest.mark.parametrize("target", ["worker", "fork server"])
def test_job_returns_worker_killed_and_its_child_exits_when_process_is_killed(pool, target):
    job = make_job("subprocess.run(['sleep', '60'], close_fds=False)")
    with ThreadPoolExecutor(1) as executor, pool.lease_worker() as lease:
        future = executor.submit(lease.run_job, job, 60)
        worker = psutil.Process(lease.worker.pid)
        (child,) = wait_until(worker.children)
        (worker if target == "worker" else worker.parent()).kill()
        assert isinstance(future.result(timeout=20), WorkerKilled)
    wait_until(lambda: not is_running(child))
    with pool.lease_worker_pair(2**30, 2**30, 0) as leases:
        assert [type(lease.run_job(make_job(), 30)) for lease in leases] == [TimingResult] * 2
    assert not lease.worker.scratch_directory.exists()
