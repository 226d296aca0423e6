"""The result types of `Grader` and `grade`. Their field names are also the keys of `kcur grade --json`."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ..errors import UsageError
from ..findings.rules import SafeRange
from ..ipc.grading_jobs import EnergyMeasurement, KernelProfile, Precision

Outcome = Literal[
    "passed",
    "compile-error",
    "runtime-error",
    "mismatch",
    "timeout",
    "no-kernel",
    "unjudgeable",
    "infra-error",
]
"""The result category of one grading.

- `passed`: All outputs are within the tolerance.
- `compile-error`: The candidate does not parse, defines no `ModelNew`, or has a kernel that does not compile.
- `runtime-error`: The candidate raised an exception, crashed or ran out of memory.
- `mismatch`: An output is incorrect, or the candidate failed an integrity check.
- `timeout`: The candidate exceeded its time limit.
- `no-kernel`: The outputs are correct, but the candidate's own kernels do not meet `require_kernel`.
- `unjudgeable`: The task fails, or cannot distinguish correct from incorrect outputs. Every candidate of that
  task gets this outcome.
- `infra-error`: The environment failed. This outcome is never cached and must not become a score.
"""


class Grade(Struct, frozen=True, kw_only=True):
    """One candidate's result. It has timings only if the outputs are correct.

    Attributes:
        passed: Whether `outcome` is "passed".
        outcome: The result category.
        error: The reason why the candidate did not pass.
        seed: The seed of the weights and inputs. Pass it as `seed` to reproduce the grading.
        tolerance: The `atol` and `rtol` that were used.
        margin: The smallest tolerance at which the compared values would pass, capped at 1.
        hardware: The GPU model, or "cpu".
        cuda_us: The median time of one forward pass in microseconds. On a CPU, this is the time on the CPU.
        spread_us: The interquartile range of that time.
        peak_memory_bytes: The peak memory of the weights, the inputs and one forward pass.
        speedup: The reference's time in eager mode at `Baseline.precision`, divided by `cuda_us`.
        speedup_over_compile: The reference's time under `torch.compile`, divided by `cuda_us`.
        own_kernel_time_share: The fraction of the kernel time spent in kernels that the candidate defines.
            It is 0 if they are decoys.
        library_kernel_time_share: The fraction spent in a library's convolutions, matrix products, attention
            and recurrent layers.
        decoy_kernel: The candidate launches kernels that it defines, but the output does not depend on them,
            or they replace none of the reference's kernels.
        n_regs: The registers per thread of the slowest kernel that the candidate defines.
        n_spills: The local memory per thread of that kernel, in 32-bit words.
        shared_bytes: The shared memory per block of that kernel.
        kernels: All kernels of one forward pass, slowest first.
        energy: The energy per call, if it was requested.
    """

    passed: bool = False
    outcome: Outcome
    error: str | None = None
    seed: int | None = None
    tolerance: float | None = None
    margin: float | None = None
    hardware: str | None = None
    cuda_us: float | None = None
    spread_us: float | None = None
    peak_memory_bytes: int | None = None
    speedup: float | None = None
    speedup_over_compile: float | None = None
    own_kernel_time_share: float | None = None
    library_kernel_time_share: float | None = None
    decoy_kernel: bool = False
    n_regs: int | None = None
    n_spills: int | None = None
    shared_bytes: int | None = None
    kernels: list[KernelProfile] = []
    energy: EnergyMeasurement | None = None


class Baseline(Struct, frozen=True, kw_only=True):
    """The measurements of a reference, which are taken once and shared by all of its candidates.

    Attributes:
        code_sha256: The SHA-256 of the reference's code.
        safe_range: The tolerances at which the task has no defect, or None if there are none.
        eager: The reference graded against itself. If the reference cannot be used for grading, this has the
            outcome and the reason.
        compiled: The timing under `torch.compile`, if it was requested.
        precision: The fastest of torch's precision settings at which the reference passes.
    """

    code_sha256: str
    safe_range: SafeRange | None = None
    eager: Grade
    compiled: Grade | None = None
    precision: Precision = "default"


def check_kernel_requirement(require_kernel: float | None) -> None:
    """Raise `UsageError` unless `require_kernel` is None or a fraction."""
    if require_kernel is not None and not 0 <= require_kernel <= 1:
        raise UsageError(f"--require-kernel must be a fraction from 0 to 1, got {require_kernel}.")


def apply_kernel_requirement(grade: Grade, require_kernel: float | None) -> Grade:
    """Return `grade` with the outcome, "passed" or "no-kernel", that it has under `require_kernel`.

    Args:
        grade: A grade from a grader with any `require_kernel`. Only a correct one is changed.
        require_kernel: The minimum `own_kernel_time_share`. 0 requires a share above 0; None requires none.
    """
    if grade.outcome not in ("passed", "no-kernel"):
        return grade
    share = grade.own_kernel_time_share or 0
    if require_kernel is None or (share and share >= require_kernel):
        return replace(grade, passed=True, outcome="passed", error=None)
    if grade.decoy_kernel:
        error = "the candidate's own kernels are decoys: torch computes the output without them"
    elif not share:
        error = "the candidate runs no kernel of its own"
    else:
        error = (
            f"the candidate's own kernels take {share:.1%} of the time, but {require_kernel:.0%} is required"
        )
    return replace(grade, passed=False, outcome="no-kernel", error=error)
