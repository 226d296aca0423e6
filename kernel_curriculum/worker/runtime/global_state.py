"""Detection of changes to the global state of a worker process.

Changes are never reverted: a worker that a task may have changed is replaced. There are two checks. The
static check searches the program for anything that can modify global state. The runtime check compares that
state with a snapshot, to detect modifications through aliases.
"""

import ast
import builtins
import math
import operator
import random
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ...tasks.syntax import SLOW_IMPORT_PACKAGES, parse_program

_SAFE_PACKAGES = {
    *("torch", "numpy", "einops", *SLOW_IMPORT_PACKAGES),
    *("__future__", "abc", "collections", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("math", "numbers", "operator", "random", "string", "typing", "typing_extensions"),
}
_UNSAFE_NAME_PATTERN = re.compile(
    r"setattr|delattr|exec|eval|open|globals|vars|__import__|__builtins__|__enter__|__code__|__(kw)?defaults__"
    r"|__globals__|backends|library|ops|_C|_dynamo|_inductor|os|sys|distributed|multiprocessing|cpp_extension"
    r"|_?(set|enable|disable)_\w+|use_deterministic\w+|seterr\w*|register_module_\w+_hook|save|swap_tensors"
)
_TENSOR_ATTRIBUTES = {"data", "grad", "requires_grad"}
_INTERPRETER_CACHE_NAMES = {
    "__slotnames__",
    "__annotations__",
    "__annotations_cache__",
    "__warningregistry__",
}
_MISSING = object()


@lru_cache(maxsize=1)
def may_modify_global_state(code: str) -> bool:
    """Return whether `code` has an import, a name or an assignment that can modify global state."""
    imported_names: set[str] = set()
    mutated_names: set[str] = set()
    for node in ast.walk(parse_program(code)):
        names: list[str] = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *member_names = f"{prefix}{alias.name}".split(".")
                if package not in _SAFE_PACKAGES:
                    return True
                names += member_names
                imported_names.add(alias.asname or alias.name.partition(".")[0])
        elif isinstance(node, ast.Name):
            names = [node.id]
        elif isinstance(node, ast.Attribute) and node.attr != "eval":
            names = [node.attr]
        if any(map(_UNSAFE_NAME_PATTERN.fullmatch, names)):
            return True
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            root = node.value
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            is_self = isinstance(root, ast.Name) and root.id == "self"
            if isinstance(node, ast.Attribute) and not is_self and node.attr not in _TENSOR_ATTRIBUTES:
                return True
            if isinstance(root, ast.Name):
                mutated_names.add(root.id)
    return bool(imported_names & mutated_names)


class NamespaceSnapshot:
    """The attributes of some modules and classes at the time of construction."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._namespaces = [(owner, vars(owner), dict(vars(owner))) for owner in owners]

    def iter_changes(self) -> Iterator[tuple[Any, str, object]]:
        """Yield `(owner, name, original value or None)` for each added, replaced or removed attribute."""
        for owner, current, original in self._namespaces:
            if len(current) == len(original) and all(map(operator.is_, current.values(), original.values())):
                continue
            for name in current.keys() | original.keys():
                # Importing a submodule adds an attribute to its package, which is harmless.
                if name not in original and (
                    isinstance(current[name], ModuleType) or name in _INTERPRETER_CACHE_NAMES
                ):
                    original[name] = current[name]
                elif current.get(name, _MISSING) is not original.get(name, _MISSING):
                    yield owner, name, original.get(name)


class GlobalStateSnapshot:
    """The settings, functions and methods that tasks share, at the time of construction."""

    def __init__(self) -> None:
        modules = (builtins, math, random, np, np.random, torch, torch.cuda, torch.fft, torch.linalg)
        layer_classes = (value for value in vars(nn).values() if isinstance(value, type))
        base_classes = {base for layer_class in layer_classes for base in layer_class.__mro__}
        self._namespaces = NamespaceSnapshot(
            (*modules, torch.special, nn, nn.functional, nn.init, torch.Tensor, *base_classes)
        )
        self._settings = _get_settings()

    def has_changed(self) -> bool:
        return any(self._namespaces.iter_changes()) or _get_settings() != self._settings


def _get_settings() -> tuple[object, ...]:
    cudnn = torch.backends.cudnn
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.is_autocast_enabled("cpu"),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        torch.backends.cuda.matmul.fp32_precision,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        sum(not thread.daemon for thread in threading.enumerate()),
        sys.getrecursionlimit(),
    )
