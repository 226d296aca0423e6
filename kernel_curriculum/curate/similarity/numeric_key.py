"""Keys that are equal for algebraically equivalent graphs, such as `F.silu(x)` and `x / (1 + exp(-x))`.

The graph is evaluated on small pseudo-random arrays, and the key is a hash of the rounded result. An operator
without a formula, such as a convolution, returns pseudo-random values that are seeded by its operands' keys.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from hashlib import blake2b, sha1, shake_128
from typing import Any

import numpy as np

from .dataflow_graph import COMMUTATIVE_OPS, SCALAR, WEIGHT, GraphNode, iter_nodes
from .op_formulas import FORMULAS, SAMPLE_SHAPE, replace_nonfinite
from .scalars import get_sample, is_number

_MAX_PATH_COUNT = 16
_MAX_EVALUATED_NODE_COUNT = 400
"""No further path through a graph's branches is evaluated after this many nodes."""
_ROUNDING_OFFSET = 3.3219
_KEYWORD_ALIASES = {"input": "x", "other": "y", "target": "y", "mat2": "y", "axis": "dim", "ord": "p"}
_UNSUPPORTED = object()
"""Stands for a missing argument, or for a container that no formula takes."""
_AFFINE_OPS = ("add", "sub", "mul", "div", "addcmul")
_EXTREMUM_OPS = {"max": "max", "amax": "max", "min": "min", "amin": "min"}


@dataclass(slots=True, eq=False)
class _Value:
    """A tensor's samples, and a key that identifies it."""

    key: bytes
    samples: Any


def compute_numeric_keys(root: GraphNode) -> list[str]:
    """Return a key for each path through the branches of the graph, with each of two orders of its inputs."""
    keys = []
    with np.errstate(all="ignore"):
        for input_order in dict.fromkeys([root.input_indices, tuple(sorted(root.input_indices))]):
            pending_choices: list[list[int]] = [[]]
            node_count = 0
            for choices in pending_choices:
                evaluator = _PathEvaluator(input_order, choices)
                keys.append(evaluator.evaluate_graph(root).key.hex())
                node_count += len(evaluator.values)
                if node_count > _MAX_EVALUATED_NODE_COUNT:
                    break
                for index in range(len(choices), len(evaluator.branches)):
                    pending_choices.append([*choices, *[0] * (index - len(choices)), 1])
                del pending_choices[_MAX_PATH_COUNT:]
    return list(dict.fromkeys(keys))


