"""A worker's main loop: apply the sandbox, open the device, then execute jobs until the channel closes."""

import gc
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Otherwise the meta device imports it on first use, which takes a second in each fork.
from msgspec.structs import replace

from ..ipc.channel import Channel
from ..ipc.jobs import (
    AuditJob,
    CompileJob,
    EmptyCacheJob,
    EmptyResult,
    InsufficientMemory,
    JobFailure,
    JobResult,
    PrecompileHeaderJob,
    TimingJob,
)
from ..ipc.messages import JobRequest, JobResponse, PhaseUpdate, SpawnRequest, WorkerStartupError
from ..ipc.scratch import measure_directory
from .audit.handlers import handle_audit_job, handle_timing_job
from .evaluation.extension_compiler import handle_compile_job, handle_precompile_header_job
from .evaluation.handlers import GRADING_HANDLERS
from .preemption import start_pause_thread
from .runtime.device import (
    count_failed_allocations,
    get_allocated_bytes,
    open_device,
    set_memory_limit,
    synchronize_device,
)
from .runtime.errors import classify_exception
from .runtime.global_state import GlobalStateSnapshot
from .runtime.job_context import JobContext
from .runtime.program import TASK_MODULE_NAME
from .sandbox import apply_sandbox, configure_termination, preload_libraries

# Library workspaces stay allocated after a job. Anything beyond this size was leaked by the task.
_MAX_RETAINED_BYTES = 256 * 2**20
_GC_FREEZE_OBJECT_COUNT = 20_000
# Compilers' caches stay in the scratch directory, where they would count against a later job's limits.
_MAX_RETAINED_DISK_BYTES = 2**30
_MAX_RETAINED_FILE_COUNT = 5000

_JOB_HANDLERS: dict[type, Callable[[Any, JobContext], JobResult]] = {
    AuditJob: handle_audit_job,
    TimingJob: handle_timing_job,
    CompileJob: handle_compile_job,
    PrecompileHeaderJob: handle_precompile_header_job,
    **GRADING_HANDLERS,
}

preload_libraries()


def run_worker(channel: Channel, pause_descriptor: int, request: SpawnRequest) -> None:
    """Initialize a newly forked worker, and execute the jobs that arrive on `channel`.

    Args:
        channel: The connection for jobs.
        pause_descriptor: The socket on which the parent asks the worker to pause.
        request: The worker's device, directory and sandbox.
    """
    scratch_directory = Path(request.scratch_directory)
    _configure_process(scratch_directory, request.gpu)
    if request.readable_paths is not None:
        try:
            apply_sandbox(request.readable_paths, scratch_directory, allow_gpu=request.device == "cuda")
        except Exception as error:
            message = (
                f"Cannot apply the sandbox ({error}). It requires Linux 5.13 or later with Landlock, and "
                "libseccomp. If you trust the code, pass --no-sandbox."
            )
            return channel.send(WorkerStartupError(message))
    try:
        device_info = open_device(request.device)
        if request.device == "cuda":
            device_info = replace(device_info, gpu_uuid=str(torch.cuda.get_device_properties().uuid))
    except Exception as error:
        return channel.send(WorkerStartupError(f"The GPU cannot be used: {error}"))
    channel.send(replace(device_info, can_pause=start_pause_thread(pause_descriptor, request.device)))
    torch.set_grad_enabled(False)
    global_state = GlobalStateSnapshot()
    context = JobContext(channel, request.device)
    gc.freeze()
    with suppress(EOFError):
        while True:
            channel.send(_execute_job(channel.receive(JobRequest), context, global_state))


def _configure_process(scratch_directory: Path, gpu: str | None) -> None:
    """Select the GPU, direct all temporary files to `scratch_directory`, and discard the standard streams."""
    configure_termination()
    os.environ.update(
        HOME=str(scratch_directory),
        TMPDIR=str(scratch_directory),
        CUDA_VISIBLE_DEVICES=gpu or "",
        # Triton and Inductor computed their default directories when the fork server imported them.
        TRITON_HOME=str(scratch_directory),
        TORCHINDUCTOR_CACHE_DIR=str(scratch_directory / "inductor"),
    )
    tempfile.tempdir = None
    os.chdir(scratch_directory)
    warnings.simplefilter("ignore")
    # A task's printed output could fill the disk or be published in a release.
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null_descriptor, descriptor)


def _execute_job(request: JobRequest, context: JobContext, global_state: GlobalStateSnapshot) -> JobResponse:
    set_memory_limit(context.device, request.memory_limit_bytes)
    if isinstance(request.job, EmptyCacheJob):  # Setting the limit has emptied the cache.
        return JobResponse(EmptyResult(), needs_restart=False)
    torch.set_num_threads(request.thread_count)
    context.phase = PhaseUpdate("start")
    context.memory_limit_bytes = request.memory_limit_bytes
    if context.session is None:
        context.program_paths = set()
        context.job_directory = Path(tempfile.mkdtemp())
        os.chdir(context.job_directory)
    initial_oom_count = count_failed_allocations(context.device)
    with ExitStack() as stack:
        if request.has_file:
            descriptor = context.channel.receive_descriptor()
            context.output_file = stack.enter_context(os.fdopen(descriptor, "r+b", buffering=0))
        try:
            result = _JOB_HANDLERS[type(request.job)](request.job, context)
            synchronize_device(context.device)
        except BaseException as error:
            result = classify_exception(error, context.phase, context.program_paths, context.device)
    try:
        reported_oom_count = int(isinstance(result, JobFailure) and result.status == "oom")
        if count_failed_allocations(context.device) - initial_oom_count > reported_oom_count:
            # If cuDNN cannot allocate a workspace, it silently selects and caches another algorithm.
            # The results differ, and have been observed to be incorrect for very large tensors.
            if request.can_increase_memory:
                result = InsufficientMemory(request.memory_limit_bytes * 3 // 2)
            return JobResponse(result, needs_restart=True)
        if context.session is not None:
            return JobResponse(result, context.needs_restart, has_session=True)
        needs_restart = context.needs_restart or global_state.has_changed() or not _clean_up_job(context)
        return JobResponse(result, needs_restart)
    except Exception:  # The CUDA context is corrupted, or the program has patched torch so that it fails.
        return JobResponse(result, needs_restart=True)


def _clean_up_job(context: JobContext) -> bool:
    """Free the job's module, files and tensors, and return whether it left nothing of significant size."""
    sys.modules.pop(TASK_MODULE_NAME, None)
    shutil.rmtree(context.job_directory, ignore_errors=True)
    gc.collect()
    if len(gc.get_objects()) > _GC_FREEZE_OBJECT_COUNT:
        gc.freeze()  # The job imported a large package, which would slow down every later collection.
    synchronize_device(context.device)
    disk_usage = measure_directory(context.job_directory.parent, _MAX_RETAINED_FILE_COUNT)
    return (
        get_allocated_bytes(context.device) < _MAX_RETAINED_BYTES
        and disk_usage.byte_count < _MAX_RETAINED_DISK_BYTES
        and disk_usage.file_count < _MAX_RETAINED_FILE_COUNT
    )
