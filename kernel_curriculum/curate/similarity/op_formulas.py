"""The formula of each torch operator that a program can also write out, on small NumPy arrays.

Parameters have torch's names and order, except that `input` is `x`, and `other` and `target` are `y`. A layer
passes its constructor's arguments after its inputs. A formula works along the last axis, whatever its `dim`
is, and returns None if it does not cover its arguments.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .scalars import SELU_ALPHA, SELU_SCALE, SIZE

SAMPLE_SHAPE = (2, 12, 12)
"""Two almost equal matrices. A result that is the same for both is constant or discrete."""
_NUMPY_FUNCTION_NAMES = "abs sign sqrt exp exp2 expm1 log2 log10 sin cos tan sinh cosh tanh floor ceil trunc"
_MAX_EPSILON = 1e-3
_COLUMN_INDICES = np.arange(SAMPLE_SHAPE[-1])


def replace_nonfinite(x: Any) -> Any:
    """Extend a function with zeros outside its domain, since a reduction would spread a NaN."""
    return x if math.isfinite(np.vdot(x, x)) else np.where(np.isfinite(x), x, 0.0)


def _wrap_function(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x)


def _drop_epsilon(x: Any) -> Any:
    return 0.0 if isinstance(x, float) and abs(x) <= _MAX_EPSILON else x


def _compute_mean(x: Any, dim: Any = None) -> Any:
    axis = (1, 2) if dim is None or type(dim) is bool else 2
    total = np.add.reduce(x, axis, keepdims=True)
    return total * (total.size / x.size)


def _compute_sum(x: Any, dim: Any = None) -> Any:
    return _compute_mean(x, dim) * SIZE


def _compute_variance(x: Any, dim: Any = None) -> Any:
    return _compute_mean((x - _compute_mean(x, dim)) ** 2, dim)


def _compute_norm(x: Any, p: Any = None, dim: Any = None) -> Any:
    p = 2 if p in (None, "fro") else p
    return _compute_sum(abs(x) ** p, dim) ** (1 / p)


def _compute_log(x: Any) -> Any:
    return replace_nonfinite(np.log(x))


def _compute_logsumexp(x: Any) -> Any:
    maximum = x.max(-1, keepdims=True)
    return maximum + np.log(_compute_sum(np.exp(x - maximum), -1))


def _compute_softmax(x: Any) -> Any:
    return np.exp(x - _compute_logsumexp(x))


def _compute_sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _compute_erf(x: Any) -> Any:
    """Use the approximation of GELU's `approximate="tanh"`, so that both forms of GELU are equal."""
    return np.tanh(2 / math.sqrt(math.pi) * (x + 2 * 0.044715 * x * x * x))


def _compute_elu(x: Any, alpha: Any = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _compute_huber(difference: Any, delta: Any) -> Any:
    return np.where(abs(difference) < delta, difference**2 / 2, delta * (abs(difference) - delta / 2))


def _compute_attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0, is_causal: Any = False,
    scale: Any = None,
) -> Any:  # fmt: skip
    if attn_mask is not None or is_causal:
        return None
    scores = _multiply_matrices(query, key.swapaxes(1, 2)) * (SIZE**-0.5 if scale is None else scale)
    return _multiply_matrices(_compute_softmax(scores), value)


def _clamp_values(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, _drop_epsilon(min))
    return x if max is None else np.minimum(x, max)


def _select_values(condition: Any, x: Any, y: Any) -> Any:
    """Ignore a guard that only substitutes an asymptote, such as `x` for `softplus(x)` above a threshold."""
    result = np.where(condition > 0, x, y)
    branches = (branch for branch in (x, y) if np.ndim(branch) and abs(result - branch).max() < _MAX_EPSILON)
    return next(branches, result)


def _divide_values(x: Any, y: Any, rounding_mode: Any = None) -> Any:
    quotient = np.divide(x, y)
    return {None: np.positive, "floor": np.floor, "trunc": np.trunc}[rounding_mode](quotient)