class _PathEvaluator:
    """Evaluates a graph, taking the operand `choices[n]` at its nth branch, and the first at later ones."""

    def __init__(self, input_order: Sequence[int], choices: Sequence[int]) -> None:
        self.values: dict[GraphNode, _Value] = {WEIGHT: _WEIGHT_VALUE, SCALAR: _SCALAR_VALUE}
        self.branches: dict[GraphNode, GraphNode] = {}
        self._outputs: dict[GraphNode, tuple[Any, ...]] = {}
        self._axis_indices: dict[object, int] = {}
        self._has_read_weight = False
        self._input_order = input_order
        self._choices = iter(choices)

    def evaluate_graph(self, root: GraphNode) -> _Value:
        stack = [root]  # Recursion would fail on a long chain of operators.
        while stack:
            node = stack[-1]
            if missing_nodes := [other for other in self._get_dependencies(node) if other not in self.values]:
                stack += missing_nodes
            elif stack.pop() not in self.values:
                self.values[node] = self._evaluate_node(node)
        return self.values[root]

    def _get_dependencies(self, node: GraphNode) -> Sequence[GraphNode]:
        if node.op != "<either>":
            return node.operands
        if node not in self.branches:
            self.branches[node] = node.operands[next(self._choices, 0)]
        return [self.branches[node]]

    def _evaluate_node(self, node: GraphNode) -> _Value:
        if node.op == "<input>":
            return _generate_value(b"input %d" % self._input_order.index(node.input_indices[0]))
        operands = [self.values[operand] for operand in self._get_dependencies(node)]
        if node.call is None and _is_identity(node):
            return operands[0]
        if node.op == "<return>":
            return _Value(_get_seed(node, operands), None)
        self._has_read_weight |= _WEIGHT_VALUE in operands
        arguments = self._bind_arguments(node)
        axis = arguments.get("dim") if type(arguments.get("dim")) in (int, float, tuple) else None
        is_transposed = axis is not None and self._is_column_axis(axis, operands)
        if node.op in _EXTREMUM_OPS:
            constant_axes = (1, 2) if axis is None else (2 - is_transposed,)
            return _generate_value(_get_seed(node, operands), constant_axes)
        if node.call and arguments:
            has_affine_step = self._has_read_weight and node.op in _AFFINE_OPS
            value = _apply_formula(node.call.op, is_transposed, has_affine_step, **arguments)
        else:
            value = self._evaluate_subscript(node, operands)
        if type(value) is tuple:
            self._outputs[node], value = value, None
        if value is None:
            return _generate_value(_get_seed(node, operands))
        return value if value.key else _Value(_get_seed(node, operands), value.samples)

    def _is_column_axis(self, axis: object, operands: Sequence[_Value]) -> bool:
        """Map `axis` to the rows or the columns of the samples.

        Axes alternate in order of first use, which ignores their values but keeps two axes apart. An axis
        that was already reduced is gone, so its number now refers to the other one.
        """
        is_column_axis = self._axis_indices.setdefault(axis, len(self._axis_indices)) % 2 == 1
        matrix = (operands[0].samples if operands else _ZEROS)[0]
        other_entry = matrix[1, 0] if is_column_axis else matrix[0, 1]
        is_reduced = (
            other_entry == matrix[0, 0]
            and (matrix == (matrix[:1] if is_column_axis else matrix[:, :1])).all()
        )
        return is_column_axis != bool(is_reduced)

    def _bind_arguments(self, node: GraphNode) -> dict[str, Any]:
        """Return the arguments of the node's formula by name. The result is empty if no formula applies."""
        if not node.call or node.call.op not in FORMULAS:
            return {}
        positional_names, defaults = _get_parameters(node.call.op)
        arguments = dict(zip(positional_names, node.call.args, strict=False))
        for keyword, value in node.call.kwargs.items():
            if (name := keyword if keyword in defaults else _KEYWORD_ALIASES.get(keyword, "")) in defaults:
                arguments[name] = value
        arguments = defaults | arguments
        for name, value in arguments.items():
            if type(value) is GraphNode:
                # A node's operands do not include its weights.
                arguments[name] = self.values[value] if value in node.operands else _WEIGHT_VALUE
            elif value is not defaults[name] or value is _UNSUPPORTED:
                arguments[name] = _convert_argument(name, value)
                if arguments[name] is _UNSUPPORTED:
                    return {}
        return arguments

    def _evaluate_subscript(self, node: GraphNode, operands: Sequence[_Value]) -> Any:
        """Evaluate the subscripts that are equivalent to a formula, and return None for any other node."""
        match node:
            case GraphNode(op="<result>", operands=[source], options=["0" | "1" as index]) if (
                source in self._outputs
            ):
                return self._outputs[source][int(index)]
            case GraphNode(op="<index>", operands=[_, GraphNode(op="arange"), _], options=["tt"]):
                return _apply_formula("gather", x=operands[0], dim=-1, index=operands[2])
            case GraphNode(
                op="<assign>", operands=[_, GraphNode(operands=[_, mask], options=["t"])], call=call
            ):
                if call and mask.op in ("gt", "ge"):  # `x[mask] = number`
                    fill_value = get_sample(call.args[2])
                    return _apply_formula(
                        "maskedfill", x=operands[0], mask=self.values[mask], value=fill_value
                    )
        return None


@lru_cache(maxsize=4096, typed=True)  # Many programs start with the same operators.
def _apply_formula(
    op: str, is_transposed: bool = False, has_affine_step: bool = False, /, **arguments: Any
) -> Any:
    """Return a `_Value`, a tuple of them, or None if the formula does not cover `arguments`."""

    def orient_samples(samples: Any) -> Any:
        return samples.swapaxes(1, 2) if is_transposed else samples

    def create_value(result: Any) -> _Value:
        samples = orient_samples(replace_nonfinite(np.add(result, _ZEROS, dtype=float)))
        samples = _remove_affine_step(samples) if has_affine_step else samples
        return _Value(_hash_samples(samples), samples)

    arrays = {
        name: orient_samples(value.samples) for name, value in arguments.items() if type(value) is _Value
    }
    try:
        result = FORMULAS[op](**arguments | arrays)
        if result is arrays.get("x", _UNSUPPORTED):
            return arguments["x"]
        if type(result) is tuple:
            return tuple(map(create_value, result))
        return None if result is None else create_value(result)
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError):
        return None  # The call is invalid, or is an overload that the formula does not cover.


