"""Decides whether other indices select the same values as those that the reference returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..mutation.call_graph import CallId, CallInterceptor
from ..tensors.comparison import has_integer_dtype, promote_dtype

# The position of each function's `dim` argument. Only `argmax` and `argmin` flatten their operand without it.
_DIM_POSITIONS = dict.fromkeys(
    ("argmax", "argmin", "max", "min", "sort", "argsort", "median", "nanmedian", "mode"), 1
) | {"topk": 2, "kthvalue": 2}
# Two float32 values are nearly tied if they differ by fewer rounding steps than this.
_NEAR_TIE_STEP_COUNT = 8


class IndexSelection(NamedTuple):
    """A call that returned indices. `indices` has the rank of `operand`, and indexes its `dimension`."""

    operand: Tensor
    dimension: int
    indices: Tensor
    is_stable: bool

    def find_mismatches(self, actual: Tensor, product_tolerance: float) -> Tensor:
        """Return a mask of the indices in `actual` that are invalid, repeated, or select another value.

        Args:
            actual: The candidate's version of `indices`, in any shape and dtype.
            product_tolerance: The relative error of the operand, if it is the result of a matrix product.
        """
        values = actual.reshape(self.indices.shape)
        indices = values.long().clamp_(0, self.operand.size(self.dimension) - 1)
        actual_values, expected_values = (
            self.operand.gather(self.dimension, each) for each in (indices, self.indices)
        )
        is_tied = actual_values == expected_values
        if self.is_stable:  # A stable sort specifies the order of equal values.
            is_near_tie = ~is_tied
            is_tied = indices == self.indices
        else:
            is_near_tie = torch.ones_like(is_tied)
        if not has_integer_dtype(self.operand):
            step_count = _NEAR_TIE_STEP_COUNT if self.operand.element_size() >= 4 else 1
            tolerance = max(product_tolerance, step_count * torch.finfo(self.operand.dtype).eps)
            actual_values, expected_values = promote_dtype(actual_values), promote_dtype(expected_values)
            magnitudes = expected_values.abs().nan_to_num_(0, 0)
            limits = tolerance * (magnitudes + magnitudes.mean(self.dimension, keepdim=True))
            is_tied |= is_near_tie & ((actual_values - expected_values).abs() <= limits)
            is_tied |= actual_values.isnan() & expected_values.isnan()
        mismatches = (indices != values) | ~is_tied
        if indices.size(self.dimension) > 1:
            sorted_indices, positions = indices.sort(self.dimension)
            is_repeated = sorted_indices.diff(dim=self.dimension) == 0
            later_positions = positions.narrow(self.dimension, 1, is_repeated.size(self.dimension))
            mismatches |= torch.zeros_like(mismatches).scatter_(self.dimension, later_positions, is_repeated)
        return mismatches.reshape(actual.shape)


class IndexRecorder(CallInterceptor):
    """Finds the call whose indices, after any reshape or cast, are the output leaf `expected`.

    Attributes:
        selection: That call, or None if there is none.
    """

    def __init__(self, expected: Tensor) -> None:
        super().__init__()
        self._expected = expected
        self.selection: IndexSelection | None = None

    def handle_call(self, call_id: CallId, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        name, expected = call_id.function_name, self._expected
        if name not in _DIM_POSITIONS or not args or (isinstance(result, Tensor) and "arg" not in name):
            return result
        operand, indices = args[0], result if isinstance(result, Tensor) else result[1]
        if indices.numel() == expected.numel() and torch.equal(
            indices.reshape(expected.shape).to(expected), expected
        ):
            position = _DIM_POSITIONS[name]
            default_dimension = None if name in ("argmax", "argmin") else -1
            dimension = args[position] if len(args) > position else default_dimension
            dimension = kwargs.get("dim", kwargs.get("axis", dimension))
            if dimension is None or not operand.dim():
                operand, dimension, indices = operand.flatten(), 0, indices.flatten()
            elif indices.dim() < operand.dim():
                indices = indices.unsqueeze(dimension)
            self.selection = IndexSelection(operand, dimension, indices.clone(), bool(kwargs.get("stable")))
        return result
