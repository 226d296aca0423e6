"""The record types of `verification.jsonl`. Each line contains the measurements of one program.

The *error* of a value is `abs(actual - expected) / (1 + abs(expected))`. The *margin* of an output is its
largest error, which is the smallest tolerance at which it passes. A record stores margins instead of
findings, so `rules` can derive the findings at any tolerance without running the program again.

Field names are JSON keys in published releases and must not change.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from .perturbations import Perturbation

RECORD_FORMAT = 1
MARGIN_CAP = 1.0
"""The largest stored margin. At a tolerance of 1, an all-zero output passes every task."""

Device = Literal["cuda", "cpu", "meta"]
"""The torch device type. `meta` is a dry run, which computes shapes but no values."""
Mode = Literal["eval", "train"]
Status = Literal["ok", "invalid", "error", "oom", "timeout", "crash", "skipped"]
"""The outcome of running a program.

- `ok`: it ran to completion.
- `invalid`: it does not parse, or does not define the required names.
- `error`: it raised an exception.
- `oom`: it ran out of memory.
- `timeout`: it exceeded the time limit.
- `crash`: the worker process died.
- `skipped`: it cannot be verified in this environment, for example because it requires a GPU.
"""
Margin = Annotated[float, Meta(ge=0, le=MARGIN_CAP)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

MODES: tuple[Mode, ...] = ("eval", "train")
BROKEN_STATUSES: frozenset[Status] = frozenset({"invalid", "error", "oom", "timeout", "crash"})

Mutation = Literal["skip", "affine", "zeros", "cached", "ignore-weights", "subsample"]
"""The part of the computation that a mutant leaves out.

- `skip`: an operator returns its operand. A norm still applies its weight and bias.
- `affine`: the same, with the operand mapped to the best scalar `a * x + b`.
- `zeros`: an intermediate value or one output is all zeros.
- `cached`: a reduction returns its value for other inputs.
- `ignore-weights`: a bias, a scale or running statistics are treated as zeros or ones.
- `subsample`: a reduction or a recurrence reads only the last `1 / SUBSAMPLE_FACTOR` of its elements.
"""
SUBSAMPLE_FACTOR = 8
MAX_NONDETERMINISM_MARGIN = 0.1
"""A larger margin between two correct results is not rounding error, so no tolerance is safe."""

_LAUNCH_BOUND_FRACTION = 0.8


class Environment(Struct, frozen=True, gc=False, kw_only=True):
    """The hardware and software that ran a program. It is published, so it has no host name or GPU serial."""

    device: Device
    gpu: str | None = None
    driver: str | None = None
    cuda: str | None = None
    torch: str
    python: str
    kcur: str

    @property
    def hardware(self) -> str:
        """The GPU model, or the device type if there is no GPU."""
        return self.gpu or self.device


class Failure(Struct, frozen=True, gc=False, omit_defaults=True):
    """The cause of a status other than `ok`."""

    phase: str
    message: str
    line: Count | None = None
    """The line number in the program's source code."""
    mode: Mode | None = None

    def __str__(self) -> str:
        line = f", line {self.line}" if self.line else ""
        mode = f", {self.mode} mode" if self.mode else ""
        return f"{self.phase}{line}{mode}: {self.message}"


class Leaf(Struct, frozen=True, gc=False):
    """One leaf of nested inputs or outputs: a tensor, or a Python value whose `shape` is None."""

    dtype: str
    shape: tuple[Count, ...] | None = None

    def __str__(self) -> str:
        return self.dtype if self.shape is None else f"{self.dtype}{list(self.shape)}"


