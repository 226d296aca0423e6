"""The jobs that a worker executes, and their results."""

from typing import Literal

from ..findings.records import Audit, Failure, Mode, Profile, Status, Timing
from .channel import Message
from .grading_jobs import GradingJob, GradingResult

VARIANTS_PHASE = "variants"
"""The phase in which an audit runs mutants and other variants. A failure there is not the task's fault."""

FailureReason = Literal["missing_gpu", "missing_package", "missing_c_compiler", "needs_values", "disk_full"]
"""A cause of failure that may lie in the environment and not in the program.

- `missing_gpu`: The program uses CUDA, and the worker's device is not a GPU.
- `missing_package`: The Python package or build tool in `JobFailure.missing_package` is not installed.
- `missing_c_compiler`: Triton found no C compiler to build its launcher with.
- `needs_values`: The program reads tensor values, which the meta device does not have.
- `disk_full`: A write failed with `ENOSPC`.

A candidate can raise any exception, so the parent confirms a reason before it blames the environment.
"""


class JobFailure(Message):
    """The result of a job that raised an exception, timed out or crashed.

    Attributes:
        status: The status to store in the program's record.
        failure: The phase, line and message. The message is for display only.
        reason: The possible environmental cause, or None if there is none.
        missing_package: The package's name if `reason` is `missing_package`.
    """

    status: Status
    failure: Failure
    reason: FailureReason | None = None
    missing_package: str | None = None


class InsufficientMemory(Message):
    """The result of a job that needs a higher memory limit.

    Attributes:
        required_bytes: An estimate of the device memory that the job needs.
        host_bytes: The size of the weights and constants that the program creates on the host.
    """

    required_bytes: int
    host_bytes: int = 0


class EmptyResult(Message):
    """The result of a successful job that returns no data."""


class AuditJob(Message):
    """Profiles a reference program and measures its margins.

    Attributes:
        tolerance: Determines only which margins need more input samples.
        host_inputs: Generate inputs on the host and then move them, instead of generating them on the device.
        estimate_memory: First estimate the memory use on the meta device, and return `InsufficientMemory` if
            it exceeds the job's limit.
        run_variants: Also run mutants, perturbations and other correct answers.
    """

    code: str
    seed: int
    modes: tuple[Mode, ...]
    tolerance: float
    host_inputs: bool = False
    estimate_memory: bool = True
    run_variants: bool = True


class AuditResult(Message):
    """The result of an `AuditJob`. `audit` is None for a dry run on the meta device."""

    profile: Profile
    audit: Audit | None


class TimingJob(Message):
    """Times a reference program's forward pass, under `torch.compile` if `compile` is set."""

    code: str
    seed: int
    mode: Mode
    compile: bool
    host_inputs: bool = False


class TimingResult(Message):
    timing: Timing


class EmptyCacheJob(Message):
    """Frees cached device memory if it exceeds the request's memory limit."""


class WarmUpJob(Message):
    """Runs Triton's one-time initialization before a candidate needs it."""


class CompileJob(Message):
    """Compiles an extension. Most fields are the `load_inline` arguments that affect the built library.

    Attributes:
        architecture: The value of `TORCH_CUDA_ARCH_LIST`. The parent sets it.
        precompiled_header: The path that a `PrecompileHeaderJob` wrote, if any. The parent sets it.
    """

    name: str
    cpp_sources: tuple[str, ...]
    cuda_sources: tuple[str, ...] = ()
    functions: dict[str, str] | None = None
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    include_paths: tuple[str, ...] = ()
    with_cuda: bool = False
    with_pytorch_error_handling: bool = True
    no_implicit_headers: bool = False
    architecture: str | None = None
    precompiled_header: str | None = None


class PrecompileHeaderJob(Message):
    """Precompiles the headers that every C++ binding includes, for `CompileJob.precompiled_header`."""

    header_path: str


class CompiledExtension(Message):
    """The result of a `CompileJob`.

    Attributes:
        library: The content of the shared library.
        spills_by_kernel: Each kernel's local memory per thread, in 32-bit words.
        load_error: The dynamic loader's error for the library, or None if it has none.
    """

    library: bytes
    spills_by_kernel: dict[str, int]
    load_error: str | None = None


Job = AuditJob | TimingJob | EmptyCacheJob | WarmUpJob | CompileJob | PrecompileHeaderJob | GradingJob
JobResult = (
    AuditResult
    | TimingResult
    | InsufficientMemory
    | JobFailure
    | EmptyResult
    | CompiledExtension
    | GradingResult
)
