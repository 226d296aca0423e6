"""The simpleeval evaluator of `--where`: it propagates missing values, and limits the size of results."""

import ast
from collections.abc import Callable, Sized
from typing import Any

import simpleeval  # type: ignore[import-untyped]

MAX_RESULT_LENGTH = 10**7
_MAX_POWER_BITS = 10_000
_OPERATORS_ACCEPTING_NONE = (ast.Eq, ast.NotEq, ast.Is, ast.IsNot)
# All other methods of lists and dicts would modify the task's row.
_COLLECTION_METHODS = frozenset({"count", "get", "index", "items", "keys", "values"})
_SET_METHODS = frozenset({"difference", "intersection", "isdisjoint", "issubset", "issuperset", "union"})
# An upper bound on the length of the result, for each string method that can return a much longer string.
_LENGTH_BOUNDS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["center", "ljust", "rjust", "zfill"], lambda text, width, *_: width),
    "expandtabs": lambda text, tabsize=8: len(text) + text.count("\t") * tabsize,
    "join": lambda text, items: sum(len(text) + len(item) for item in items),
    "replace": lambda text, old, new, *_, **__: len(text) + text.count(old) * len(new),
    "translate": lambda text, table: len(text) * len(str(table)),
}


class LimitError(Exception):
    """A part of an expression would produce a value that is too large."""


LIMIT_ERRORS = (LimitError, MemoryError, simpleeval.IterableTooLong, simpleeval.NumberTooHigh)


def _propagate_none(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to return None if any argument is None, as SQL does with NULL."""
    return lambda *values: None if any(value is None for value in values) else function(*values)


FUNCTIONS = {
    function.__name__: _propagate_none(function)
    for function in (abs, all, any, float, int, len, max, min, str, sum)
}


def create_evaluator() -> Any:
    operators = simpleeval.DEFAULT_OPERATORS | {
        ast.Mod: _compute_remainder,
        ast.Mult: _multiply,
        ast.Pow: _power,
    }
    for node_type, operator in operators.items():
        if node_type not in _OPERATORS_ACCEPTING_NONE:
            operator = _propagate_none(operator)
        if node_type in (ast.Eq, ast.NotEq, ast.In, ast.NotIn):
            operator = _reject_mixed_types(operator)
        operators[node_type] = operator
    evaluator = simpleeval.EvalWithCompoundTypes(operators, dict(FUNCTIONS))
    get_attribute, format_value = evaluator.nodes[ast.Attribute], evaluator.nodes[ast.FormattedValue]

    def format_without_spec(node: ast.FormattedValue) -> Any:
        if node.format_spec:
            raise simpleeval.FeatureNotAvailable("a format specification in an f-string")
        return format_value(node)

    evaluator.nodes[ast.Attribute] = lambda node: _restrict_method(get_attribute(node))
    evaluator.nodes[ast.FormattedValue] = format_without_spec
    return evaluator


def _reject_mixed_types(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap `operator` to raise TypeError if it compares a string with a number.

    Python evaluates `'L2' == 2` as False, which would silently keep or drop every task.
    """

    def compare_operands(left: Any, right: Any) -> Any:
        items = right if isinstance(right, list | tuple | set) else [right]
        if items and all({type(left), type(item)} in ({str, int}, {str, float}) for item in items):
            raise TypeError(f"it compares text with a number, {left!r:.40} with {right!r:.40}")
        return operator(left, right)

    return compare_operands


def _restrict_method(value: Any) -> Any:
    """Return an attribute's value. A method is rejected or wrapped unless it is read-only and bounded."""
    if not callable(value):
        return value
    owner, name = getattr(value, "__self__", None), value.__name__
    if isinstance(owner, str) and (compute_bound := _LENGTH_BOUNDS.get(name)):

        def call_within_limit(*args: Any, **kwargs: Any) -> Any:
            _check_length(compute_bound(owner, *args, **kwargs), f"the result of `{name}`")
            return value(*args, **kwargs)

        return call_within_limit
    if isinstance(owner, str) or name in _COLLECTION_METHODS | _SET_METHODS | {"is_integer"}:
        return value
    raise simpleeval.FeatureNotAvailable(f"the method `{name}` of {type(owner).__name__}")


def _check_length(length: int, description: str) -> None:
    if length > MAX_RESULT_LENGTH:
        raise LimitError(f"{description} would be longer than {MAX_RESULT_LENGTH:,} characters")


def _compute_remainder(left: Any, right: Any) -> Any:
    if isinstance(left, str | bytes):
        raise simpleeval.FeatureNotAvailable("string formatting with `%`")
    return left % right


def _multiply(left: Any, right: Any) -> Any:
    # simpleeval limits the number of items in a repeated list, but not their size.
    for sequence, count in ((left, right), (right, left)):
        if isinstance(sequence, Sized) and isinstance(count, int):
            _check_length(len(str(sequence)) * count, "the result of `*`")
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and (base.bit_length() - 1) * exponent > _MAX_POWER_BITS:
        raise LimitError(f"the result of `**` would have more than {_MAX_POWER_BITS:,} bits")
    return base**exponent
