"""Rewrites that change a program's text but not its computation, as a model or a person might apply them.

They test `kcur select --exclude`, so they share no code with it. Method names and signatures come from torch.
Each rewrite takes a syntax tree and a random number generator, and modifies the tree in place.
"""

import ast
import inspect
import textwrap
from pathlib import Path

import torch

_OPERATOR_FORMS_PATH = Path(__file__).with_name("operator_forms.py")
_INTERFACE_NAMES = {"Model", "forward", "get_inputs", "get_init_inputs", "self"}
_OPERATOR_NAMES = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.MatMult: "matmul"}
_MODULES_BY_ALIAS = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional"}
_OPERATOR_MODULES = {*_MODULES_BY_ALIAS, *_MODULES_BY_ALIAS.values(), "nn.functional"}
_CONTROL_FLOW_TEMPLATES = [
    "match 'run':\n case 'skip' | None: return None\n case str(_): return inner(ARGUMENTS)",
    "match {'mode': [1, 2]}:\n case {'mode': [_, *_]}: return inner(ARGUMENTS)\n case _: raise ValueError",
    "def generate():\n yield inner(ARGUMENTS)\nreturn next(generate())",
    "while True:\n result = inner(ARGUMENTS)\n break\nreturn result",
    "result = None\ndef store():\n nonlocal result\n result = inner(ARGUMENTS)\nstore()\nreturn result",
    "try:\n result = inner(ARGUMENTS)\nexcept* ValueError:\n raise\nreturn result",
    "*_, result = map(lambda run: run and inner(ARGUMENTS), [False, True])\nreturn result",
]


def obfuscate_program(code, rewrites, rng):
    """Return `code` with each of `rewrites` applied in order."""
    tree = ast.parse(code)
    for rewrite in rewrites:
        rewrite(tree, rng)
        tree = ast.parse(ast.unparse(ast.fix_missing_locations(tree)))

    return f"# A variant.\n{ast.unparse(tree)}\n"


def rename_identifiers(tree, rng):
    """Give random names to variables, parameters, attributes, and top-level functions and classes."""
    nodes = list(ast.walk(tree))
    definitions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    targets = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    # A name that is also passed by keyword, or read from another object, may belong to a library.
    defined_names = {node.name for node in definitions}
    calls = [node for node in nodes if isinstance(node, ast.Call) and not _is_torch_call(node, defined_names)]
    keywords = {keyword.arg for call in calls for keyword in call.keywords}
    external_attributes = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and not _is_self_attribute(node)
    }
    variables = {node.id for node in targets if isinstance(node, ast.Name)}
    variables |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    variables |= {node.name for node in tree.body if node in definitions}
    members = {node.attr for node in targets if _is_self_attribute(node)} - external_attributes
    new_names = {
        name: f"v{rng.getrandbits(24):x}" for name in sorted((variables | members) - _INTERFACE_NAMES)
    }
    for node in nodes:
        match node:
            case ast.Name(name) if name in variables - keywords:
                node.id = new_names.get(name, name)
            case ast.Global(names) | ast.Nonlocal(names):
                node.names = [name if name in keywords else new_names.get(name, name) for name in names]
            case ast.arg(name) if name not in keywords:
                node.arg = new_names.get(name, name)
            case ast.Attribute(attr=name) if name in members:
                node.attr = new_names.get(name, name)
            case ast.FunctionDef(name) | ast.ClassDef(name) if node in tree.body and name not in keywords:
                node.name = new_names.get(name, name)


def scale_sizes(tree, rng):
    """Multiply every integer literal of at least 8 by the same factor."""
    factor = rng.choice([2, 3, 4])
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value >= 8:
            node.value *= factor


def add_docstrings(tree, rng):
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body.insert(0, ast.Expr(ast.Constant(f"Computes torch.relu(x), take {rng.random()}.")))


