"""Builds C++ and CUDA extensions, and attributes a failed build to its source or to the machine."""

import math
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..errors import UnavailableError
from ..ipc.jobs import CompiledExtension, CompileJob, EmptyResult, JobFailure, PrecompileHeaderJob
from ..utils.system import get_cpu_count
from .fork_server_client import ForkServerClient
from .lease import Lease, to_job_failure
from .worker_handle import WorkerKilled

_BUILD_TIMEOUT_SECONDS = 600
_BUILD_MEMORY_BYTES = 16 * 2**30
_MAX_BUILD_ATTEMPTS = 3
# Precompiling the header costs as much as it saves in about this many builds.
_PRECOMPILE_BUILD_COUNT = 12
_HEADER_NAME = "precompiled/prelude.h"
# What gcc, clang, nvcc and the shell print if a compiler receives SIGKILL.
_KILLED_TOOL_PATTERN = re.compile(r"\bKilled\b|signal 9\b")
# A diagnostic in one of the files that `load_inline` writes. An error in a header can be the toolchain's.
_SOURCE_ERROR_PATTERN = re.compile(r"(main\.cpp|cuda\.cu)[:(][\d:)]+ error\b")

_CHECK_DECLARATION = "torch::Tensor copy(torch::Tensor x)"
_CPP_CHECK_JOB = CompileJob("check", (_CHECK_DECLARATION + " { return x.clone(); }",), functions={"copy": ""})
_CUDA_CHECK_SOURCE = """
__global__ void copy_kernel(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }
torch::Tensor copy(torch::Tensor x) {
    auto y = torch::empty_like(x);
    copy_kernel<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>());
    return y;
}"""
_CUDA_CHECK_JOB = replace(
    _CPP_CHECK_JOB,
    cpp_sources=(_CHECK_DECLARATION + ";",),
    cuda_sources=(_CUDA_CHECK_SOURCE,),
    with_cuda=True,
)


class ExtensionBuilder:
    """Builds each extension in a new sandboxed process. All methods are thread-safe."""

    def __init__(self, fork_server: ForkServerClient) -> None:
        self._fork_server = fork_server
        self._build_semaphore = threading.Semaphore(max(1, get_cpu_count() * 3 // 4))
        self._check_lock = threading.Lock()
        # The end of the last build that gave a loadable library, by architecture. None stands for the CPU.
        self._success_times: dict[str | None, float] = {}
        self._count_lock = threading.Lock()
        self._builds_without_header = 0

    def build_extension(self, job: CompileJob) -> CompiledExtension | JobFailure:
        """Return the library, or a failure that the job caused.

        Raises:
            UnavailableError: This machine cannot build a correct extension either.
        """
        for _ in range(_MAX_BUILD_ATTEMPTS):
            result = self._run_build(job)
            if is_source_error(result) or _is_loadable(result):
                break
            # Any flag can break a build in any way, so the message cannot show who is responsible.
            self._check_toolchain(job, failure_time=time.monotonic())
            if not _may_be_transient(result):
                break
        return result

    def _check_toolchain(self, failed_job: CompileJob, failure_time: float) -> None:
        """Build a correct kernel, unless a build for the same device has succeeded since `failure_time`."""
        check_job = _CUDA_CHECK_JOB if failed_job.with_cuda else _CPP_CHECK_JOB
        with self._check_lock:
            if self._success_times.get(failed_job.architecture, -math.inf) > failure_time:
                return
            result = self._run_build(replace(check_job, architecture=failed_job.architecture))
        if not _is_loadable(result):
            cause = result.failure.message if isinstance(result, JobFailure) else result.load_error
            raise UnavailableError(
                f"This machine cannot build a correct extension: {cause}\nCheck that the temporary directory "
                "has free space, and that the compilers, the assembler and the linker work. The sandbox can "
                "run them only from /usr, or from the prefix of Python, nvcc or CXX."
            )

    def _run_build(self, job: CompileJob) -> CompiledExtension | JobFailure:
        with self._build_semaphore:
            header_path = self._get_precompiled_header()
            job = replace(job, precompiled_header=str(header_path) if header_path else None)
            with self._fork_server.spawn_worker(
                "cpu", None, [header_path.parent] if header_path else []
            ) as worker:
                result = Lease(worker, _BUILD_MEMORY_BYTES, thread_count=1).run_job(
                    job, _BUILD_TIMEOUT_SECONDS
                )
        if not isinstance(result, CompiledExtension):
            return to_job_failure(result)
        if _is_loadable(result):
            self._success_times[job.architecture] = time.monotonic()
        return result

    def _get_precompiled_header(self) -> Path | None:
        """Return the header if it exists. Otherwise count the build, and precompile once that pays off."""
        if (header_path := self._fork_server.scratch_directory / _HEADER_NAME).exists():
            return header_path
        with self._count_lock:
            self._builds_without_header += 1
            if self._builds_without_header == _PRECOMPILE_BUILD_COUNT:
                threading.Thread(target=self._precompile_header, daemon=True).start()
        return None

    def _precompile_header(self) -> None:
        # This worker receives nothing from a candidate. If it fails, builds only stay slower.
        with suppress(UnavailableError, OSError), self._fork_server.spawn_worker("cpu", None) as worker:
            staged_path = worker.scratch_directory / _HEADER_NAME
            lease = Lease(worker, _BUILD_MEMORY_BYTES, thread_count=1)
            if isinstance(
                lease.run_job(PrecompileHeaderJob(str(staged_path)), _BUILD_TIMEOUT_SECONDS), EmptyResult
            ):
                staged_path.parent.rename((worker.scratch_directory.parent / _HEADER_NAME).parent)
                self._builds_without_header = 0  # A restarted fork server has a new directory.


def is_source_error(result: CompiledExtension | JobFailure) -> bool:
    """Return whether a build's first error is in the job's own code, so that it would occur again."""
    return isinstance(result, JobFailure) and bool(_SOURCE_ERROR_PATTERN.match(result.failure.message))


def _is_loadable(result: CompiledExtension | JobFailure) -> bool:
    return isinstance(result, CompiledExtension) and result.load_error is None


def _may_be_transient(result: CompiledExtension | JobFailure) -> bool:
    return isinstance(result, JobFailure) and (
        isinstance(result, WorkerKilled)
        or result.reason == "disk_full"
        or bool(_KILLED_TOOL_PATTERN.search(result.failure.message))
    )
