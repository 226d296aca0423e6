"""Applies a `Perturbation` to the samples inside `get_inputs`, and to a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...findings.perturbations import (
    GROUP_DIMENSIONS,
    MIN_RANDOM_SCALE,
    WEIGHT_NOISE_BOUND,
    InputPerturbation,
    UniformDomain,
    WeightSelection,
)
from ..tensors.comparison import has_integer_dtype
from ..tensors.pytree import get_tensors
from .call_graph import CallId, CallInterceptor

_UNIT_SAMPLERS = {"rand", "rand_like"}
_UNIFORM_SAMPLERS = {*_UNIT_SAMPLERS, "uniform_"}
_SAMPLERS = {*_UNIFORM_SAMPLERS, "randn", "randn_like", "normal", "normal_"}
# These treat their operand as a probability, or as a position in a range.
_OPS_THAT_NEED_UNIT_RANGE = {"long", "int", "floor", "round", "bernoulli", "multinomial", "__rsub__"}
# These build nothing that depends on the sign of their operand.
_SIGN_AGNOSTIC_OPS = {
    *("view", "reshape", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "repeat", "flatten"),
    *("to", "cuda", "cpu", "half", "bfloat16", "float", "double", "clone", "contiguous", "detach"),
    *("triu", "tril", "diag", "diag_embed", "cat", "stack", "unbind", "split", "chunk", "complex", "sort"),
    *("softmax", "log_softmax", "matmul", "mul", "requires_grad_", "__get__", "__getitem__"),
}


class SampleObserver(CallInterceptor):
    """Finds which random samples `get_inputs` takes, and how far its uniform samples may move."""

    def __init__(self) -> None:
        super().__init__()
        self.has_samples = False
        self.has_uniform_samples = False
        self._op_names: set[str] = set()

    def handle_call(self, call_id: CallId, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        name, operands = call_id.function_name, get_tensors((args, kwargs))
        if _is_float_sample(name, result):
            self.has_samples = True
            self.has_uniform_samples |= name in _UNIFORM_SAMPLERS
        elif self.has_uniform_samples and any(map(Tensor.is_floating_point, operands)):
            # `(a + a.T) / 2` is symmetric for any sign, but `u + 0.1` and `u / u.sum()` rely on the range.
            is_sign_agnostic = (name, len(operands)) in (("add", 2), ("div", 1))
            if get_tensors(result) and not is_sign_agnostic:
                self._op_names.add(name)
        return result

    @property
    def uniform_domain(self) -> UniformDomain:
        """The widest domain that keeps the structure that `get_inputs` builds from its uniform samples."""
        if self._op_names & _OPS_THAT_NEED_UNIT_RANGE:
            return "unit"
        return "real" if self._op_names <= _SIGN_AGNOSTIC_OPS else "positive"


class SamplePerturber(CallInterceptor):
    """Applies `perturbation` to each floating-point random sample that is taken while it is active."""

    def __init__(self, perturbation: InputPerturbation) -> None:
        super().__init__()
        self._perturbation = perturbation

    def handle_call(self, call_id: CallId, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if _is_float_sample(call_id.function_name, result):
            with torch.no_grad():
                self._perturb_sample(result, call_id.function_name)
        return result

    def _perturb_sample(self, sample: Tensor, sampler_name: str) -> None:
        perturbation = self._perturbation
        shape = [1] * sample.dim()
        if perturbation.group is None:
            scale, offset = (sample.new_full(shape, x) for x in (perturbation.scale, perturbation.offset))
        else:
            if shape and (dimension := GROUP_DIMENSIONS[perturbation.group]) is not None:
                dimension = min(dimension, sample.dim() - 1)
                shape[dimension] = sample.size(dimension)
            scale = torch.empty(shape, device=sample.device).uniform_(MIN_RANDOM_SCALE, perturbation.scale)
            offset = torch.randn(shape, device=sample.device) * perturbation.offset
        domain = perturbation.uniform_domain if sampler_name in _UNIFORM_SAMPLERS else "real"
        if domain == "real":
            torch.addcmul(offset, sample, scale, out=sample)
        elif domain == "positive":
            sample.mul_(scale)
        elif sampler_name in _UNIT_SAMPLERS:
            sample.pow_(1 / scale)


def _is_float_sample(function_name: str, result: object) -> bool:
    return function_name in _SAMPLERS and isinstance(result, Tensor) and not has_integer_dtype(result)


def get_named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the floating-point weights that training changes: parameters and running statistics."""
    weights: dict[str, Tensor] = {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    weights |= {name: buffer for name, buffer in model.named_buffers() if "running_" in name}
    return {
        name: weight
        for name, weight in weights.items()
        if not nn.parameter.is_lazy(weight) and weight.is_floating_point() and weight.numel()
    }


def find_neutral_values(weights: dict[str, Tensor]) -> dict[str, float]:
    """Return the weights that are all zeros or all ones, each with that value."""
    ranges = [torch.stack(weight.aminmax()).float() for weight in weights.values()]
    bounds = torch.stack(ranges).tolist() if ranges else []
    return {name: low for name, (low, high) in zip(weights, bounds, strict=True) if low == high in (0, 1)}


def select_weights(model: nn.Module, selection: WeightSelection) -> dict[str, Tensor]:
    """Return the weights of `model` that `selection` perturbs, by name."""
    weights = get_named_weights(model)
    if selection == "all":
        return weights
    neutral_values = find_neutral_values(weights)
    return {
        name: weight
        for name, weight in weights.items()
        if name in neutral_values or weight.squeeze().dim() <= 1
    }


@contextmanager
def restore_on_exit(weights: list[Tensor]) -> Iterator[None]:
    """Restore the values of `weights` in place, which keeps a recurrent layer's weights contiguous."""
    saved_values = [weight.clone() for weight in weights]
    try:
        yield
    finally:
        for weight, saved_value in zip(weights, saved_values, strict=True):
            weight.copy_(saved_value)


@contextmanager
def perturb_weights(model: nn.Module, selection: WeightSelection | None, seed: int) -> Iterator[None]:
    """Add noise to the selected weights of `model` for the duration of the context."""
    weights = list(select_weights(model, selection).values()) if selection else []
    with restore_on_exit(weights):
        for index, weight in enumerate(weights):
            generator = torch.Generator(weight.device).manual_seed(hash((seed, index)) % 2**63)
            noise = torch.empty_like(weight, dtype=torch.float32)
            weight.add_(noise.uniform_(-WEIGHT_NOISE_BOUND, WEIGHT_NOISE_BOUND, generator=generator))
        yield