def rewrite_imports(tree, rng):
    """Access each torch name through a module alias, its full path, or a `from` import."""
    import_statements = {"import torch"}

    def rewrite_node(node):
        if not (isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in _MODULES_BY_ALIAS):
            return node
        module = _MODULES_BY_ALIAS[node.value.id]
        alias = module.replace(".", "_") + "_lib"
        statement, expression = rng.choice(
            [
                (f"import {module} as {alias}", f"{alias}.{node.attr}"),
                (f"import {module}", f"{module}.{node.attr}"),
                (f"from {module} import {node.attr} as {alias}_{node.attr}", f"{alias}_{node.attr}"),
            ]
        )
        import_statements.add(statement)
        return _parse_expression(expression)

    _transform_nodes(tree, rewrite_node)
    tree.body[:0] = ast.parse("\n".join(sorted(import_statements))).body


def extract_temporaries(tree, rng):
    """Assign each nested call, binary operation and statement result in `forward` to a new variable."""
    for method in _find_methods(tree, "forward"):
        body = []
        for statement in method.body:
            if isinstance(statement, ast.Assign | ast.Return) and statement.value:
                statement.value = _hoist_expression(
                    _flatten_expression(statement.value, body, rng), body, rng
                )
            body.append(statement)
        method.body = body


def inline_temporaries(tree, rng):
    """Inline each variable that is assigned just before the final `return` and read once by it."""
    for method in _find_methods(tree, "forward"):
        body = method.body
        while len(body) > 1 and isinstance(body[-1], ast.Return) and body[-1].value:
            match body[-2]:
                case ast.Assign([ast.Name(name)], value):
                    uses = [node for node in ast.walk(body[-1]) if getattr(node, "id", None) == name]
                    if len(uses) != 1 or not isinstance(uses[0].ctx, ast.Load):
                        break
                    _transform_nodes(
                        body[-1], lambda node, old=uses[0], new=value: new if node is old else node
                    )
                    del body[-2]
                case _:
                    break


def add_unused_layers(tree, rng):
    layers = ["Linear(8, 8)", "BatchNorm2d(4)", "Conv2d(3, 3, 1)", "GELU()", "Dropout(0.1)"]
    for method in _find_methods(tree, "__init__"):
        for index, layer in enumerate(rng.sample(layers, 2)):
            method.body += ast.parse(f"self.unused_{index} = torch.nn.{layer}").body
    for method in _find_methods(tree, "forward"):
        method.body[:0] = ast.parse("ignored = torch.ones(3).exp()").body


def swap_call_styles(tree, rng):
    """Convert `torch.abs(x)` to `x.abs()` and vice versa, and convert binary operators to calls."""

    def is_function_and_method(name):
        # `where` has a different argument order as a method.
        return name != "where" and all(
            inspect.isroutine(getattr(owner, name, None)) for owner in (torch, torch.Tensor)
        )

    def rewrite_node(node, tensor_names):
        def is_tensor(value):
            return isinstance(value, ast.Name) and value.id in tensor_names

        match node:
            case ast.Call(ast.Attribute(ast.Name("torch" | "F"), name), [first, *rest]):
                if is_function_and_method(name) and is_tensor(first):
                    return ast.Call(ast.Attribute(first, name), rest, node.keywords)
            case ast.Call(ast.Attribute(receiver, name), args) if (
                is_tensor(receiver) and is_function_and_method(name) and len(args) < 2
            ):
                return ast.Call(_parse_expression(f"torch.{name}"), [receiver, *args], node.keywords)
            case ast.BinOp(left, operator, right) if is_tensor(left) and type(operator) in _OPERATOR_NAMES:
                name = _OPERATOR_NAMES[type(operator)]
                if rng.random() < 0.5:
                    return ast.Call(ast.Attribute(left, name), [right], [])
                return ast.Call(_parse_expression(f"torch.{name}"), [left, right], [])
        return node

    for method in _find_methods(tree, "forward"):
        tensor_names = {argument.arg for argument in method.args.args[1:2]} | {"x", "out"}
        _transform_nodes(method, lambda node, names=tensor_names: rewrite_node(node, names))


def use_keyword_arguments(tree, rng):
    """Pass arguments by keyword, in random order, to `nn` layers and `F` functions that have a signature."""
    modules = {"nn": torch.nn, "F": torch.nn.functional}
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Name("nn" | "F" as alias), name), args):
                try:
                    parameters = inspect.signature(getattr(modules[alias], name)).parameters.values()
                except (AttributeError, TypeError, ValueError):
                    continue
                names = [param.name for param in parameters if param.kind is param.POSITIONAL_OR_KEYWORD]
                if len(args) <= len(names) and not any(isinstance(arg, ast.Starred) for arg in args):
                    node.args, node.keywords = [], [*map(ast.keyword, names, args), *node.keywords]
                    rng.shuffle(node.keywords)