def _convert_argument(name: str, value: Any) -> Any:
    if value is None or value is _UNSUPPORTED or type(value) in (bool, str):
        return value
    if not is_number(value) and any(iter_nodes(value)):
        return _UNSUPPORTED
    if type(value) is list and len(value) == 1:
        return get_sample(value[0])
    if type(value) is list:
        return tuple(map(get_sample, value)) if name in ("dim", "dims", "output_size") else _UNSUPPORTED
    return get_sample(value)


def _is_identity(node: GraphNode) -> bool:
    """Return whether `node` has the values of its first operand, or of its chosen branch."""
    match node.op, node.options:
        case ("<either>", _) | ("<cast>", ("float32",)):
            return True
        case "<index>", (index_types,):
            return not index_types.strip("n:.")
        case "<result>", ("0",):
            return node.operands[0].op in _EXTREMUM_OPS
    return False


def _remove_affine_step(samples: Any) -> Any:
    """Undo the weight and bias of a written-out normalization, since the formulas of layers omit them."""
    unscaled = samples / _WEIGHT_VALUE.samples
    for candidate in (unscaled, samples - _WEIGHT_VALUE.samples, unscaled - 1):
        row, column = candidate[0, 0], candidate[0, :, 0]
        if min(abs(row @ row - len(row)), abs(column @ column - len(column))) < 1e-7:
            return candidate
    return samples


def _get_seed(node: GraphNode, operands: Sequence[_Value]) -> bytes:
    """Return a hash of the operator and of its operands' keys."""
    op, options, keys = _EXTREMUM_OPS.get(node.op, node.op), node.options, [value.key for value in operands]
    if op in COMMUTATIVE_OPS:
        keys.sort()
    elif op == "<index>" and options == ("t",) and operands[0] is _WEIGHT_VALUE:
        op, options, keys = "embedding", (), keys[1:]
    return blake2b(b"".join([ascii((op, options)).encode(), *keys]), digest_size=12).digest()


def _hash_samples(samples: Any) -> bytes:
    """Return a tensor's key. It is empty if the tensor is discrete, since unrelated masks can be equal."""
    # Rounding to float32 removes the differences between equivalent formulas, and the offset does so near 0.
    data = (samples + _ROUNDING_OFFSET).astype(np.float32).tobytes()
    is_discrete = data[: len(data) // 2] == data[len(data) // 2 :]
    return b"" if is_discrete else sha1(data, usedforsecurity=False).digest()


@lru_cache(maxsize=1024)
def _generate_value(seed: bytes, constant_axes: tuple[int, ...] = ()) -> _Value:
    matrix = _generate_matrix(seed)
    samples = matrix + _PERTURBATION_SCALES * abs(matrix[::-1, ::-1])
    for axis in constant_axes:
        samples = samples.take([0], axis) + _ZEROS
    return _Value(_hash_samples(samples) or seed, samples)


def _generate_matrix(seed: bytes) -> Any:
    """Return values in about [-12, 12], which cover every piece of the piecewise activations."""
    integers = np.frombuffer(shake_128(seed).digest(2 * _ZEROS[0].size), "<i2")
    return np.sinh(integers.reshape(SAMPLE_SHAPE[1:]) * (3.2 / 2**15))


@cache
def _get_parameters(op: str) -> tuple[list[str], dict[str, Any]]:
    """Return the names of a formula's positional parameters, and the default of every parameter."""
    parameters = inspect.signature(FORMULAS[op]).parameters.values()
    return (
        [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD],
        {item.name: _UNSUPPORTED if item.default is item.empty else item.default for item in parameters},
    )


_ZEROS = np.zeros(SAMPLE_SHAPE)
_SCALAR_VALUE = _Value(b"scalar", _ZEROS)
_PERTURBATION_SCALES = np.array([0, 1e-4]).reshape(2, 1, 1)
# The weight is symmetric, so that it does not matter whether a program stores it transposed.
_WEIGHT_VALUE = _Value(b"weight", (_generate_matrix(b"weight") + _generate_matrix(b"weight").T) / 16 + _ZEROS)
