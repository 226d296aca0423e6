"""Gives a candidate the reference's weights, although it may rename, transpose, scale or cast them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from ..mutation.call_graph import CallId, CallInterceptor

# A sample is recognized by this many of its first values. Fewer could fit a line by chance.
_MIN_FITTED_COUNT, _MAX_FITTED_COUNT = 8, 64
_MIN_CORRELATION = 0.9999
_SAMPLER_NAME_PARTS = ("rand", "uniform", "normal")


class WeightChange(NamedTuple):
    """One of the reference's weights, before and after a perturbation."""

    name: str
    initial: Tensor
    perturbed: Tensor


class DeliveredWeights(NamedTuple):
    """The weights to copy by name, and the changes to make during construction."""

    by_name: dict[str, Tensor]
    changes: list[WeightChange]


def share_noise(changes: Iterable[WeightChange]) -> None:
    """Give weights with equal initial values equal perturbed values, since only names tell them apart."""
    distinct_changes: dict[tuple[object, ...], list[WeightChange]] = defaultdict(list)
    for change in changes:
        initial = change.initial.flatten()
        similar_changes = distinct_changes[len(initial), initial.dtype, *initial[:4].tolist()]
        for other in similar_changes:
            if torch.equal(other.initial.flatten(), initial):
                change.perturbed.copy_(other.perturbed.reshape(change.perturbed.shape))
                break
        else:
            similar_changes.append(change)


