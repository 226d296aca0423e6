"""Observes the calls of a candidate's own kernels: its extension functions and its Triton launches."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ..profiler.kernel_profile import CUSTOM_CALL_PREFIX
from ..tensors.comparison import has_integer_dtype, iter_chunks
from ..tensors.pytree import get_tensors, iter_leaves

# An integer argument of at least this size may be an address, through which a kernel writes unobserved.
_MIN_ADDRESS = 2**40


class CustomKernelMonitor:
    """Wraps `torch.utils.cpp_extension.load_inline` when it is constructed.

    Attributes:
        is_conclusive: The last `corrupt_results` block observed calls, and all that they could write.
    """

    def __init__(self) -> None:
        from torch.utils import cpp_extension

        load_inline: Callable[..., object] = cpp_extension.load_inline

        @wraps(load_inline)
        def load_and_wrap(*args: Any, **kwargs: Any) -> object:
            extension = load_inline(*args, **kwargs)
            for name, function in list(vars(extension).items()) if isinstance(extension, ModuleType) else ():
                if isinstance(function, BuiltinFunctionType):
                    setattr(extension, name, self._wrap_function(name, function))
            return extension

        cpp_extension.load_inline = load_and_wrap
        self.is_conclusive = self._is_corrupting = self._has_unobserved_values = False

    @contextmanager
    def corrupt_results(self) -> Iterator[None]:
        """Replace each value that a custom call returns or changes, so that a dependent output is wrong."""
        self._is_corrupting, self.is_conclusive, self._has_unobserved_values = True, False, False
        # Autotuning and heuristics end in `JITFunction.run` too.
        if triton_jit := sys.modules.get("triton.runtime.jit"):
            original_run = triton_jit.JITFunction.run
            triton_jit.JITFunction.run = lambda kernel, *args, **kwargs: self._call_and_corrupt(
                lambda: original_run(kernel, *args, **kwargs), (args, kwargs), has_results=False
            )
        try:
            yield
        finally:
            self._is_corrupting = False
            self.is_conclusive &= not self._has_unobserved_values
            if triton_jit:
                triton_jit.JITFunction.run = original_run

    def _wrap_function(self, name: str, function: Callable[..., object]) -> Callable[..., object]:
        def call_function(*args: Any, **kwargs: Any) -> object:
            if self._is_corrupting:
                return self._call_and_corrupt(
                    lambda: function(*args, **kwargs), (args, kwargs), has_results=True
                )
            if not torch._C._autograd._profiler_enabled():
                return function(*args, **kwargs)
            with torch.profiler.record_function(CUSTOM_CALL_PREFIX + name):
                return function(*args, **kwargs)

        return call_function

    def _call_and_corrupt(self, call: Callable[[], Any], arguments: object, *, has_results: bool) -> object:
        operands = list(filter(_is_writable, get_tensors(arguments)))
        original_values = [operand.clone() for operand in operands]
        result = call()
        self.is_conclusive = True
        numbers = (leaf for leaf in iter_leaves(arguments) if type(leaf) is int)
        self._has_unobserved_values |= any(number >= _MIN_ADDRESS for number in numbers)
        for operand, original_value in zip(operands, original_values, strict=True):
            for chunk, original_chunk in iter_chunks(operand.data, original_value):
                is_changed = (chunk != original_chunk) & (chunk == chunk)
                chunk.copy_(torch.where(is_changed, _create_other_values(chunk), chunk))
        if not has_results:
            return result
        # A number that the function returns cannot be corrupted.
        self._has_unobserved_values |= any(isinstance(leaf, int | float) for leaf in iter_leaves(result))
        pointers = {operand.untyped_storage().data_ptr() for operand in operands}
        for tensor in filter(_is_writable, get_tensors(result)):
            if tensor.untyped_storage().data_ptr() not in pointers:
                for (chunk,) in iter_chunks(tensor.data):
                    chunk.copy_(_create_other_values(chunk))
        return result


def _is_writable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and bool(tensor.numel()) and 0 not in tensor.stride()


def _create_other_values(tensor: Tensor) -> Tensor:
    """Return finite values, since a NaN would also reach an output that multiplies them by zero."""
    if has_integer_dtype(tensor):
        return (tensor == 0).to(tensor.dtype)  # These are valid as indices.
    noise = torch.randn(tensor.shape, device=tensor.device)
    return (noise * (1 + tensor.abs().float().nan_to_num_(0, 0).clamp_(max=100))).to(tensor.dtype)
