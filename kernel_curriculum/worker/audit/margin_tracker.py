"""The margins of trivial outputs in one mode, accumulated over input samples.

A trivial output needs no computation: it is zeros, a constant, or an input that is passed through.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from torch import Size, Tensor

from ...findings.records import MARGIN_CAP, Margins
from ..tensors.comparison import (
    compute_ranges_and_margins,
    has_finite_values,
    has_integer_dtype,
    promote_dtype,
)

MAX_PASSTHROUGH_INPUT_COUNT = 32


@dataclass
class _OutputStatistics:
    """The value range of one output leaf, and the largest margin so far of each trivial output for it.

    Attributes:
        shape: The leaf's shape, or None if it depends on the input values, so that no constant can match it.
        is_integer: The leaf has an integer dtype.
        min_value: The smallest value so far.
        max_value: The largest value so far. It is infinite if any value was not finite.
        previous_output_margin: The margin of returning the output for other inputs.
        passthrough_margins: The margin of returning an input, by index, for the inputs of the leaf's size.
        converted_input_indices: The inputs among those that must be reshaped or cast to match the leaf.
    """

    shape: Size | None
    is_integer: bool
    min_value: float = math.inf
    max_value: float = -math.inf
    previous_output_margin: float = 0.0
    passthrough_margins: dict[int, float] = field(default_factory=dict)
    converted_input_indices: set[int] = field(default_factory=set)

    def compute_fill_margin(self, fill_value: float) -> float:
        """Return the margin of a tensor filled with `fill_value`, which depends only on the value range."""
        if math.isinf(self.max_value):
            return MARGIN_CAP
        bounds = (self.min_value, self.max_value)
        return min(MARGIN_CAP, max(abs(fill_value - bound) / (1 + abs(bound)) for bound in bounds))

    @property
    def constant_margin(self) -> float:
        """The smaller of the margins of a previous output and of the best fill value."""
        if self.shape is None or math.isinf(self.max_value):
            return self.previous_output_margin
        # The best fill value has the same margin at both ends of the range.
        weight = 1 / (1 + (1 + abs(self.max_value)) / (1 + abs(self.min_value)))
        fill_value = (1 - weight) * self.min_value + weight * self.max_value
        fill_margin = self.compute_fill_margin(round(fill_value) if self.is_integer else fill_value)
        return min(self.previous_output_margin, fill_margin)

    def get_passthrough_margin(self, allow_reshape_or_cast: bool) -> float:
        """Return the margin of the input that matches the leaf best."""
        margins = (
            margin
            for input_index, margin in self.passthrough_margins.items()
            if allow_reshape_or_cast or input_index not in self.converted_input_indices
        )
        return min(margins, default=MARGIN_CAP)


class MarginTracker:
    """Tracks the maximum of each margin, since a trivial output counts only if it passes on every sample.

    Attributes:
        sample_count: The number of recorded samples.
        round_count: The number of samples that were compared with a previous output.
        max_output_element_count: The size of the largest output.
        repeat_margin: The largest margin between two runs with the same inputs and seed.
        randomness_margin: The largest margin between two runs with the same inputs and different seeds.
    """

    def __init__(self) -> None:
        self.sample_count = self.round_count = self.max_output_element_count = 0
        self.repeat_margin = self.randomness_margin = 0.0
        self._has_nan = False
        self._statistics_by_leaf: dict[int, _OutputStatistics] = {}
        self._input_shapes: list[Size] = []

    def record_sample(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        previous_outputs: Sequence[Tensor] | None = None,
    ) -> None:
        """Update the margins with one forward pass.

        Args:
            inputs: The input leaves.
            outputs: The output leaves.
            previous_outputs: The output leaves for other inputs and the same weights. If they are given, the
                sample completes a round.
        """
        self.sample_count += 1
        self.round_count += previous_outputs is not None
        self.max_output_element_count = max(self.max_output_element_count, sum(map(Tensor.numel, outputs)))
        outputs_by_leaf = {leaf_index: output for leaf_index, output in enumerate(outputs) if output.numel()}
        self._update_shapes(inputs, outputs_by_leaf)
        if self.sample_count == 1:
            self._select_passthrough_inputs(inputs, outputs_by_leaf)
        if previous_outputs is not None and _get_shapes(previous_outputs) != _get_shapes(outputs):
            for statistics in self._statistics_by_leaf.values():
                statistics.previous_output_margin = MARGIN_CAP
        pairs = {
            (leaf_index, input_index): (trivial_output, output)
            for leaf_index, output in outputs_by_leaf.items()
            for input_index, trivial_output in self._iter_trivial_outputs(
                leaf_index, output, inputs, previous_outputs
            )
        }
        ranges, margins = compute_ranges_and_margins([*outputs_by_leaf.values()], [*pairs.values()])
        for leaf_index, (min_value, max_value) in zip(outputs_by_leaf, ranges, strict=True):
            statistics = self._statistics_by_leaf[leaf_index]
            statistics.min_value = min(statistics.min_value, min_value)
            statistics.max_value = max(statistics.max_value, max_value)
        if not self._has_nan and any(math.isinf(max_value) for _, max_value in ranges):
            self._has_nan = not has_finite_values(outputs, allow_infinity=True)
        for (leaf_index, input_index), margin in zip(pairs, margins, strict=True):
            statistics = self._statistics_by_leaf[leaf_index]
            if input_index is None:
                statistics.previous_output_margin = max(statistics.previous_output_margin, margin)
            else:
                passthrough_margins = statistics.passthrough_margins
                passthrough_margins[input_index] = max(passthrough_margins[input_index], margin)

    def compute_margins(self, allow_reshape_or_cast: bool = True) -> Margins:
        """Return the margins over all leaves and samples.

        Args:
            allow_reshape_or_cast: An input counts as a trivial output even if it must be reshaped, or cast to
                another float dtype.
        """
        leaves = self._statistics_by_leaf.values()
        passthrough_margins = [leaf.get_passthrough_margin(allow_reshape_or_cast) for leaf in leaves]
        constant_margins = [leaf.constant_margin for leaf in leaves]
        # At least one leaf must be an input, and each of the others must be an input or a constant.
        input_margin = max(
            [min(passthrough_margins, default=0.0), *map(min, passthrough_margins, constant_margins)]
        )
        return Margins(
            draws=self.sample_count,
            zeros=max((leaf.compute_fill_margin(0) for leaf in leaves), default=0.0),
            constant=max((leaf.previous_output_margin for leaf in leaves), default=0.0),
            filled=max(constant_margins, default=0.0),
            input=input_margin,
            noise=self.repeat_margin,
            randomness=self.randomness_margin,
            nonfinite=any(math.isinf(leaf.max_value) for leaf in leaves),
            nan=self._has_nan,
        )

    def _update_shapes(self, inputs: Sequence[Tensor], outputs_by_leaf: dict[int, Tensor]) -> None:
        """Record each leaf's shape, and discard it if it changed while the input shapes stayed the same."""
        previous_input_shapes, self._input_shapes = self._input_shapes, _get_shapes(inputs)
        has_new_input_shapes = self.sample_count == 1 or previous_input_shapes != self._input_shapes
        for leaf_index, output in outputs_by_leaf.items():
            self._statistics_by_leaf.setdefault(
                leaf_index,
                _OutputStatistics(output.shape if has_new_input_shapes else None, has_integer_dtype(output)),
            )
        for leaf_index, statistics in self._statistics_by_leaf.items():
            shape = outputs_by_leaf[leaf_index].shape if leaf_index in outputs_by_leaf else None
            if statistics.shape is not None and shape != statistics.shape:
                statistics.shape = shape if has_new_input_shapes else None
            if shape is None:
                statistics.passthrough_margins.clear()

    def _select_passthrough_inputs(
        self, inputs: Sequence[Tensor], outputs_by_leaf: dict[int, Tensor]
    ) -> None:
        """Select a bounded number of inputs to compare with each leaf, by closest first value."""

        @cache
        def get_first_value(tensor: Tensor) -> complex:
            return promote_dtype(tensor[(0,) * tensor.dim()]).item()

        for leaf_index, output in outputs_by_leaf.items():
            indices = [index for index, tensor in enumerate(inputs) if _can_pass_through(tensor, output)]
            if len(indices) > MAX_PASSTHROUGH_INPUT_COUNT:
                distances = {
                    index: abs(get_first_value(inputs[index]) - get_first_value(output)) for index in indices
                }
                indices = sorted(indices, key=distances.__getitem__)[:MAX_PASSTHROUGH_INPUT_COUNT]
            self._statistics_by_leaf[leaf_index].passthrough_margins = dict.fromkeys(indices, 0.0)

    def _iter_trivial_outputs(
        self,
        leaf_index: int,
        output: Tensor,
        inputs: Sequence[Tensor],
        previous_outputs: Sequence[Tensor] | None,
    ) -> Iterator[tuple[int | None, Tensor]]:
        """Yield a leaf's trivial outputs whose margin is below `MARGIN_CAP`, and stop tracking the others.

        Each is paired with its input index, or with None if it is the previous output.
        """
        statistics = self._statistics_by_leaf[leaf_index]
        if previous_outputs is not None and statistics.previous_output_margin < MARGIN_CAP:
            yield None, previous_outputs[leaf_index]
        for input_index, margin in list(statistics.passthrough_margins.items()):
            if (
                margin >= MARGIN_CAP
                or input_index >= len(inputs)
                or not _can_pass_through(input_tensor := inputs[input_index], output)
            ):
                del statistics.passthrough_margins[input_index]
                continue
            if (input_tensor.shape, input_tensor.dtype) != (output.shape, output.dtype):
                statistics.converted_input_indices.add(input_index)
            yield input_index, input_tensor.reshape(output.shape)


def _get_shapes(tensors: Sequence[Tensor]) -> list[Size]:
    return [tensor.shape for tensor in tensors]


def _can_pass_through(input_tensor: Tensor, output: Tensor) -> bool:
    """Return whether a reshape and a cast between float dtypes can give the input the output's metadata."""
    is_castable = input_tensor.dtype == output.dtype or (
        input_tensor.is_floating_point() and output.is_floating_point()
    )
    return is_castable and input_tensor.numel() == output.numel()