class Profile(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    """A program's shapes, sizes and operators. A dry run measures only these."""

    inputs: list[Leaf]
    outputs: list[Leaf]
    parameters: Count
    flops: Count
    traced_ops: Count
    """The number of operator calls in one forward pass, excluding views."""
    operators: list[str]
    """The distinct ATen operators among the traced calls."""
    uses: list[str]
    """Every operator that the program names or runs, as returned by `canonicalize_op_label`."""
    peak_memory_bytes: Count | None = None
    """The peak for the weights, the inputs and one forward pass. Measured only on a GPU."""
    mutates_inputs: bool = False
    nested_inputs: bool = False
    host_output: bool = False


class Mutant(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    """The reference with part of its computation removed, and how close it comes to the reference."""

    mutation: Mutation
    operator: str
    """The name of the mutated torch function, or of the first one that reads the ignored weights."""
    occurrence: Count = 0
    """The number of earlier calls of `operator` in the pass."""
    line: Count | None = None
    result_index: Count = 0
    """The index of the mutated tensor among the call's results."""
    operand_index: Count = 0
    """The index, among the call's tensor arguments, of the one that is returned or subsampled."""
    dimension: Count = 0
    """The dimension that `subsample` reads in part."""
    weights: dict[str, float] = {}
    """The value that `ignore-weights` gives to each ignored weight, by name."""
    input_shape: tuple[Count, ...] | None = None
    """For `ignore-weights`, the shape of the call's first operand, which gives a lazy module its size."""
    coefficients: tuple[float, float] | None = None
    """The `a` and `b` of `affine`."""
    draws: Count = 0
    """The number of the task's own input samples that it ran on. 0 if it equals the reference exactly."""
    margin: Margin = 0.0
    """The largest margin on those samples. Above the audit's tolerance it is a lower bound."""
    exposed_by: Perturbation | None = None
    """A perturbation under which it fails."""
    perturbed_margin: Margin | None = None
    """Its margin under `exposed_by`, or else the largest under any perturbation. None if none applied."""


class Ambiguity(Struct, frozen=True, gc=False):
    """An operator that has several correct results, and the margin of the output with another of them."""

    operator: str
    line: Count | None
    margin: Margin


class Variants(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    """The measurements, in one mode, of programs that differ from the reference."""

    mutant_count: Count
    """The number of mutants that the program has."""
    tested_mutant_count: Count
    mutants: list[Mutant] = []
    """The mutants that passed at the audit's tolerance, followed by the rejected one that came closest."""
    trivial_output_exposed_by: Perturbation | None = None
    """If a trivial output passed, a perturbation under which all trivial outputs fail."""
    fitted: Margin | None = None
    """The margin of the constant that is fitted to every value. None if it could not change the findings."""
    exact: Margin | None = None
    """The margin of the result in float64 or without TF32. None if the program has no such result."""
    ambiguity: Ambiguity | None = None
    finite_variation: Margin | None = None
    """If the output has intended infinities, the margin between the finite values of two samples."""
    only_views: bool = False
    """Whether every output is a view of an input."""


class Margins(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    """The margins measured in one mode. Each is the maximum over all input samples."""

    draws: Count
    """The number of input samples."""
    zeros: Margin
    """The margin of an all-zero output."""
    constant: Margin
    """The margin of the output that was computed for a different input sample."""
    filled: Margin = MARGIN_CAP
    """The same as `constant`, except that any leaf may instead be filled with a single value."""
    input: Margin
    """The margin of returning an input as the output."""
    noise: Margin
    """The margin between two runs with the same inputs and the same seed."""
    randomness: Margin = 0.0
    """The margin between two runs with the same inputs and different seeds."""
    nonfinite: bool = False
    """Whether an output contained NaN or infinity."""
    nan: bool = False
    """Whether an output contained NaN."""
    variants: Variants | None = None
    """None in a record of kcur 0.2.0 or earlier, and if the variants could not be run."""

    @property
    def best_constant_margin(self) -> float:
        """The smallest margin among the tested outputs that ignore the inputs."""
        fitted = self.variants.fitted if self.variants else None
        return min(self.constant, self.filled, MARGIN_CAP if fitted is None else fitted)

    @property
    def trivial_output_margin(self) -> float:
        """The smallest margin among all the tested trivial outputs."""
        return min(self.zeros, self.best_constant_margin, self.input)

    @property
    def constant_lower_bound(self) -> float:
        """A lower bound on the margin of any constant output, which at best is midway between two outputs."""
        fitted = self.variants.fitted if self.variants else None
        return max(self.constant / (2 + self.constant), fitted or 0.0)


class Audit(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    """The measurements from running a program on real input values."""

    margins: dict[Mode, Margins]
    rounding: Margin
    """The minimum tolerance for the least precise output dtype."""
    mode_gap: Margin = 0.0
    """The margin between the outputs of eval mode and train mode."""
    fixed_inputs: bool = False
    empty_output: bool = False
    tolerance: Margin | None = None
    """The tolerance that the samples were taken for. None in a record of kcur 0.2.0 or earlier."""
    undersampled: list[tuple[Margin, Margin]] = []
    """The ranges `low <= t < high` of tolerances at which the findings would need more samples."""
    other_seeds: "list[tuple[int, Audit]]" = []
    """Earlier audits, each with its seed, that found a defect which this one did not."""

    def has_enough_samples(self, tolerance: float) -> bool:
        """Return whether an audit for `tolerance` would run no more checks and samples than this one did."""
        is_undersampled = any(low <= tolerance < high for low, high in self.undersampled)
        return self.tolerance is not None and (tolerance == self.tolerance or not is_undersampled)


class Timing(Struct, frozen=True, gc=False):
    """The duration of one forward pass, in microseconds."""

    median_us: float
    spread_us: float
    """The interquartile range."""
    runs: Count
    launch_us: float | None = None
    """The host time to launch the pass. None on a CPU, and for a pass that synchronizes with the GPU."""
    environment: Environment | UnsetType = UNSET
    """Set if the timing was kept from an earlier record that had other library versions."""

    @property
    def is_launch_bound(self) -> bool:
        return self.launch_us is not None and self.launch_us >= _LAUNCH_BOUND_FRACTION * self.median_us


class Record(Struct, frozen=True, gc=False, kw_only=True):
    """The result of verifying one program on one kind of hardware in one set of modes."""

    format: int = RECORD_FORMAT
    code_sha256: str
    syntax_sha256: str
    task_ids: list[str]
    """The ids of the tasks that had this code. They distinguish a stale record from a missing one."""
    environment: Environment
    seed: int
    modes: tuple[Mode, ...]
    isolated: bool = False
    timeout_s: float | None = None
    """The time limit that was exceeded, if `status` is `timeout`."""
    status: Status
    failure: Failure | None = None
    profile: Profile | None = None
    audit: Audit | None = None
    eager: Timing | None = None
    compiled: Timing | None = None
    compile_failure: Failure | None = None
