"""Rewrites a KernelBook program to the standard form, in which `Model(*get_init_inputs())` builds the model.

A KernelBook program uses any class name, returns `[args, kwargs]` from `get_init_inputs()`, and may import
mocks from ParityBench, which is not an installable package. The source text is edited and never run.
"""

import ast
import keyword
import re

from ..tasks.syntax import parse_program

_INIT_INPUTS_PATTERN = re.compile(r"^def get_init_inputs\(\):.*\n(?:[ \t].*\n|\n)*", re.MULTILINE)
_HELPER_IMPORT_PATTERN = re.compile(r"^from _paritybench_helpers import ([\w, ]+)\n", re.MULTILINE)
# `super(self.__class__, self)` recurses infinitely as soon as the class has a subclass.
_DYNAMIC_SUPER_PATTERN = re.compile(r"\bsuper\(\s*(?:self\.__class__|type\(self\))\s*,\s*self\s*\)")

# The next two constants are copied into converted programs. Editing them, even a name or a docstring,
# changes those programs' hashes, so existing recipes and verification records would no longer match.
_HELPER_DEFINITIONS = {
    "_mock_config": '''\
class _mock_config(dict):
    """Settings that read as keys or as attributes."""

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]
''',
    "_mock_layer": '''\
def _mock_layer(in_features=None, out_features=None, *unused, **options):
    """Stands in for a layer that the caller was meant to supply."""
    from torch import nn

    sized = in_features and out_features
    return nn.Linear(in_features, out_features, **options) if sized else nn.ReLU()
''',
}
# Used when the result of `get_init_inputs` cannot be determined statically.
_UNPACKING_CONSTRUCTOR = """\
    def __init__(self, *given):
        paired = len(given) == 2 and isinstance(given[0], (list, tuple)) and isinstance(given[1], dict)
        args, kwargs = given if paired else (given, {})
        super().__init__(*args, **kwargs)"""


def convert_to_standard_form(code: str, entry_point: str) -> str:
    """Return `code` with a class `Model` that takes positional init inputs.

    Args:
        code: The program. It is returned unchanged if it is already in the standard form.
        entry_point: The name of the program's model class. If it is no identifier, nothing is converted.
    """
    if not _is_identifier(entry_point):
        return code
    if entry_point == "Model" and _parse_init_arguments(code + "\n") is None:
        return code
    code = _DYNAMIC_SUPER_PATTERN.sub("super()", code.replace("\r\n", "\n").rstrip() + "\n")
    code = _HELPER_IMPORT_PATTERN.sub(_inline_helpers, code)
    if re.search(r"\bModel\b", code):
        unused_name = "OriginalModel"
        while unused_name in code:
            unused_name += "_"
        code = _rename_model(code, unused_name)
        entry_point = unused_name if entry_point == "Model" else entry_point
    init_arguments = _parse_init_arguments(code)
    if init_arguments is None:
        may_return_kwargs = any(re.search(r"\{|dict", text) for text in _INIT_INPUTS_PATTERN.findall(code))
        class_body = _UNPACKING_CONSTRUCTOR if may_return_kwargs else "    pass"
        return f"{code}\n\nclass Model({entry_point}):\n{class_body}\n"
    definition, args, kwargs = init_arguments
    remaining_code = code[: definition.start()] + code[definition.end() :]
    return f"{remaining_code.rstrip()}\n\n\n{_format_standard_interface(entry_point, args, kwargs)}"


def _rename_model(code: str, new_name: str) -> str:
    """Rename the class or variable `Model`. Strings, comments and attributes are left unchanged."""
    try:
        nodes = ast.walk(parse_program(code))
    except SyntaxError:
        return code
    positions = []
    for node in nodes:
        match node:
            case ast.Name(id="Model") | ast.ClassDef(name="Model"):
                positions.append((node.lineno - 1, node.col_offset))
    lines = code.encode().splitlines(keepends=True)
    for line_index, offset in sorted(positions, reverse=True):
        line = lines[line_index]
        lines[line_index] = line[:offset] + line[offset:].replace(b"Model", new_name.encode(), 1)
    return b"".join(lines).decode()


def _parse_init_arguments(code: str) -> tuple[re.Match[str], list[ast.expr], dict[str, ast.expr]] | None:
    """Return the definition, args and kwargs of a `get_init_inputs` that only returns `[[...], {...}]`."""
    definitions = list(_INIT_INPUTS_PATTERN.finditer(code))
    try:
        statements = parse_program(definitions[-1][0]).body if definitions else []
    except SyntaxError:
        return None
    match statements:
        case [ast.FunctionDef(body=[ast.Return(ast.List(elements) | ast.Tuple(elements))])]:
            match elements:
                case [ast.List(args) | ast.Tuple(args), ast.Dict(keys, values)]:
                    names = [key.value if isinstance(key, ast.Constant) else None for key in keys]
                    if all(map(_is_identifier, names)) and not any(type(arg) is ast.Starred for arg in args):
                        return definitions[-1], args, dict(zip(map(str, names), values, strict=True))
    return None


def _format_standard_interface(entry_point: str, args: list[ast.expr], kwargs: dict[str, ast.expr]) -> str:
    """Return the code of a `Model` subclass of `entry_point` and of its `get_init_inputs`."""
    body = "pass"
    if kwargs:
        positional_names = [f"_arg{index}" for index in range(len(args))]
        parameters = ", ".join(["self", *positional_names, *kwargs])
        super_arguments = ", ".join([*positional_names, *(f"{name}={name}" for name in kwargs)])
        body = f"def __init__({parameters}):\n        super().__init__({super_arguments})"
    values = ", ".join(map(ast.unparse, [*args, *kwargs.values()]))
    return f"class Model({entry_point}):\n    {body}\n\n\ndef get_init_inputs():\n    return [{values}]\n"


def _inline_helpers(import_match: re.Match[str]) -> str:
    """Replace a ParityBench import with definitions of the helpers that the program uses.

    An unsupported helper remains an import, so `verify` reports the task as skipped.
    """
    imported_names = [name.strip() for name in import_match[1].split(",")]
    used_names = [name for name in imported_names if name in import_match.string[import_match.end() :]]
    unsupported = [name for name in used_names if name not in _HELPER_DEFINITIONS]
    remaining_import = f"from _paritybench_helpers import {', '.join(unsupported)}\n" if unsupported else ""
    definitions = (f"{_HELPER_DEFINITIONS[name]}\n\n" for name in used_names if name in _HELPER_DEFINITIONS)
    return remaining_import + "".join(definitions)


def _is_identifier(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier() and not keyword.iskeyword(value)
