"""The handlers of `AuditJob` and `TimingJob`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace

from ...ipc.jobs import AuditJob, AuditResult, InsufficientMemory, TimingJob, TimingResult
from ...tasks.syntax import find_slow_imports
from ..profiler.model_profile import estimate_memory, profile_dry_run
from ..profiler.timer import detect_synchronization, measure_timing
from ..runtime.global_state import may_modify_global_state
from ..runtime.job_context import JobContext
from ..runtime.program import LoadedProgram, load_reference, use_mode
from .auditor import audit_program


def handle_audit_job(job: AuditJob, context: JobContext) -> AuditResult | InsufficientMemory:
    if job.estimate_memory:
        estimate = _estimate_job_memory(job, context)
        if estimate.required_bytes > context.memory_limit_bytes:
            return estimate
    program = load_reference(job, context)
    if context.device == "meta":
        return AuditResult(profile_dry_run(program, job.seed, job.modes), None)
    return audit_program(program, job)


def _estimate_job_memory(job: AuditJob, context: JobContext) -> InsufficientMemory:
    """Return the audit's estimated memory use, or 0 bytes if it cannot be estimated."""
    # The audit itself reports any error in the program.
    with suppress(Exception, SystemExit):
        # The estimate must have no side effects, and importing a package on the meta device can have some.
        if not (context.device == "meta" or may_modify_global_state(job.code) or find_slow_imports(job.code)):
            program = LoadedProgram(job.code, context, seed=job.seed, device="meta")
            return estimate_memory(program, job.seed, job.modes[0])
    return InsufficientMemory(0)


def handle_timing_job(job: TimingJob, context: JobContext) -> TimingResult:
    """Time a reference. Workers build, warm up and compile concurrently; only timed passes are exclusive."""
    program = load_reference(job, context)
    model = program.build_model_without_lock(job.seed)
    with use_mode(model, job.mode):
        with context.lock_device("shared"):
            program.move_to_device(model)
            inputs = program.generate_inputs(job.seed)
            is_synchronizing = detect_synchronization(
                lambda: program.run_forward(model, inputs, job.seed, job.mode), context.device
            )
            forward: Callable[..., Any] = model
            if job.compile:
                context.set_phase("compile", job.mode)
                torch.compiler.reset()
                forward = torch.compile(model)
                forward(*inputs)
        context.set_phase("time", job.mode)
        with context.lock_device("exclusive"):
            timing = measure_timing(
                lambda timer: timer.time_call(lambda: forward(*inputs)),
                context.device,
                min_runs=3,
                max_runs=15,
                budget_us=3_000,
            )
    return TimingResult(replace(timing, launch_us=None) if is_synchronizing else timing)
