"""Counting of the operators, FLOPs and memory of a forward pass."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .pytree import get_tensors
from .torch_hooks import UNINITIALIZED_ALLOCATION_OPS, FunctionHook, OperatorHook

_UNCOUNTED_OPS = {*UNINITIALIZED_ALLOCATION_OPS, "lift_fresh", "detach_", "_local_scalar_dense"}
_RECURRENT_FUNCTIONS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}

_Output = TypeVar("_Output")


class OpLimitExceeded(BaseException):
    """The forward pass called more operators than the tracer's `max_op_count`."""


class OpTracer:
    """Counts the operators that run inside `record_ops`.

    The FLOPs of matrix products, convolutions and attention come from torch's FLOP counter. A recurrent layer
    counts as its matrix products. Any other operator counts one FLOP per element of its largest operand.

    Attributes:
        call_counts: The number of calls of each operator that computes something, which excludes views.
        op_names: The names of all operators that ran.
        flops: The total FLOPs of the calls in `call_counts`.
        peak_bytes: The peak total size of the live tensors that were created on the meta device.
    """

    def __init__(self, max_op_count: float = math.inf) -> None:
        self.call_counts: Counter[str] = Counter()
        self.op_names: set[str] = set()
        self.flops = 0
        self.peak_bytes = 0
        self._live_bytes = 0
        self._remaining_op_count = max_op_count
        self._is_in_recurrent_layer = False

    def trace_call(self, forward: Callable[[], _Output]) -> _Output:
        """Call `forward` and count its operators. If tracing fails (`flex_attention`), rerun untraced."""
        try:
            with self.record_ops():
                return forward()
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:
            self.call_counts, self.flops = Counter(), 0
        return forward()

    @contextmanager
    def record_ops(self) -> Iterator[None]:
        with FunctionHook(self._handle_function), OperatorHook(self._handle_operator):
            yield

    def _handle_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Count a recurrent layer as one operator, because each device decomposes it differently."""
        if func not in _RECURRENT_FUNCTIONS:
            return func(*args, **kwargs)
        self._is_in_recurrent_layer = True
        try:
            result = _infer_recurrent_outputs(func, *args) if args[0].is_meta else func(*args, **kwargs)
        finally:
            self._is_in_recurrent_layer = False
        weights = next(arg for arg in args[2:] if isinstance(arg, list) and arg[0].dim() == 2)
        matrix_element_count = sum(weight.numel() for weight in weights if weight.dim() == 2)
        self._count_call(func.__name__, 2 * math.prod(args[0].shape[:-1]) * matrix_element_count)
        return result

    def _handle_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._remaining_op_count -= 1
        if self._remaining_op_count < 0:
            raise OpLimitExceeded
        result = func(*args, **kwargs)
        packet = getattr(func, "overloadpacket", func)
        self.op_names.add(packet.__name__)
        if not getattr(func, "is_view", False) and packet.__name__ != "_unsafe_view":
            self._track_allocations(get_tensors(result), get_tensors(args))
            if packet.__name__ not in _UNCOUNTED_OPS and not self._is_in_recurrent_layer:
                self._count_call(packet.__name__, _count_flops(packet, args, kwargs, result))
        return result

    def _count_call(self, op_name: str, flops: int) -> None:
        self.call_counts[op_name] += 1
        self.flops += flops

    def _track_allocations(self, results: list[Tensor], operands: list[Tensor]) -> None:
        for tensor in results:
            if (
                tensor.is_meta
                and tensor.layout == torch.strided
                and all(tensor is not operand for operand in operands)
            ):
                storage = tensor.untyped_storage()
                self._add_live_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_live_bytes, -storage.nbytes())

    def _add_live_bytes(self, byte_count: int) -> None:
        self._live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _count_flops(packet: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if packet is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
        packet = torch.ops.aten._scaled_dot_product_flash_attention
    if formula := flop_registry.get(packet):
        # A formula raises for shapes that it does not support.
        with suppress(AssertionError, ValueError):
            return int(formula(*args, **kwargs, out_val=result))
    return max((tensor.numel() for tensor in get_tensors((args, result))), default=0)


def _infer_recurrent_outputs(func: Any, sequence: Tensor, *args: Any) -> Any:
    """Infer a recurrent layer's meta outputs from one time step, since torch runs each step in Python."""
    time_dim = int(args[-1])  # The last argument is `batch_first`.
    if sequence.dim() != 3:
        return func(sequence, *args)
    output, *states = func(sequence.narrow(time_dim, 0, 1), *args)
    return output.new_empty(*sequence.shape[:2], output.size(2)), *states
