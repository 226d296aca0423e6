from contextlib import closing

from msgspec.structs import replace

from kernel_curriculum.findings.records import MODES
from kernel_curriculum.ipc.jobs import AuditJob, AuditResult
from kernel_curriculum.pool.fork_server_client import ForkServerClient
from kernel_curriculum.pool.worker_pool import Pool
from kernel_curriculum.verification.local_runner import Attempt, LocalRunner
from tests.support import make_program


def make_audit_attempts(programs):
    return [Attempt(AuditJob(code, 0, MODES, 1e-2), timeout=60) for code in programs]


def test_local_runner_raises_memory_limit_when_task_exceeds_it():
    # The memory estimate includes tensors, but not NumPy arrays.
    large_tensor_code = make_program("return x[:64] * 3", inputs="[torch.randn(2**26)]")
    large_array_code = make_program("np.ones(2**26, 'float32')\nreturn x * 3", preamble="import numpy as np")
    attempts = make_audit_attempts([large_tensor_code, large_array_code])
    with closing(ForkServerClient(sandbox=True)) as fork_server:
        pool = Pool(fork_server, "cpu", None, requested_worker_count=2, cpu_count=2)
        pool.memory_per_worker_bytes = 2**27
        estimate, failure = (attempt.run_job(pool) for attempt in attempts)
        assert estimate.required_bytes >= 2**28
        assert failure.status == "oom"
        results = LocalRunner([pool]).run_attempts(attempts)
        assert [type(completed.result) for completed in results] == [AuditResult] * 2


def test_local_runner_uses_all_devices_unless_environment_is_required():
    attempts = make_audit_attempts(make_program(preamble=f"# {index}") for index in range(12))
    with closing(ForkServerClient(sandbox=True)) as fork_server:
        pools = [Pool(fork_server, "cpu", None, requested_worker_count=1, cpu_count=1) for _ in range(2)]
        for pool, gpu_name in zip(pools, "AB", strict=True):
            pool.environment = replace(pool.environment, gpu=gpu_name)
        results = list(LocalRunner(pools).run_attempts(attempts))
        assert sorted(result.code for result in results) == sorted(attempt.job.code for attempt in attempts)
        assert {result.environment.gpu for result in results} == {"A", "B"}
        restricted_results = LocalRunner(pools).run_attempts(attempts, pools[1].environment)
        assert {result.environment.gpu for result in restricted_results} == {"B"}