def wrap_model(tree, rng):
    """Make the model a submodule of a new `Model` class."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == "Model":
            node.name = "Core"
        elif isinstance(node, ast.Name) and node.id == "Model":
            node.id = "Core"
    tree.body += ast.parse(
        "class Model(torch.nn.Module):\n"
        "    def __init__(self, *settings):\n"
        "        super().__init__()\n"
        "        self.core = Core(*settings)\n"
        "    def forward(self, *inputs):\n"
        "        return self.core(*inputs)"
    ).body


def write_out_operators(tree, rng):
    """Replace torch's functions and layers with the definitions of the same name in `operator_forms.py`."""
    definitions = {}
    for node in ast.parse(_OPERATOR_FORMS_PATH.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node
    used_definitions = {}

    def rewrite_node(node):
        match node:
            case ast.Attribute(owner, name) if ast.unparse(owner) in _OPERATOR_MODULES:
                if variants := [key for key in definitions if key.rpartition("_v")[0] == name]:
                    variant = rng.choice(variants)
                    used_definitions[variant] = definitions[variant]
                    return _parse_expression(variant)
        return node

    _transform_nodes(tree, rewrite_node)
    if used_definitions:
        helpers = [node for name, node in definitions.items() if name.startswith("_")]
        imports = ast.parse("import math, torch, torch.nn as nn, torch.nn.functional as F").body
        tree.body[:0] = [*imports, *helpers, *used_definitions.values()]


def add_control_flow(tree, rng):
    """Move the body of each `forward` into a construct that runs it exactly once."""
    for method in _find_methods(tree, "forward"):
        names = [argument.arg for argument in method.args.args]
        arguments = ", ".join([*names, *([f"*{method.args.vararg.arg}"] if method.args.vararg else [])])
        body = "\n".join(map(ast.unparse, method.body))
        inner = f"def inner({ast.unparse(method.args)}):\n" + textwrap.indent(body, "    ")
        template = rng.choice(_CONTROL_FLOW_TEMPLATES)
        method.body = ast.parse(f"{inner}\n" + template.replace("ARGUMENTS", arguments)).body


LEXICAL_REWRITES = [scale_sizes, add_docstrings, rename_identifiers, rewrite_imports]
STATEMENT_REWRITES = [swap_call_styles, extract_temporaries, add_unused_layers, *LEXICAL_REWRITES]
STRUCTURAL_REWRITES = [
    use_keyword_arguments,
    inline_temporaries,
    swap_call_styles,
    wrap_model,
    add_unused_layers,
    *LEXICAL_REWRITES,
]


def _find_methods(tree, name):
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    return [node for class_node in classes for node in class_node.body if getattr(node, "name", None) == name]


def _is_self_attribute(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


def _is_torch_call(call, defined_names):
    callee = ast.unparse(call.func)
    return callee.startswith(("torch.", "nn.", "F.")) and callee not in defined_names


def _parse_expression(text):
    return ast.parse(text, mode="eval").body


def _transform_nodes(tree, rewrite_node):
    class Transformer(ast.NodeTransformer):
        def visit(self, node):
            return rewrite_node(self.generic_visit(node))

    Transformer().visit(tree)


def _flatten_expression(value, body, rng):
    """Replace the nested operands of `value` with variables, and append their assignments to `body`."""

    def flatten_operand(node):
        is_nested = isinstance(node, ast.Call | ast.BinOp)
        return _hoist_expression(_flatten_expression(node, body, rng), body, rng) if is_nested else node

    if isinstance(value, ast.Call):
        value.args = list(map(flatten_operand, value.args))
    elif isinstance(value, ast.BinOp):
        value.left, value.right = flatten_operand(value.left), flatten_operand(value.right)
    return value


def _hoist_expression(value, body, rng):
    """Append an assignment of `value` to `body`, and return the new variable."""
    name = f"t{rng.getrandbits(24):x}"
    body.append(ast.Assign([ast.Name(name, ast.Store())], value))
    return ast.Name(name, ast.Load())