def _standardize_rows(x: Any) -> Any:
    return (x - _compute_mean(x, -1)) / np.sqrt(_compute_variance(x, -1))


def _multiply_matrices(x: Any, y: Any) -> Any:
    return x @ y * (SIZE / SAMPLE_SHAPE[-1])


def _contract_matrices(equation: str, x: Any, y: Any) -> Any:
    """Return an `einsum` that is a batched matrix product, whose operands may be transposed."""
    left, right, result = equation.replace(" ", "").replace("->", ",").split(",")
    row, column = result[-2], result[-1]
    [inner] = set(left) & set(right) - set(result) - {"."}
    operands = []
    for subscripts, operand, expected in ((left, x, row + inner), (right, y, inner + column)):
        if subscripts[-2:] not in (expected, expected[::-1]) or not result.startswith(subscripts[:-2]):
            return None
        operands.append(operand if subscripts[-2:] == expected else operand.swapaxes(1, 2))
    return _multiply_matrices(*operands)


def _permute_axes(x: Any, dims: Any, axis1: Any = None, axis2: Any = None, axis3: Any = None) -> Any:
    """Return a permutation that swaps two axes. The method takes the axes as separate arguments."""
    dims = dims if axis1 is None else [axis for axis in (dims, axis1, axis2, axis3) if axis is not None]
    moved_count = sum(axis % len(dims) != index for index, axis in enumerate(dims))
    return x.swapaxes(1, 2) if moved_count == 2 else None


def _gather_values(x: Any, index: Any) -> Any:
    return np.take_along_axis(x, (index[:1] * 100).astype(int) % SAMPLE_SHAPE[-1], -1)


