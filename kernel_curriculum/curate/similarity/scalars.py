"""Abstract numbers. They do not affect a graph's structure, but a numeric key needs a sample of each."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

SIZE = 7.3
"""The sample of every size, so that `x.sum(1) / x.size(1)` and `x.sum(1) / 512` both equal `x.mean(1)`."""
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_MIN_SIZE = 8
"""A smaller integer is a coefficient, such as the 6 in ReLU6."""
_NAMED_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau, "inf": SIZE}
_IRRATIONAL_CONSTANTS = (
    *(math.pi, math.e, math.log(2), math.log(10), 1 / 3, 1 / 6, SELU_ALPHA, SELU_SCALE),
    *(math.sqrt(square) for square in (2, 1 / 2, 2 / math.pi, 8 / math.pi)),
    SELU_ALPHA * SELU_SCALE,
)
_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(math, name) for name in ("sqrt", "log", "exp", "pow")},
    "div": operator.truediv,
    "float": float,
}


@dataclass(frozen=True, slots=True, eq=False)
class UnknownValue:
    """A non-tensor value, such as a shape or a computed number, on which the interpreter does not branch."""

    sample: float = SIZE


UNKNOWN = UnknownValue()


def is_number(value: object) -> bool:
    return type(value) in (int, float, complex) or isinstance(value, UnknownValue)


def get_named_constant(name: str) -> UnknownValue | None:
    """Return the value of `math.<name>`, `numpy.<name>` or `torch.<name>` if it is a number."""
    return UnknownValue(_NAMED_CONSTANTS[name]) if name in _NAMED_CONSTANTS else None


def get_sample(value: object) -> float:
    """Return the number that stands for the abstract `value`. A value of another type counts as a size."""
    if isinstance(value, UnknownValue):
        return value.sample
    return _get_literal_sample(value) if isinstance(value, int | float) else SIZE


def apply_scalar_function(name: str, *operands: object) -> UnknownValue:
    """Return the result of an operator or a `math` function. A sum or product of sizes is a size."""
    if name == "float" and operands == ("-inf",):
        return UnknownValue(-SIZE)
    samples = list(map(get_sample, operands))
    if name not in _FUNCTIONS or (name in ("add", "sub", "mul") and _is_size_arithmetic(samples)):
        return UNKNOWN
    try:
        return UnknownValue(_FUNCTIONS[name](*samples))
    except (ArithmeticError, ValueError, TypeError):
        return UNKNOWN


def _is_size_arithmetic(samples: list[float]) -> bool:
    return SIZE in samples and all(sample == SIZE or sample.is_integer() for sample in samples)


@lru_cache(maxsize=1024)
def _get_literal_sample(number: float) -> float:
    if abs(number) >= _MIN_SIZE and not number % 1 > 0:  # The remainder of infinity is NaN.
        return SIZE if number > 0 else -SIZE
    # Programs round these constants to different numbers of digits.
    for constant in _IRRATIONAL_CONSTANTS:
        if math.isclose(abs(number), constant, rel_tol=1e-3):
            return math.copysign(constant, number)
    return float(number)
