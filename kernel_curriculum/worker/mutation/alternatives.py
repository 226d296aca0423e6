"""Runs a pass in which operators that have several correct results return another one."""

from typing import Any

import torch
from torch import Tensor

from .call_graph import CallGraph, CallId, CallInterceptor, Node

# torch does not specify which index these return for equal values, unlike `argmax` and a stable sort. The
# value is the position of the `dim` argument.
_DIM_POSITIONS = {"sort": 1, "argsort": 1, "median": 1, "nanmedian": 1, "mode": 1, "topk": 2, "kthvalue": 2}
# The vectors of these decompositions have a free sign. The value is, for each result, the dimension that
# enumerates its vectors.
_SIGN_DIMENSIONS: dict[str, tuple[int | None, ...]] = {
    "linalg_eigh": (None, -1),
    "linalg_eig": (None, -1),
    "linalg_svd": (-1, None, -2),
    "svd": (-1, None, -1),
    "linalg_qr": (-1, -2),
    "qr": (-1, -2),
}


def find_ambiguous_nodes(graph: CallGraph) -> list[Node]:
    """Return the first live node of each operator that may have another correct result."""
    nodes_by_name: dict[str, Node] = {}
    for node in graph.iter_live_nodes():
        name = node.call_id.function_name
        # Ties change only indices, but the order of an unsorted `topk` changes its values too.
        has_ties = name in _DIM_POSITIONS and (not node.is_float or name == "topk")
        if has_ties or name in _SIGN_DIMENSIONS:
            nodes_by_name.setdefault(name, node)
    return list(nodes_by_name.values())


class AlternativeResultSubstituter(CallInterceptor):
    """Makes every call of `function_name` return a result that is as correct as the reference's."""

    def __init__(self, function_name: str) -> None:
        super().__init__()
        self._function_name = function_name

    def handle_call(self, call_id: CallId, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = call_id.function_name
        if name != self._function_name or kwargs.get("stable"):
            return function(*args, **kwargs)
        if name in _SIGN_DIMENSIONS:
            return _flip_signs(function(*args, **kwargs), _SIGN_DIMENSIONS[name])
        return _reverse_ties(name, function, args, kwargs)


def _flip_signs(results: tuple[Tensor, ...], dimensions: tuple[int | None, ...]) -> tuple[Tensor, ...]:
    """Negate every second vector in place."""
    for result, dimension in zip(results, dimensions, strict=True):
        if dimension is not None and result.dim() >= 2:
            result.movedim(dimension, 0)[::2].neg_()
    return results


def _reverse_ties(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` on the reversed operand, so that it meets equal values in the opposite order."""
    args = args or (kwargs.pop("input"),)
    operand, position = args[0], _DIM_POSITIONS[name]
    dimension = kwargs.get("dim", args[position] if len(args) > position else -1)
    result = function(operand.flip(dimension), *args[1:], **kwargs)
    indices = result if isinstance(result, Tensor) else result[1]
    if indices.dtype == torch.int64 and (name == "argsort" or indices is not result):
        indices.neg_().add_(operand.size(dimension) - 1)
    if name == "topk" and not kwargs.get("sorted", args[4] if len(args) > 4 else True):
        for tensor in result:
            tensor.copy_(tensor.flip(dimension))
    return result
