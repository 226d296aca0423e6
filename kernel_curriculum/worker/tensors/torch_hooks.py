"""Context managers that intercept torch functions, ATen operators and reads of `Module.training`."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

UNINITIALIZED_ALLOCATION_OPS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)

_CallHandler = Callable[[Any, Any, dict[str, Any]], Any]


class FunctionHook(TorchFunctionMode):
    """Replaces each call of a torch function with `handler(func, args, kwargs)`."""

    def __init__(self, handler: _CallHandler) -> None:
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


class OperatorHook(TorchDispatchMode):
    """Replaces each call of an ATen operator with `handler(func, args, kwargs)`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, handler: _CallHandler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


def fill_uninitialized_memory() -> AbstractContextManager[object]:
    """Fill uninitialized tensors with NaN, or with 0 for integer dtypes.

    Otherwise, the output of a task that reads such a tensor would depend on the tasks that ran before it.
    """

    def call_and_fill(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        op_name = getattr(func, "overloadpacket", func).__name__
        if op_name in UNINITIALIZED_ALLOCATION_OPS and result.layout == torch.strided:
            result.fill_(math.nan if result.is_floating_point() or result.is_complex() else 0)
        return result

    return OperatorHook(call_and_fill)


@contextmanager
def record_training_flag_reads() -> Iterator[list[nn.Module]]:
    """Yield a list to which a module is appended whenever its `training` flag is read."""
    modules: list[nn.Module] = []

    def get_flag(module: nn.Module) -> Any:
        modules.append(module)
        return vars(module).get("training", True)

    def set_flag(module: nn.Module, training: bool) -> None:
        vars(module)["training"] = training

    nn.Module.training = property(get_flag, set_flag)  # type: ignore[assignment]
    try:
        yield modules
    finally:
        del nn.Module.training