class WeightSubstituter(CallInterceptor):
    """Replaces a weight's initial values as soon as a constructor creates them.

    Whatever the constructor then derives from the weight is derived from its perturbed values.

    Args:
        changes: The reference's perturbed weights.
        replace_all_constants: Replace constants such as zeros in every tensor, and not only in parameters
            and running statistics. Other tensors may be weights that are about to be folded, or scratch data.

    Attributes:
        unmatched_names: The names of the weights whose initial values have not been found.
    """

    def __init__(self, changes: list[WeightChange], replace_all_constants: bool) -> None:
        super().__init__()
        self._changes_by_size: dict[int, list[WeightChange]] = defaultdict(list)
        for name, initial, perturbed in changes:  # The first call's inputs overwrite the originals.
            self._changes_by_size[initial.numel()].append(
                WeightChange(name, initial.flatten().clone(), perturbed.flatten().clone())
            )
        self.unmatched_names = dict.fromkeys(change.name for change in changes)
        self._replace_all_constants = replace_all_constants
        self._weights: list[Tensor] = []

    @contextmanager
    def intercept_construction(self) -> Iterator[None]:
        def register_weight(module: nn.Module, name: str, weight: Tensor | None) -> None:
            if isinstance(weight, nn.Parameter) or (weight is not None and "running_" in name):
                self._weights.append(weight)
                with torch._C.DisableTorchFunction():
                    self._substitute_values(weight, is_sample=False)

        with ExitStack() as stack:
            stack.enter_context(register_module_parameter_registration_hook(register_weight))
            stack.enter_context(register_module_buffer_registration_hook(register_weight))
            stack.enter_context(self)
            yield

    @contextmanager
    def intercept_lazy_initialization(self, model: nn.Module) -> Iterator[None]:
        """Replace the values with which the first forward pass initializes the lazy weights of `model`."""
        self._replace_all_constants = False
        self._weights = [*filter(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))]
        with self:
            yield

    def handle_call(self, call_id: CallId, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            self._substitute_values(
                result, any(part in call_id.function_name for part in _SAMPLER_NAME_PARTS)
            )
        return result

    def _substitute_values(self, tensor: Tensor, is_sample: bool) -> None:
        if not (_is_dense_float(tensor) and all(tensor.stride())) or (
            tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            return
        new_values = None
        for change in self._changes_by_size.get(tensor.numel(), ()):
            if (values := self._find_new_values(tensor.data, change, is_sample)) is not None:
                new_values = values
                self.unmatched_names.pop(change.name, None)
        if new_values is not None:
            tensor.data.copy_(new_values.view(tensor.shape))

    def _find_new_values(self, tensor: Tensor, change: WeightChange, is_sample: bool) -> Tensor | None:
        """Return the values that replace those of `tensor`, or None if it does not stand for this weight."""
        prefix, initial_prefix = (
            each.flatten()[:_MAX_FITTED_COUNT].cpu() for each in (tensor, change.initial)
        )
        if torch.equal(prefix, initial_prefix.to(prefix.dtype)):
            is_constant = bool((initial_prefix == initial_prefix[0]).all())
            if is_constant and not (self._replace_all_constants or self._is_weight(tensor)):
                return None
            return change.perturbed if torch.equal(tensor.flatten(), change.initial.to(tensor)) else None
        if is_sample and len(prefix) >= _MIN_FITTED_COUNT:
            # The constructor may scale and shift a sample in one step, where the reference takes several.
            pair = torch.stack([prefix.double(), initial_prefix.double()])
            if torch.corrcoef(pair)[0, 1] > _MIN_CORRELATION:
                slope = float(pair[0].std() / pair[1].std())
                return tensor.flatten() + slope * (change.perturbed - change.initial).to(tensor)
        return None

    def _is_weight(self, tensor: Tensor) -> bool:
        return any(
            _is_dense_float(weight) and weight.data_ptr() == tensor.data_ptr() for weight in self._weights
        )


def copy_weights_by_name(model: nn.Module, weights: dict[str, Tensor]) -> bool:
    """Copy `weights` to those of `model` with the same name and shape, and return whether any changed."""
    own_weights = model.state_dict(keep_vars=True)
    weights_to_copy = {
        name: weight
        for name, weight in weights.items()
        if _has_same_shape(own_weights.get(name), weight)
        and (not _has_same_values(own_weights[name], weight))
    }
    # A weight that cannot be overwritten, such as an expanded one, is left to the other deliveries.
    with suppress(RuntimeError):
        if weights_to_copy:
            model.load_state_dict(weights_to_copy, strict=False)
    return bool(weights_to_copy)


def find_unmatched_names(model: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Return the `weights` for which `model` has no tensor with that name and shape, or those values."""
    own_weights = model.state_dict(keep_vars=True)
    values = [value for module in model.modules() for value in vars(module).values()]
    tensors = [each for value in values if isinstance(value, Tensor | dict) for each in _list_tensors(value)]
    return [
        name
        for name, weight in weights.items()
        if _is_dense_float(weight)
        and not _has_same_shape(own_weights.get(name), weight)
        and not any(_is_permutation(tensor, weight) for tensor in tensors)
    ]


def _list_tensors(value: Tensor | dict[Any, Any]) -> list[Tensor]:
    values = value.values() if isinstance(value, dict) else [value]
    return [each for each in values if isinstance(each, Tensor) and _is_dense_float(each)]


def _is_dense_float(tensor: Tensor) -> bool:
    has_values = not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    return has_values and tensor.layout == torch.strided and tensor.is_floating_point()


def _has_same_shape(own_weight: object, weight: Tensor) -> bool:
    return isinstance(own_weight, Tensor) and (
        nn.parameter.is_lazy(own_weight) or own_weight.shape == weight.shape
    )


def _has_same_values(own_weight: Tensor, weight: Tensor) -> bool:
    is_comparable = (
        not nn.parameter.is_lazy(own_weight) and own_weight.layout == weight.layout == torch.strided
    )
    return is_comparable and torch.equal(own_weight, weight.to(own_weight))


def _is_permutation(tensor: Tensor, weight: Tensor) -> bool:
    """Return whether the tensors appear to have the same values in any order, after a cast."""
    if tensor.numel() != weight.numel() or not weight.numel():
        return False
    return torch.equal(torch.stack(tensor.aminmax()), torch.stack(weight.aminmax()).to(tensor))
