"""Static analysis of a program's source code. Nothing in this module executes the program."""

import ast
import hashlib
import re
import threading
import warnings

from .task import hash_code

SLOW_IMPORT_PACKAGES = frozenset(
    {"diffusers", "peft", "scipy", "sklearn", "timm", "torchvision", "transformers"}
)
_IMPORT_PATTERN = re.compile(r"^[ \t]*(?:import|from)[ \t]+(\w+)", re.MULTILINE)
# `catch_warnings` is not thread-safe, and neither is `ast.parse` before Python 3.11.8.
_PARSE_LOCK = threading.Lock()


def find_slow_imports(code: str) -> frozenset[str]:
    """Return the packages that `code` imports and that take seconds to load."""
    return SLOW_IMPORT_PACKAGES.intersection(_IMPORT_PATTERN.findall(code))


def parse_program(code: str) -> ast.Module:
    """Parse `code`, and raise `SyntaxError` for any failure, including null bytes and excessive nesting."""
    try:
        with _PARSE_LOCK, warnings.catch_warnings(action="ignore"):
            return ast.parse(code.removeprefix("\ufeff"), "<task>")
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "too deeply nested") from None


def hash_syntax(code: str) -> str:
    """Return the SHA-256 of the syntax tree without comments and docstrings, which identifies duplicates.

    Empty AST fields are omitted, so the hash does not change when a Python version adds a field.
    Code that does not parse is hashed as text.
    """
    try:
        stack: list[object] = [parse_program(code)]
    except SyntaxError:
        return hash_code(code)
    tokens = []
    while stack:
        node = stack.pop()
        if type(node) is ast.Constant:
            tokens.append(ascii(hex(node.value) if type(node.value) is int else [node.value]))
        elif isinstance(node, ast.AST):
            tokens.append(type(node).__name__)
            for field in node._fields:
                if value := getattr(node, field, None):
                    tokens.append(field)
                    stack.append(value)
        elif isinstance(node, list):
            items = [item for item in node if not _is_noop(item)]
            tokens.append(f"[{len(items)}")
            stack += items
        else:
            tokens.append(ascii(node))
    return hashlib.sha256(" ".join(tokens).encode()).hexdigest()


def _is_noop(node: object) -> bool:
    return type(node) is ast.Pass or (type(node) is ast.Expr and type(node.value) is ast.Constant)
