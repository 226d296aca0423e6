"""Mutants with one typical bug in a model's source code. kcur's own mutations include none of these kinds."""

import ast
import copy
import re

_SWAPPED_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
_SIMILAR_NAMES = (
    "relu leaky_relu elu selu gelu silu mish softplus hardswish relu6",
    "ReLU LeakyReLU ELU SELU GELU SiLU Mish Softplus Hardswish ReLU6",
    "sigmoid hardsigmoid",
    "Sigmoid Hardsigmoid",
    "tanh hardtanh softsign",
    "Tanh Hardtanh Softsign",
    "floor trunc ceil round",
    "fmod remainder",
    "sum mean",
    "var std",
    "min max",
    "amin amax",
    "argmin argmax",
    "log log2 log1p",
    "exp exp2 expm1",
    "any all",
    "tril triu",
    *(f"BatchNorm{rank}d InstanceNorm{rank}d" for rank in (1, 2, 3)),
    *(f"MaxPool{rank}d AvgPool{rank}d" for rank in (1, 2, 3)),
    "LayerNorm RMSNorm",
)


def _list_replacements(node):
    match node:
        case ast.Constant(value=bool(value)):
            return [ast.Constant(not value)]
        case ast.Constant(value=int(value)):
            return [ast.Constant(value + 1), ast.Constant(value - 1)]
        case ast.Constant(value=float(value)):
            return [ast.Constant(2 * value)]
        case ast.BinOp(left, operator, right) if type(operator) in _SWAPPED_OPERATORS:
            return [ast.BinOp(left, _SWAPPED_OPERATORS[type(operator)](), right), left]
        case ast.Attribute(value, name, ast.Load()) if ast.unparse(value) != "self":
            groups = [group.split() for group in _SIMILAR_NAMES if name in group.split()]
            return [ast.Attribute(value, other) for group in groups for other in group if other != name]
        # Without a container such as `nn.Parameter`, the same weights are only stored in another way.
        case ast.Call(function, [first, *_]) if not re.search("Parameter|Module", ast.unparse(function)):
            return [first]
    return []


class _NodeReplacer(ast.NodeTransformer):
    def __init__(self, target, replacement):
        self.target, self.replacement = target, replacement

    def visit(self, node):
        return self.replacement if node is self.target else self.generic_visit(node)


def list_source_mutants(code):
    """Return the description and the code of each mutant. Many do not run, and some are correct."""
    tree, mutants = ast.parse(code), []
    for class_node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for node in ast.walk(class_node):
            for replacement in _list_replacements(node):
                description = f"line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(replacement)}"
                mutant_tree = _NodeReplacer(node, replacement).visit(copy.deepcopy(tree, {id(node): node}))
                mutants.append((description, f"{ast.unparse(mutant_tree)}\n\nModelNew = Model\n"))
    return mutants
