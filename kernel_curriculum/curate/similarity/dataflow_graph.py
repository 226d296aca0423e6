"""Canonical dataflow graphs: `x.relu()`, `F.relu(x)` and `nn.ReLU()(x)` produce equal nodes.

A node's key contains no numbers, so it does not depend on sizes, axes or coefficients.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

from ...tasks.op_aliases import canonicalize_graph_op
from .scalars import UNKNOWN, is_number


class OpCall(NamedTuple):
    """An operator with all of its abstract arguments, including numbers."""

    op: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass(slots=True, eq=False)
class GraphNode:
    """A tensor, represented by the computation that produces it.

    Attributes:
        op: The canonical name of the last operator, or a name in angle brackets for other syntax.
        key: A hash of the subgraph. It does not depend on the order of the model's inputs.
        input_indices: The model inputs that the subgraph reads, in order of first use.
        operands: The nodes that the last operator reads.
        options: Its sorted non-numeric settings.
        call: Its arguments, or None if it is not a torch function.
        qualifiers: The kinds and ranks of the subgraph's normalizations and paddings.
    """

    op: str
    key: str
    input_indices: tuple[int, ...] = ()
    operands: Sequence["GraphNode"] = ()
    options: tuple[str, ...] = ()
    call: OpCall | None = None
    qualifiers: frozenset[str] = frozenset()


@dataclass(slots=True)
class ImportedName:
    """An imported or built-in object, identified by its dotted path."""

    path: str

    @property
    def base_name(self) -> str:
        return self.path.rpartition(".")[2]


@dataclass(slots=True)
class UnionValue:
    """One of several values, selected by a condition that is only known at run time."""

    alternatives: list[Any]


WEIGHT = GraphNode("weight", "weight")
"""Any tensor that exists before `forward` starts and is not a model input."""
SCALAR = GraphNode("scalar", "scalar")
"""Any operand of an arithmetic operator that is not a tensor."""


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CANONICAL_DTYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "byte": "uint8",
} | {
    name: name for name in _parse_names("float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool")
}
_IDENTITY_OPS = _parse_names("identity contiguous clone detach cuda cpu requiresgrad data")
_METADATA_OPS = _parse_names(
    "size dim numel nelement stride ndimension iscomplex isfloatingpoint iscontiguous istensor"
)
COMMUTATIVE_OPS = _parse_names("add mul maximum minimum eq ne bitwiseand bitwiseor bitwisexor <either>")
_REFLECTED_COMPARISONS = {"lt": "gt", "le": "ge"}
# For these operators a scalar is an operand whose position matters: 1 - x differs from x - 1.
_OPERAND_COUNTS = dict.fromkeys(
    COMMUTATIVE_OPS | _parse_names("sub div floordivide pow remainder fmod gt ge lt le"), 2
) | {"where": 3}
_REDUCTION_OPS = _parse_names("sum nansum mean prod max min amax amin argmax argmin median std var all any")
_MULTI_OUTPUT_OPS = _parse_names(
    "max min median nanmedian mode kthvalue sort topk cummax cummin aminmax stdmean varmean split chunk "
    "unbind meshgrid lstm gru rnn lstmcell multiheadattention adaptivelogsoftmaxwithloss <result>"
)
_BIAS_OP_PATTERN = re.compile(r"(bi)?linear|conv(transpose)?[123]d")
_NORM_OP_PATTERN = re.compile(r"((?:batch|group|instance|layer)norm)([123]d)?")
_WEIGHT_OP_PATTERN = re.compile(
    rf"{_BIAS_OP_PATTERN.pattern}|{_NORM_OP_PATTERN.pattern}|rmsnorm|embedding(bag)?|prelu"
)
_UPSAMPLING_OP_PATTERN = re.compile(r"upsampl(?:e|ing)(bilinear|nearest)(?:2d)?")
_PAD_LAYER_PATTERN = re.compile(r"(constant|zero|reflection|replication|circular)pad([123]d)")
_PAD_MODES = {"reflection": ["reflect"], "replication": ["replicate"], "circular": ["circular"]}
_DEFAULT_STRING_ARGUMENTS = _parse_names("mean nearest zeros constant fro cuda cpu")
# Boolean parameters that change the computation, as (name, positional index, default).
_FLAG_PARAMETERS: dict[str, tuple[str, int, bool]] = {
    "sort": ("descending", 2, False),
    "argsort": ("descending", 2, False),
    "topk": ("largest", 3, True),
    "scaleddotproductattention": ("is_causal", 5, False),
    "lstm": ("bidirectional", 6, False),
    "gru": ("bidirectional", 6, False),
    "rnn": ("bidirectional", 7, False),
}
_CONTAINER_TYPES = (list, dict, UnionValue, slice)
_NO_QUALIFIERS = frozenset[str]()
_KEYWORD_RANKS = {
    name: rank
    for rank, name in enumerate(["condition", "input", "tensors", "query", "key", "value", "other", "target"])
}


def create_node(op: str, operands: Sequence[GraphNode], options: Iterable[str] = ()) -> GraphNode:
    """Create the node that applies `op` to `operands`.

    Args:
        op: A canonical operator name.
        operands: The tensor arguments. Their order is ignored if `op` is commutative.
        options: Non-numeric settings that change the computation, such as `bilinear` or `no-bias`.
    """
    if op in COMMUTATIVE_OPS:
        operands = sorted(operands, key=lambda operand: (operand.key, operand.input_indices))
    sorted_options = tuple(sorted(options))
    parts, qualifiers = [op, ascii(sorted_options) if sorted_options else ""], _NO_QUALIFIERS
    # Model inputs are renumbered by first use, so that permuting them does not change the key.
    renumbered: dict[int, str] = {}
    for operand in operands:
        parts.append(operand.key)
        for index in operand.input_indices:
            parts.append(renumbered.setdefault(index, str(len(renumbered))))
        if operand.qualifiers:
            qualifiers |= operand.qualifiers
    key = blake2b(" ".join(parts).encode(errors="replace"), digest_size=12).hexdigest()
    return GraphNode(op, key, (*renumbered,), operands, sorted_options, None, qualifiers)


def iter_nodes(value: object) -> Iterator[GraphNode]:
    """Yield the nodes in `value`, which may be a nested list, dict, union or slice."""
    if type(value) is GraphNode:
        yield value
    elif type(value) is list:
        for item in value:
            if type(item) is GraphNode:
                yield item
            elif type(item) in _CONTAINER_TYPES:
                yield from iter_nodes(item)
    elif type(value) is dict:
        yield from iter_nodes([*value.values()])
    elif type(value) is UnionValue:
        yield from iter_nodes(value.alternatives)
    elif type(value) is slice:
        yield from iter_nodes([value.start, value.stop])


def apply_op(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], options: Iterable[str] = ()) -> Any:
    """Return the abstract result of a torch function or tensor method.

    Args:
        name: The function or method name as the program writes it.
        args: The positional arguments. For a method, the tensor is the first.
        kwargs: The keyword arguments.
        options: The settings of the `nn` layer that makes the call, if any.
    """
    op = canonicalize_graph_op(name)
    if op in _METADATA_OPS:
        return UNKNOWN
    arguments = [*args, *map(kwargs.get, sorted(kwargs, key=_get_keyword_sort_key))] if kwargs else [*args]
    operands = list(iter_nodes(arguments))
    if operands and (op in _IDENTITY_OPS or op in _CANONICAL_DTYPES or op in ("to", "type", "typeas")):
        return _apply_conversion(op, operands[0], arguments[1:])
    if op in ("max", "min") and len(operands) == 2:
        op += "imum"
    call_op, qualifiers = op, set[str]()
    if op in _OPERAND_COUNTS:
        operands = [next(iter_nodes(argument), SCALAR) for argument in arguments[: _OPERAND_COUNTS[op]]]
        if op in _REFLECTED_COMPARISONS:
            op, operands = _REFLECTED_COMPARISONS[op], operands[::-1]
    elif match := _NORM_OP_PATTERN.fullmatch(op):
        # Unlike a layer, a function does not name its rank, and it receives the statistics and weights.
        call_op, op, operands, qualifiers = match[1], match[1], operands[:1], {op, match[1]}
    elif _WEIGHT_OP_PATTERN.fullmatch(op):
        input_count = 2 if op == "bilinear" else 1
        operands[input_count:] = [operand for operand in operands[input_count:] if not _is_weight(operand)]
    elif match := _UPSAMPLING_OP_PATTERN.fullmatch(op):
        op, options = "interpolate", {match[1]} - _DEFAULT_STRING_ARGUMENTS
    elif name.endswith("_as"):
        operands = operands[:1]
    elif op in ("clampmin", "clampmax"):
        op, options = "clamp", [op.removeprefix("clamp")]
    options = {*options, *_iter_options(op, args, kwargs)}
    if op == "pad":  # The rank of `F.pad` is unknown if its padding is computed.
        ranks = options & {"1d", "2d", "3d"}
        options, qualifiers = options - ranks, {op + rank for rank in ranks}
    node = create_node(op, operands, options)
    node.call = OpCall(call_op, args, kwargs)
    if qualifiers:
        node.qualifiers |= qualifiers
    return node


def apply_layer(layer: OpCall, options: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the abstract result of an `nn` layer. `layer` contains the arguments of its constructor."""
    node = apply_op(layer.op, args, kwargs, options)
    if type(node) is GraphNode and node.call and node.call.args is args:
        if _WEIGHT_OP_PATTERN.fullmatch(layer.op):
            layer = OpCall(layer.op, (), {"weight": WEIGHT, "bias": None if "no-bias" in options else WEIGHT})
        node.call = OpCall(node.call.op, [*args, *layer.args], {**layer.kwargs, **kwargs})
    return node


