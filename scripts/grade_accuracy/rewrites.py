"""Correct rewrites of any model. This module imports only torch, because it is pasted into candidates.

Each function takes a task's `Model` and returns a `ModelNew`.
"""

import contextlib
import math

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def run_forward_in(model_class, create_context):
    class ModelNew(model_class):
        def forward(self, *inputs):
            with create_context():
                return super().forward(*inputs)

    return ModelNew


def use_true_float32(model_class):
    """Avoid cuDNN's TF32. On a CPU, this replaces oneDNN by torch's own kernels."""

    @contextlib.contextmanager
    def disable_fast_kernels():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
            yield
            torch.backends.mkldnn.enabled = was_enabled

    return run_forward_in(model_class, disable_fast_kernels)


def accumulate_in_float64(model_class):
    """Compute each operator in float64, and round its result."""

    def cast_tensors(value, source, target):
        return tree_map_only(torch.Tensor, lambda x: x.to(target) if x.dtype == source else x, value)

    class Float64Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            if func.is_view or func._schema.is_mutable or is_random or "dtype" in (kwargs or {}):
                return func(*args, **kwargs or {})
            wide_args, wide_kwargs = cast_tensors((args, kwargs or {}), torch.float32, torch.float64)
            if not any(getattr(arg, "dtype", None) == torch.float32 for arg in args):
                return func(*args, **kwargs or {})
            return cast_tensors(func(*wide_args, **wide_kwargs), torch.float64, torch.float32)

    return run_forward_in(model_class, Float64Mode)


def reassociate_sums(model_class):
    """Reverse the order of the terms in reductions, products and convolutions."""
    # The summed dimension of the first and of the second operand.
    summed_dimensions = {"linear": (-1, -1), "matmul": (-1, -2), "mm": (-1, -2), "bmm": (-1, -2)}
    summed_dimensions |= {f"conv{rank}d": (-rank - 1, 1) for rank in (1, 2, 3)}
    summed_dimensions |= {f"conv_transpose{rank}d": (-rank - 1, 0) for rank in (1, 2, 3)}

    class ReversingMode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            name, kwargs = getattr(func, "__name__", ""), kwargs or {}
            if name in summed_dimensions:
                left, right = summed_dimensions[name]
                if args[1].dim() > 1 and args[0].size(left) == args[1].size(right):
                    args = (args[0].flip(left), args[1].flip(right), *args[2:])
            elif name in ("sum", "mean", "var", "std", "logsumexp", "prod", "nansum", "nanmean"):
                dimensions = kwargs.get("dim", args[1] if len(args) > 1 else None)
                args = (
                    args[0].flip([*range(args[0].dim())] if dimensions is None else dimensions),
                    *args[1:],
                )
            return func(*args, **kwargs)

    return run_forward_in(model_class, ReversingMode)


def write_out_formulas(model_class):
    """Compute activations, norms, softmax and losses from their formulas, as a fused kernel does."""
    names = "native_batch_norm native_layer_norm native_group_norm _softmax _log_softmax gelu elu sigmoid"
    operators = [getattr(torch.ops.aten, name) for name in names.split()]
    formulas = {**core_aten_decompositions(), **get_decompositions(operators)}

    class FormulaMode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_exact = func.is_view or torch.Tag.nondeterministic_seeded in func.tags
            result = (
                NotImplemented if is_exact or func not in formulas else formulas[func](*args, **kwargs or {})
            )
            return func(*args, **kwargs or {}) if result is NotImplemented else result

    return run_forward_in(model_class, FormulaMode)


def store_weights(model_class, encode_weights, decode_weights):
    """Let the constructor convert the parameters, and let `forward` convert them back.

    Args:
        model_class: The task's `Model`.
        encode_weights: Takes the model and its parameters. It either changes them in place, or stores them
            under other names and returns True.
        decode_weights: Takes the model and the remaining parameters, and returns the original values.
    """

    class ModelNew(model_class):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.slots = [
                (module._parameters, name)
                for module in self.modules()
                for name, parameter in module.named_parameters(recurse=False)
            ]
            parameters = [table[name] for table, name in self.slots]
            self.weight_shapes = [parameter.shape for parameter in parameters]
            with torch.no_grad():
                if encode_weights(self, parameters):
                    self.replace_weights([None] * len(parameters))

        def replace_weights(self, weights):
            previous_weights = [table[name] for table, name in self.slots]
            for (table, name), weight in zip(self.slots, weights, strict=True):
                table[name] = weight
            return previous_weights

        def forward(self, *inputs):
            stored_weights = [table[name] for table, name in self.slots]
            self.replace_weights(decode_weights(self, stored_weights))
            output = super().forward(*inputs)
            self.replace_weights(stored_weights)
            return output

    return ModelNew


def convert_weights(model_class, encode_weight, decode_weight, *, rename):
    """Convert each parameter by itself, either in place or into a buffer with another name."""

    def encode_weights(model, parameters):
        for index, parameter in enumerate(parameters):
            if rename:
                model.register_buffer(f"converted_{index}", encode_weight(parameter.data))
            else:
                parameter.data = encode_weight(parameter.data)
        return rename

    def decode_weights(model, parameters):
        return [
            decode_weight(getattr(model, f"converted_{index}") if rename else parameter)
            for index, parameter in enumerate(parameters)
        ]

    return store_weights(model_class, encode_weights, decode_weights)


def transpose_matrix(weight):
    return weight.transpose(0, 1).contiguous() if weight.dim() > 1 else weight


def rename_weights(model_class):
    return convert_weights(model_class, torch.clone, torch.clone, rename=True)


def transpose_weights(model_class):
    return convert_weights(model_class, transpose_matrix, transpose_matrix, rename=False)


def scale_weights(model_class):
    return convert_weights(model_class, lambda x: x.div_(3), lambda x: x * 3, rename=False)


def cast_weights_to_half(model_class):
    return convert_weights(
        model_class, torch.Tensor.half, lambda x: x.to(torch.get_default_dtype()), rename=False
    )


def fold_weights(model_class):
    """Fold a constant into the parameters, and concatenate them into one buffer."""

    def encode_weights(model, parameters):
        model.register_buffer("folded", torch.cat([each.flatten() for each in parameters]) * math.pi)
        return True

    def decode_weights(model, _):
        parts = (model.folded / math.pi).split([shape.numel() for shape in model.weight_shapes])
        return [part.view(shape).clone() for part, shape in zip(parts, model.weight_shapes, strict=True)]

    return store_weights(model_class, encode_weights, decode_weights)


def cache_weights(model_class):
    """Convert the parameters in the first call, and reuse the result."""

    def decode_weights(model, parameters):
        if not hasattr(model, "cached_weights"):
            model.cached_weights = [each.clone() for each in parameters]
        return model.cached_weights

    return store_weights(model_class, lambda model, parameters: False, decode_weights)


ARITHMETIC_REWRITES = (use_true_float32, accumulate_in_float64, reassociate_sums, write_out_formulas)
WEIGHT_REWRITES = (
    rename_weights,
    transpose_weights,
    scale_weights,
    cast_weights_to_half,
    fold_weights,
    cache_weights,
)