def _split_columns(x: Any) -> tuple[Any, ...]:
    return x[..., _COLUMN_INDICES // 2], x[..., -1 - _COLUMN_INDICES // 2]


def _reduce_loss(loss: Any, reduction: Any) -> Any:
    if reduction in ("mean", "sum", "batchmean"):  # A division by the batch size equals one by any size.
        return _compute_sum(loss) if reduction == "sum" else _compute_mean(loss)
    return loss if reduction == "none" else None


_ELEMENTWISE_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1.0: _drop_epsilon(x) + alpha * _drop_epsilon(y),
    "sub": lambda x, y, alpha=1.0: x - alpha * _drop_epsilon(y),
    "copy": lambda x, src: src,
    "rsub": lambda x, y: y - x,
    "mul": lambda x, y: x * y,
    "div": _divide_values,
    "floordivide": lambda x, y: _divide_values(x, y, "floor"),
    "remainder": lambda x, y: x - y * _divide_values(x, y, "floor"),
    "fmod": lambda x, y: x - y * _divide_values(x, y, "trunc"),
    "pow": lambda x, exponent: np.power(x, exponent),
    "addcmul": lambda x, tensor1, tensor2, value=1.0: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, value=1.0: x + value * tensor1 / tensor2,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "neg": lambda x: -x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "frac": lambda x: x - np.trunc(x),
    "hypot": lambda x, y: np.hypot(x, y),
    "log": _compute_log,
    "log1p": lambda x: _compute_log(1 + x),
    "logaddexp": lambda x, y: np.logaddexp(x, y),
    "logit": lambda x: _compute_log(x / (1 - x)),
    "xlogy": lambda x, y: x * _compute_log(y),
    "erf": _compute_erf,
    "erfc": lambda x: 1 - _compute_erf(x),
    **{name: _wrap_function(getattr(np, name)) for name in _NUMPY_FUNCTION_NAMES.split()},
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "clamp": _clamp_values,
    "clampmin": lambda x, min: _clamp_values(x, min),
    "clampmax": lambda x, max: _clamp_values(x, None, max),
    # An operator without a formula returns numbers even if it is a predicate, so true means positive.
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "bitwisenot": lambda x: x <= 0,
    "bitwiseand": lambda x, y: (x > 0) & (y > 0),
    "bitwiseor": lambda x, y: (x > 0) | (y > 0),
    "where": _select_values,
    "maskedfill": lambda x, mask, value: np.where(mask > 0, value, x),
    # Activations.
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: _clamp_values(x, 0, 6),
    "leakyrelu": lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
    "prelu": lambda x, weight: np.where(x > 0, x, weight * x),
    "threshold": lambda x, threshold, value: np.where(x > threshold, x, value),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp_values(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp_values(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp_values(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, lambd=0.5: x * (abs(x) > lambd),
    "softshrink": lambda x, lambd=0.5: x - _clamp_values(x, -lambd, lambd),
    "tanhshrink": lambda x: x - np.tanh(x),
    "elu": _compute_elu,
    "celu": lambda x, alpha=1.0: alpha * _compute_elu(x / alpha),
    "selu": lambda x: SELU_SCALE * _compute_elu(x, SELU_ALPHA),
    "gelu": lambda x: x * (1 + _compute_erf(x / math.sqrt(2))) / 2,
    "sigmoid": _compute_sigmoid,
    "logsigmoid": lambda x: -np.logaddexp(0, -x),
    "silu": lambda x: x * _compute_sigmoid(x),
    "softplus": lambda x, beta=1.0: np.logaddexp(0, beta * x) / beta,
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "softsign": lambda x: x / (1 + abs(x)),
}
_REDUCTION_FORMULAS: dict[str, Callable[..., Any]] = {
    "sum": _compute_sum,
    "mean": _compute_mean,
    "var": _compute_variance,
    "std": lambda x, dim=None: np.sqrt(_compute_variance(x, dim)),
    "varmean": lambda x, dim=None: (_compute_variance(x, dim), _compute_mean(x, dim)),
    "stdmean": lambda x, dim=None: (np.sqrt(_compute_variance(x, dim)), _compute_mean(x, dim)),
    "norm": _compute_norm,
    "vectornorm": _compute_norm,
    "dot": lambda x, y: _compute_sum(x * y),
    "dist": lambda x, y, p=2.0: _compute_norm(x - y, p),
    "pairwisedistance": lambda x1, x2, p=2.0, *, dim=-1: _compute_norm(x1 - x2, p, -1),
    "cosinesimilarity": lambda x1, x2, dim=1: (
        _compute_sum(x1 * x2, -1) / _compute_norm(x1, 2, -1) / _compute_norm(x2, 2, -1)
    ),
    "logsumexp": lambda x, dim: _compute_logsumexp(x),
    "softmax": lambda x, dim=1: _compute_softmax(x),
    "softmin": lambda x, dim=1: _compute_softmax(-x),
    "logsoftmax": lambda x, dim=1: x - _compute_logsumexp(x),
    "normalize": lambda x, p=2.0, dim=1: x / _compute_norm(x, p, -1),
    "rmsnorm": lambda x, *, dim=-1: x / np.sqrt(_compute_mean(x * x, -1)),
    "layernorm": lambda x, *, dim=-1: _standardize_rows(x),
    "batchnorm": lambda x, *, dim=(0, 2, 3): _standardize_rows(x),
    "instancenorm": lambda x, *, dim=(2, 3): _standardize_rows(x),
    "groupnorm": lambda x, *, dim=(2, 3, 4): _standardize_rows(x),
    # An exact extremum would not distinguish `relu(x)` from `x`, so these only declare their axis.
    **dict.fromkeys(["max", "amax", "min", "amin"], lambda x, dim=None: None),
    **{
        f"adaptiveavgpool{rank}d": lambda x, output_size, *, dim=(2, 3, 4)[:rank]: (
            _compute_mean(x, -1) if output_size in (1, (1, 1), (1, 1, 1)) else None
        )
        for rank in (1, 2, 3)
    },
}
_LOSS_FORMULAS: dict[str, Callable[..., Any]] = {
    "mseloss": lambda x, y, *, reduction="mean": _reduce_loss((x - y) ** 2, reduction),
    "l1loss": lambda x, y, *, reduction="mean": _reduce_loss(abs(x - y), reduction),
    "huberloss": lambda x, y, reduction="mean", delta=1.0: _reduce_loss(
        _compute_huber(x - y, delta), reduction
    ),
    "smoothl1loss": lambda x, y, *, reduction="mean", beta=1.0: _reduce_loss(
        _compute_huber(x - y, beta) / beta, reduction
    ),
    "kldiv": lambda x, y, *, reduction="mean", log_target=False: _reduce_loss(
        np.exp(y) * (y - x) if log_target else y * (_compute_log(y) - x), reduction
    ),
    "binarycrossentropy": lambda x, y, *, reduction="mean": _reduce_loss(
        -y * _compute_log(x) - (1 - y) * _compute_log(1 - x), reduction
    ),
    "binarycrossentropywithlogits": lambda x, y, *, reduction="mean": _reduce_loss(
        np.logaddexp(0, x) - x * y, reduction
    ),
    "softmarginloss": lambda x, y, *, reduction="mean": _reduce_loss(np.logaddexp(0, -x * y), reduction),
    "marginrankingloss": lambda input1, input2, y, margin=0.0, *, reduction="mean": _reduce_loss(
        np.maximum(margin - y * (input1 - input2), 0), reduction
    ),
    "tripletmarginloss": lambda anchor, positive, negative, margin=1.0, p=2.0, *, reduction="mean": (
        _reduce_loss(
            np.maximum(
                _compute_norm(anchor - positive, p, -1) - _compute_norm(anchor - negative, p, -1) + margin, 0
            ),
            reduction,
        )
    ),
    "nllloss": lambda x, y, *, reduction="mean": _reduce_loss(-_gather_values(x, y), reduction),
    "crossentropy": lambda x, y, *, reduction="mean": _reduce_loss(
        _compute_logsumexp(x) - _gather_values(x, y), reduction
    ),
}
_MATRIX_FORMULAS: dict[str, Callable[..., Any]] = {
    "matmul": _multiply_matrices,
    "einsum": _contract_matrices,
    "linear": lambda x, weight, bias=None: (
        _multiply_matrices(x, weight.swapaxes(1, 2)) + (0 if bias is None else bias)
    ),
    **dict.fromkeys(
        ["addmm", "addmv", "baddbmm"],
        lambda x, mat1, mat2, *, beta=1.0, alpha=1.0: beta * x + alpha * _multiply_matrices(mat1, mat2),
    ),
    "scaleddotproductattention": _compute_attention,
    "transpose": lambda x: x.swapaxes(1, 2),
    "permute": _permute_axes,
    "gather": lambda x, dim, index: _gather_values(x, index),
    "chunk": lambda x, chunks, dim=0: _split_columns(x) if chunks == 2 else None,
    "glu": lambda x, dim=-1: _split_columns(x)[0] * _compute_sigmoid(_split_columns(x)[1]),
    **dict.fromkeys(["reshape", "squeeze", "unsqueeze", "expand"], lambda x: x if x.ndim else None),
    **dict.fromkeys(["zeros", "zeroslike", "newzeros"], lambda x=None: 0.0),
    **dict.fromkeys(["ones", "oneslike", "newones"], lambda x=None: 1.0),
    **dict.fromkeys(["full", "fulllike"], lambda x, fill_value: fill_value + 0.0),
    **dict.fromkeys(["tensor", "astensor", "scalartensor"], lambda data: data + 0.0),
}
FORMULAS = _ELEMENTWISE_FORMULAS | _REDUCTION_FORMULAS | _LOSS_FORMULAS | _MATRIX_FORMULAS
"""The formula of each canonical operator name."""
