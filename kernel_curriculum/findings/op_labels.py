"""The `label-mismatch` check: whether a program uses the operators in its `ops` label, under any alias."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from ..tasks.op_aliases import canonicalize_op_label

# A program that implements one of these operators by hand uses an operator from each of its sets.
_DECOMPOSITIONS = {
    "hardswish": ({"mul"}, {"hardsigmoid", "relu6", "hardtanh"}),
    "hardsigmoid": ({"add"}, {"div"}, {"relu6", "hardtanh", "clamp"}),
    "mish": ({"mul"}, {"tanh"}, {"softplus"}),
    "silu": ({"mul"}, {"sigmoid"}),
    "gelu": ({"mul"}, {"erf"}),
    "softplus": ({"exp"}, {"log", "log1p"}),
    "softmax": ({"exp"}, {"sum"}, {"div"}),
    "logsoftmax": ({"log", "logsumexp"}, {"softmax", "logsumexp"}),
    "logsumexp": ({"log"}, {"sum"}, {"exp"}),
    "mse": ({"sub"}, {"pow"}, {"mean", "sum"}),
    "l1": ({"sub"}, {"abs"}, {"mean", "sum"}),
    "crossentropy": ({"logsoftmax"}, {"nll"}),
    "norm": ({"sqrt"}, {"sum"}),
}
_OPERATOR_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.MatMult: "@",
    ast.Mod: "%",
    ast.FloorDiv: "//",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.Invert: "~",
    ast.USub: "neg",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Lt: "<",
    ast.LtE: "<=",
}
_NON_OPERATOR_NAMES = {"", "nn", "functional", "init", "torch", "module", "super"}
# With one of these, a program can call a layer without naming its attribute.
_LAYER_ACCESSORS = {"getattr", "children", "named_children", "modules", "named_modules", "_modules"}


def collect_used_ops(tree: ast.Module, traced_ops: Iterable[str]) -> list[str]:
    """Return the canonical names of the operators that a program names or runs.

    Args:
        tree: The program's syntax tree. Layers that it constructs but never uses are ignored.
        traced_ops: The ATen operators that ran during a forward pass.
    """
    source_ops = {canonicalize_op_label(name) for name in _iter_op_names(tree)}
    # ATen names rarely include a rank, so a traced `batch_norm` would let BatchNorm3d match BatchNorm2d.
    ranked_ops = {_strip_rank(name) for name in source_ops if ":" in name}
    executed_ops = {
        name for name in map(canonicalize_op_label, traced_ops) if _strip_rank(name) not in ranked_ops
    }
    return sorted((source_ops | executed_ops) - _NON_OPERATOR_NAMES)


def find_unused_labels(labels: Sequence[str], used_ops: Iterable[str]) -> list[str]:
    """Return the labels that match none of `used_ops`.

    A name without a rank, such as `F.batch_norm`, matches the same operator at any rank.
    """
    # A stored record can contain names that have since become aliases.
    used_names = {*map(canonicalize_op_label, used_ops), *_NON_OPERATOR_NAMES}
    if used_names.issuperset(map(canonicalize_op_label, labels)):
        return []
    rankless_names = set(map(_strip_rank, used_names))

    def is_used(name: str) -> bool:
        if name in used_names or _strip_rank(name) in (used_names if ":" in name else rankless_names):
            return True
        return name in _DECOMPOSITIONS and all(rankless_names & ops for ops in _DECOMPOSITIONS[name])

    return [label for label in labels if not is_used(canonicalize_op_label(label))]


@cache
def _strip_rank(name: str) -> str:
    """Return `batchnorm` for `batchnorm:2d`."""
    return name.partition(":")[0]


def _iter_op_names(tree: ast.Module) -> Iterator[str]:
    nodes = list(ast.walk(tree))
    loaded_attributes = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    }
    called_names = {
        node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    uses_layer_accessor = not _LAYER_ACCESSORS.isdisjoint(loaded_attributes | called_names)
    can_call_any_layer = uses_layer_accessor or "Sequential" in _get_base_class_names(nodes)
    stack: list[ast.AST] = [tree]
    while stack:
        node = stack.pop()
        match node:
            case ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=layer_name)]):
                if layer_name not in loaded_attributes and not can_call_any_layer:
                    continue
            case ast.Attribute(value=ast.Name(id="self")):
                continue  # A layer's attribute name does not identify its operator.
            case (
                ast.Attribute(attr=name)
                | ast.Call(func=ast.Name(id=name))
                | ast.alias(name=name, asname=str())
            ):
                yield name
            case _ if type(node) in _OPERATOR_SYMBOLS:
                yield _OPERATOR_SYMBOLS[type(node)]
        stack += ast.iter_child_nodes(node)


def _get_base_class_names(nodes: list[ast.AST]) -> set[str]:
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    return {ast.unparse(base).rpartition(".")[2] for node in classes for base in node.bases}
