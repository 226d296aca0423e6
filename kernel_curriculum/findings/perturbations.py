"""Perturbations: changes to a task's input distribution or initial weights, as data.

`verify` records the perturbation that exposes each wrong answer, `repair` writes one into the task's source,
and `grade` checks candidates under them. `worker.mutation.perturb` applies them.
"""

from typing import Literal

from msgspec import Struct

MIN_RANDOM_SCALE = 0.5
"""The lower bound of a random scale. A smaller one would make an epsilon in a denominator significant."""
WEIGHT_NOISE_BOUND = 0.5
"""Weights move by less than this, so that a scale or a variance that starts at 1 stays positive."""

Group = Literal["draw", "sample", "channel", "feature"]
"""What shares one random scale and offset: a tensor, or one index of its first, second or last dimension."""
GROUP_DIMENSIONS: dict[Group, int | None] = {"draw": None, "sample": 0, "channel": 1, "feature": -1}

UniformDomain = Literal["real", "positive", "unit"]
"""The values that a sample `u` of `torch.rand` may take, from the widest to the narrowest.

- `real`: any, as `u * scale + offset`.
- `positive`: only non-negative ones, as `u * scale`.
- `unit`: only those in [0, 1], as `u ** (1 / scale)`.
"""

WeightSelection = Literal["vectors", "all"]
"""The weights that get uniform noise in `[-WEIGHT_NOISE_BOUND, WEIGHT_NOISE_BOUND)`.

- `vectors`: running statistics, and trainable parameters that are vectors or are all zeros or all ones.
- `all`: running statistics and every trainable parameter.
"""

_GROUP_DESCRIPTIONS: dict[Group, str] = {
    "draw": "input tensor",
    "sample": "index of the inputs' first dimension",
    "channel": "index of the inputs' second dimension",
    "feature": "index of the inputs' last dimension",
}
_DOMAIN_SUFFIXES: dict[UniformDomain, str] = {
    "real": "",
    "positive": " (torch.rand stays positive)",
    "unit": " (torch.rand stays between 0 and 1)",
}
_WEIGHT_DESCRIPTIONS: dict[WeightSelection, str] = {
    "vectors": "noise added to biases, scales and running statistics",
    "all": "noise added to all weights",
}


class InputPerturbation(Struct, frozen=True, gc=False, omit_defaults=True):
    """Replaces each floating-point random sample `x` inside `get_inputs` by `x * scale + offset`.

    Whatever `get_inputs` then builds from the samples, such as a triangular matrix, keeps its structure.
    """

    scale: float
    offset: float
    group: Group | None = None
    """If set, each group's scale is from `U(MIN_RANDOM_SCALE, scale)` and its offset from `N(0, offset)`."""
    uniform_domain: UniformDomain = "real"

    def __str__(self) -> str:
        if self.group is None:
            text = f"random inputs multiplied by {self.scale:g}"
            text += f" and shifted by {self.offset:+g}" if self.offset else ""
        else:
            text = f"a random scale and offset for each {_GROUP_DESCRIPTIONS[self.group]}"
        return text + _DOMAIN_SUFFIXES[self.uniform_domain]


class Perturbation(Struct, frozen=True, gc=False, omit_defaults=True):
    """A change to the inputs, the weights, or both. It keeps `forward`, all shapes and all dtypes."""

    inputs: InputPerturbation | None = None
    weights: WeightSelection | None = None

    def __str__(self) -> str:
        parts = [self.weights and _WEIGHT_DESCRIPTIONS[self.weights], str(self.inputs or "")]
        return " and ".join(filter(None, parts)) or "the task's own inputs and weights"


NO_PERTURBATION = Perturbation()
PERTURBATIONS = (
    Perturbation(weights="vectors"),
    Perturbation(InputPerturbation(4, 1, "channel")),
    Perturbation(InputPerturbation(4, 1, "sample")),
    Perturbation(InputPerturbation(4, 1, "draw")),
    Perturbation(InputPerturbation(10, -5)),
    Perturbation(InputPerturbation(4, 1, "feature")),
    Perturbation(InputPerturbation(4, 1, "channel"), "vectors"),
    # These two push gates and decay rates towards 1, so that a recurrence remembers its early steps.
    Perturbation(InputPerturbation(1, 4)),
    Perturbation(InputPerturbation(100, 0, uniform_domain="unit")),
    Perturbation(InputPerturbation(100, -50)),
    Perturbation(weights="all"),
)
"""The perturbations that `verify` tries, in order. Those that expose the most wrong answers come first."""
