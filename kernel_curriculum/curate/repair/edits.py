"""Edits: the perturbations of `findings.perturbations`, in the form in which they are written into source."""

from msgspec import Struct

from ...curriculum.metadata.provenance import RepairKind
from ...findings.perturbations import MIN_RANDOM_SCALE, WEIGHT_NOISE_BOUND, Group, UniformDomain


class InputEdit(Struct, frozen=True, kw_only=True):
    """Replaces random samples `x` in `get_inputs` by `x * scale + offset`, as an `InputPerturbation` does.

    Attributes:
        scale: The scale, or its upper bound if `scale_group` is set.
        offset: The offset, or its standard deviation if `offset_group` is set.
        scale_group: What shares one random scale. It can differ from `offset_group`, so that one edit varies
            both the statistics of each sample and those of each channel.
        offset_group: What shares one random offset.
        has_draw_factor: The random scales also share one random factor, so that their mean varies too.
        uniform_domain: The values that a uniform sample may take, if an audit has shown them. By default, it
            may take any if `get_inputs` returns it as it is, and otherwise stays positive.
        includes_unbatched: Also edit the samples that lack the batch dimension, such as a filter.
    """

    scale: float = 1
    offset: float = 0
    scale_group: Group | None = None
    offset_group: Group | None = None
    has_draw_factor: bool = False
    uniform_domain: UniformDomain | None = None
    includes_unbatched: bool = False

    @property
    def groups(self) -> list[Group]:
        """The groups whose statistics the edit varies."""
        groups: list[Group] = ["draw"] if self.has_draw_factor else []
        return groups + [group for group in (self.scale_group, self.offset_group) if group]

    @property
    def min_scale(self) -> float:
        """The lower bound of a random scale."""
        return min(MIN_RANDOM_SCALE, self.scale / 4)


class WeightInit(Struct, frozen=True):
    """Initializes one weight from a uniform distribution.

    Attributes:
        name: The weight's name in `state_dict`.
        neutral_value: The value, 0 or 1, at which the weight has no effect.
        bound: The largest distance from `neutral_value`.
        operator: The torch function that reads the weight.
        input_shape: The shape of that function's input, from which a lazy module takes its size.
    """

    name: str
    neutral_value: float
    bound: float = WEIGHT_NOISE_BOUND
    operator: str = ""
    input_shape: tuple[int, ...] | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds of the distribution. Those of a scale or a variance stay positive."""
        low = self.neutral_value - (min(self.bound, WEIGHT_NOISE_BOUND) if self.neutral_value else self.bound)
        return low, self.neutral_value + self.bound


class WeightEdit(Struct, frozen=True, kw_only=True):
    """The statements that are appended to the model's constructor.

    Attributes:
        inits: The weights that are initialized by name.
        perturbs_vectors: Add noise to every trainable parameter that has one dimension.
        perturbs_statistics: Add noise to every running statistic.
        matrix_scale: The factor of every other trainable parameter. Unlike noise, it keeps their zeros.
    """

    inits: tuple[WeightInit, ...] = ()
    perturbs_vectors: bool = False
    perturbs_statistics: bool = False
    matrix_scale: float = 1


class Edit(Struct, frozen=True):
    """All changes from a task's original source.

    Attributes:
        resamples_inputs: Make `get_inputs` take new samples on each call, before the other changes.
    """

    inputs: InputEdit | None = None
    weights: WeightEdit = WeightEdit()
    resamples_inputs: bool = False

    @property
    def kind(self) -> RepairKind:
        if self.weights == WeightEdit():
            return "inputs"
        return "inputs-and-weights" if self.inputs or self.resamples_inputs else "weights"
