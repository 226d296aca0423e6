"""Attributes each failure to exactly one of the candidate, the task and the environment."""

import shutil
import tempfile
from importlib.util import find_spec

from ..findings.records import Device
from ..ipc.jobs import JobFailure, JobResult
from ..pool.lease import to_job_failure
from ..pool.worker_handle import WorkerKilled
from ..pool.worker_pool import GIB, is_out_of_memory
from .results import Outcome

_MAX_ERROR_LENGTH = 5000
_MIN_FREE_DISK_BYTES = GIB
_DISK_FULL_MESSAGE = "the disk that contains the temporary directory is full"


class GradingError(Exception):
    """Ends a grading with an outcome other than "passed"."""

    def __init__(self, outcome: Outcome, message: str, margin: float | None = None) -> None:
        self.outcome: Outcome = outcome
        self.message = message[:_MAX_ERROR_LENGTH]
        self.margin = margin


def classify_candidate_failure(result: JobResult, device: Device) -> GradingError:
    """Return the error of a job that ran candidate code.

    A candidate can make its worker report any reason, so this process confirms each environmental cause.
    """
    if is_out_of_memory(result) and not isinstance(result, JobFailure):
        return GradingError("runtime-error", "the candidate ran out of memory")
    job_failure = to_job_failure(result)
    needs_gpu = job_failure.reason == "missing_gpu" or job_failure.missing_package == "triton"
    if needs_gpu and device != "cuda":
        return GradingError(
            "runtime-error", f"the candidate needs a GPU, but is graded on a CPU ({job_failure.failure})"
        )
    if job_failure.missing_package == "triton" and find_spec("triton") is None:
        return GradingError("infra-error", "the candidate needs the package triton, which is not installed")
    if _is_disk_full_error(job_failure):
        return GradingError("infra-error", _DISK_FULL_MESSAGE)
    outcomes_by_status: dict[str, Outcome] = {"invalid": "compile-error", "timeout": "timeout"}
    return GradingError(outcomes_by_status.get(job_failure.status, "runtime-error"), str(job_failure.failure))


def classify_task_failure(result: JobResult) -> GradingError:
    """Return the error of a job that measured a task, before any of its candidates is graded."""
    if is_out_of_memory(result):
        return GradingError("infra-error", "the task needs more memory than the device has")
    job_failure = to_job_failure(result)
    if _is_disk_full_error(job_failure):
        return GradingError("infra-error", _DISK_FULL_MESSAGE)
    # A task is skipped if it needs a package, a download or a GPU that this machine lacks.
    is_environmental = isinstance(job_failure, WorkerKilled) or job_failure.status == "skipped"
    outcome: Outcome = (
        "infra-error" if is_environmental or job_failure.reason == "missing_c_compiler" else "unjudgeable"
    )
    return GradingError(outcome, f"the task's status is {job_failure.status}, in {job_failure.failure}")


def _is_disk_full_error(job_failure: JobFailure) -> bool:
    """Return whether a job failed because the disk is full.

    Any program can raise `ENOSPC`, so the reported reason is confirmed against the free disk space.
    """
    return (
        job_failure.reason == "disk_full"
        and shutil.disk_usage(tempfile.gettempdir()).free < _MIN_FREE_DISK_BYTES
    )
