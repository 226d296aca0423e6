"""Transfer of inputs and weights to the runner, and of outputs to the checker, through shared buffers.

The runner unpickles what the checker sends. In the other direction, the checker reads only raw values, whose
dtypes and shapes it takes from the reference.
"""

import io
import pickle
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ipc.grading_jobs import OutputMetadata
from ..runtime.program import TASK_MODULE_NAME
from ..tensors.pytree import describe_leaves, get_children

# The alignment of torch's CUDA allocator, on which vectorized kernels rely.
_ALIGNMENT_BYTES = 512
_MAX_DISPLAYED_LENGTH = 120


class _TensorReference(NamedTuple):
    """Stands for a tensor in a pickle. `start` and `stop` locate its storage in the buffer."""

    identity: int
    start: int
    stop: int
    device: torch.device
    dtype: torch.dtype
    storage_offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool


class ValuePacker(pickle.Pickler):
    """Pickles a value without the contents of its tensors. Strides and shared storages are preserved.

    Attributes:
        data: The pickle.
        size_bytes: The size of the buffer that the tensors need.
    """

    def __init__(self, value: object) -> None:
        super().__init__(file := io.BytesIO())
        self.size_bytes = 0
        self._tensors: list[Tensor] = []  # The references keep the identities unique.
        self._storages: dict[tuple[torch.device, int], tuple[int, Tensor]] = {}
        self.dump(value)
        self.data = file.getvalue()

    def persistent_id(self, value: Any) -> object:
        if type(value) not in (Tensor, nn.Parameter) or not _is_plain_tensor(value):
            return None  # A sparse tensor, for example, is reduced to plain tensors.
        storage = value.untyped_storage()
        if (key := (value.device, storage.data_ptr())) not in self._storages:
            storage_bytes = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
            self._storages[key] = self.size_bytes, storage_bytes
            self.size_bytes += _align_size(storage.nbytes())
        self._tensors.append(value)
        start = self._storages[key][0]
        layout = value.storage_offset(), tuple(value.shape), value.stride()
        return _TensorReference(
            id(value),
            start,
            start + storage.nbytes(),
            value.device,
            value.dtype,
            *layout,
            value.requires_grad,
        )

    def write_tensors(self, buffer: Tensor) -> None:
        for destination, source in self.iter_copies(buffer):
            destination.copy_(source)

    def iter_copies(self, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each storage's bytes in `buffer`, with the original bytes."""
        for start, storage_bytes in self._storages.values():
            yield buffer[start : start + len(storage_bytes)], storage_bytes


class ValueUnpacker(pickle.Unpickler):
    """Restores the value of a `ValuePacker`. A tensor on the buffer's device uses the buffer's memory.

    Attributes:
        value: The restored value.
    """

    def __init__(self, data: bytes, buffer: Tensor, task_module: ModuleType) -> None:
        super().__init__(io.BytesIO(data))
        self._buffer, self._task_module = buffer, task_module
        self._tensors: dict[int, Tensor] = {}
        self._storages: dict[int, Tensor] = {}
        self.value: Any = self.load()

    def find_class(self, module_name: str, name: str) -> Any:
        if module_name == TASK_MODULE_NAME:  # The runner has removed it from `sys.modules`.
            return getattr(self._task_module, name)
        return super().find_class(module_name, name)

    def persistent_load(self, reference: _TensorReference) -> Tensor:
        if reference.start not in self._storages:
            # Slicing the storage, unlike slicing the tensor, gives a storage that starts at the input.
            storage = self._buffer.untyped_storage()[reference.start : reference.stop]
            self._storages[reference.start] = self._buffer.new_empty(0).set_(storage).to(reference.device)
        if reference.identity not in self._tensors:
            tensor = torch.empty(0, dtype=reference.dtype, device=reference.device)
            storage = self._storages[reference.start].untyped_storage()
            tensor.set_(storage, reference.storage_offset, reference.shape, reference.strides)
            self._tensors[reference.identity] = tensor.requires_grad_(reference.requires_grad)
        return self._tensors[reference.identity]

    def get_storages(self) -> list[Tensor]:
        """Return the bytes of each storage that the value's tensors use."""
        return list(self._storages.values())

    def write_back_copies(self) -> None:
        """Copy the tensors that are on another device to the buffer, so that the checker sees any change."""
        for start, storage_bytes in self._storages.items():
            if storage_bytes.device != self._buffer.device:
                self._buffer[start : start + len(storage_bytes)].copy_(storage_bytes)


def describe_output(output: object, leaves: Sequence[Tensor]) -> OutputMetadata:
    """Describe `output`, whose numeric leaves are `leaves`."""
    # Keeping each leaf's order of dimensions makes its transfer a plain copy.
    orders = [sorted(range(leaf.dim()), key=leaf.stride, reverse=True) for leaf in leaves]
    return OutputMetadata(_format_structure(output, ()), describe_leaves(leaves), orders)


def find_metadata_mismatch(actual: OutputMetadata, expected: OutputMetadata, names: list[str]) -> str | None:
    """Describe the first difference in structure, dtype or shape. `names` has one entry per leaf."""
    if actual.structure != expected.structure or len(actual.leaves) != len(expected.leaves):
        return (
            f"the candidate returned {actual.structure[:_MAX_DISPLAYED_LENGTH]}, "
            f"not {expected.structure[:_MAX_DISPLAYED_LENGTH]}"
        )
    for name, actual_leaf, expected_leaf in zip(names, actual.leaves, expected.leaves, strict=True):
        if actual_leaf != expected_leaf:
            return f"{name} is {str(actual_leaf)[:_MAX_DISPLAYED_LENGTH]}, not {expected_leaf}"
    if list(map(sorted, actual.dimension_orders)) != list(map(sorted, expected.dimension_orders)):
        return "the candidate reported an invalid memory layout"
    return None


def get_output_bytes(leaves: Sequence[Tensor]) -> int:
    return sum(_align_size(leaf.numel() * leaf.element_size()) for leaf in leaves)


def view_outputs(buffer: Tensor, templates: Sequence[Tensor], metadata: OutputMetadata) -> list[Tensor]:
    """Return consecutive views of `buffer` with the dtypes and shapes of `templates`."""
    views, start = [], 0
    for template, order in zip(templates, metadata.dimension_orders, strict=True):
        byte_count = template.numel() * template.element_size()
        values = buffer[start : start + byte_count].view(template.dtype)
        values = values.view([template.size(dimension) for dimension in order])
        views.append(values.permute([order.index(dimension) for dimension in range(len(order))]))
        start += _align_size(byte_count)
    return views


def _format_structure(value: object, ancestor_ids: tuple[int, ...]) -> str:
    """Format the nesting of the leaves and any string leaves. Lists and all tuples have the same format."""
    children = get_children(value)
    if children is None or id(value) in ancestor_ids:
        if isinstance(value, Tensor):
            return "Tensor"
        return ascii(value) if isinstance(value, str) else type(value).__name__
    ancestor_ids = (*ancestor_ids, id(value))
    if isinstance(children, dict):
        items = (f"{name}: {_format_structure(child, ancestor_ids)}" for name, child in children.items())
        return "{" + ", ".join(items) + "}"
    return "(" + ", ".join(_format_structure(child, ancestor_ids) for child in children) + ")"


def _is_plain_tensor(tensor: Tensor) -> bool:
    is_special = (
        tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    )
    return tensor.layout == torch.strided and not is_special and bool(tensor.numel())


def _align_size(byte_count: int) -> int:
    return -(-byte_count // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