def resolve_layer(class_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the operator and options of the `nn` layer `class_name(*args, **kwargs)`."""
    op = canonicalize_graph_op(class_name)
    if match := _PAD_LAYER_PATTERN.fullmatch(op):
        return "pad", [match[2], *_PAD_MODES.get(match[1], [])]
    if _BIAS_OP_PATTERN.fullmatch(op):
        bias_index = {"linear": 2, "bilinear": 3}.get(op, 7) - class_name.startswith("Lazy")
        options = _get_string_options(op, args, kwargs)
        if _get_argument(args, kwargs, "bias", bias_index, True) is False:
            options.append("no-bias")
        return op, options
    return op, list(_iter_options(op, args, kwargs))


def index_node(node: GraphNode, key: object) -> GraphNode:
    """Return `node[key]`: one output of a multi-output operator, or a part of a tensor."""
    if type(key) is int and node.op in _MULTI_OUTPUT_OPS:
        return create_node("<result>", [node], [str(key)])
    index_types = "".join(map(_encode_index_type, key if type(key) is list else [key])).rstrip(":")
    return create_node("<index>", [node, *iter_nodes(key)], [index_types]) if index_types.strip(".") else node


def join_values(first: Any, second: Any) -> Any:
    """Return the abstract value of a variable that is `first` on one branch and `second` on the other."""
    if first is second:
        return first
    if type(first) is type(second) is GraphNode:
        is_same_graph = (first.key, first.input_indices) == (second.key, second.input_indices)
        return (
            first
            if is_same_graph and first.qualifiers == second.qualifiers
            else create_node("<either>", [first, second])
        )
    if type(first) is type(second) is list and len(first) == len(second):
        return list(map(join_values, first, second))
    if is_number(first) and is_number(second):
        return UNKNOWN
    alternatives = [*_get_alternatives(first), *_get_alternatives(second)]
    return UnionValue(list({id(value): value for value in alternatives}.values()))


def _is_weight(node: GraphNode) -> bool:
    """Return whether an argument in a weight's position is stored, generated or passed to the model."""
    return node.op == "<input>" or not node.input_indices


def _get_alternatives(value: object) -> list[Any]:
    return value.alternatives if type(value) is UnionValue else [value]


def _apply_conversion(op: str, node: GraphNode, arguments: Sequence[Any]) -> GraphNode:
    """Add a node for a dtype cast. A copy or a device transfer does not change the graph."""
    if node is WEIGHT:
        return node
    names = [op, *(argument.base_name for argument in arguments if type(argument) is ImportedName)]
    dtypes = [_CANONICAL_DTYPES[name] for name in names if name in _CANONICAL_DTYPES]
    return create_node("<cast>", [node], dtypes) if dtypes else replace(node)


def _iter_options(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[str]:
    """Yield the non-default settings of a call that change what `op` computes."""
    yield from _get_string_options(op, args, kwargs)
    if op in _FLAG_PARAMETERS:
        name, index, default = _FLAG_PARAMETERS[op]
        if _get_argument(args, kwargs, name, index, default) is (not default):
            yield name
    elif op in _REDUCTION_OPS:
        axis = _get_argument(args, kwargs, "dim", 1, kwargs.get("axis"))
        if axis is not None and type(axis) is not bool:
            yield "along-axis"
    elif op == "pad" and type(padding := _get_argument(args, kwargs, "pad", 1, None)) is list:
        yield f"{len(padding) // 2}d"
    elif op == "clamp":
        for index, name in enumerate(["min", "max"], 1):
            if _get_argument(args, kwargs, name, index, None) is not None:
                yield name
    elif _BIAS_OP_PATTERN.fullmatch(op):
        weight_index = 2 if op == "bilinear" else 1
        has_weight = len(args) > weight_index or "weight" in kwargs
        if has_weight and _get_argument(args, kwargs, "bias", weight_index + 1, None) is None:
            yield "no-bias"


def _get_string_options(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Return the string arguments that are not defaults, such as a mode or a reduction."""
    strings = [value for value in (*args, *kwargs.values()) if type(value) is str]
    if not strings:
        return strings
    if op == "einsum":
        subscripts: dict[str, str] = {}

        def rename_subscript(match: re.Match[str]) -> str:
            return subscripts.setdefault(match[0], f"<{len(subscripts)}>")

        return [re.sub(r"[A-Za-z]", rename_subscript, equation.replace(" ", "")) for equation in strings]
    return [
        value
        for value in strings
        if value not in _DEFAULT_STRING_ARGUMENTS and (op, value) != ("gelu", "none")
    ]


def _get_argument(
    args: Sequence[Any], kwargs: Mapping[str, Any], name: str, index: int, default: object
) -> Any:
    return args[index] if index < len(args) else kwargs.get(name, default)


@lru_cache(maxsize=1024)
def _get_keyword_sort_key(keyword: str) -> tuple[int, str]:
    return _KEYWORD_RANKS.get(keyword, len(_KEYWORD_RANKS)), keyword


def _encode_index_type(key: object) -> str:
    """Return one character for the type of an index: slice, ellipsis, None, tensor or integer."""
    if type(key) is slice:
        return ":" if key.start is key.stop is key.step is None else "s"
    return "." if key is ... else "n" if key is None else "t" if type(key) is GraphNode else "i"
