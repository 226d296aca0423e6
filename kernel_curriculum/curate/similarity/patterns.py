"""Abstract evaluation of the patterns of a `match` statement."""

import ast
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from .abstract_values import InstanceValue, Scope
from .dataflow_graph import GraphNode, UnionValue, join_values
from .expression_evaluator import ExpressionEvaluator
from .library_models import compare_values, evaluate_isinstance, get_item


def match_pattern(
    pattern: ast.pattern, subject: Any, scope: Scope, evaluator: ExpressionEvaluator
) -> bool | None:
    """Bind the names in `pattern`, and return whether `subject` matches, or None if that is unknown."""

    def match_all(patterns: Sequence[ast.pattern], subjects: Iterable[Any]) -> list[bool | None]:
        return [match_pattern(*pair, scope, evaluator) for pair in zip(patterns, subjects, strict=False)]

    match pattern:
        case ast.MatchValue(value):
            return compare_values(subject, evaluator.evaluate_expression(value, scope))
        case ast.MatchSingleton(value):
            return compare_values(subject, value)
        case ast.MatchAs(name=name) | ast.MatchStar(name=name):
            if name:
                scope.assign_name(name, subject)
            inner_pattern = getattr(pattern, "pattern", None)
            return match_pattern(inner_pattern, subject, scope, evaluator) if inner_pattern else True
        case ast.MatchOr(patterns):
            results = []
            for alternative in patterns:
                results.append(match_pattern(alternative, subject, scope, evaluator))
                if results[-1]:
                    return True
            return None if None in results else False
        case ast.MatchSequence(patterns):
            star_index = next((i for i, item in enumerate(patterns) if type(item) is ast.MatchStar), None)
            has_shape = _check_type(subject, list)
            if has_shape:
                has_shape = len(subject) == len(patterns) or (
                    star_index is not None and len(subject) >= len(patterns) - 1
                )
            return _combine_results(
                has_shape, *match_all(patterns, unpack_items(subject, len(patterns), star_index))
            )
        case ast.MatchMapping(key_nodes, patterns, rest_name):
            keys = [evaluator.evaluate_expression(key, scope) for key in key_nodes]
            has_keys = _check_type(subject, dict) and all(key in subject for key in keys if type(key) is str)
            if rest_name:
                items = subject.items() if type(subject) is dict else ()
                scope.assign_name(rest_name, {key: item for key, item in items if key not in keys})
            return _combine_results(has_keys, *match_all(patterns, [get_item(subject, key) for key in keys]))
    assert isinstance(pattern, ast.MatchClass)
    field_names = subject.class_value.field_names if type(subject) is InstanceValue else []
    # The positional pattern of a built-in class, as in `str(name)`, matches the subject itself.
    fields = [evaluator.get_attribute(subject, name) for name in field_names] or [subject]
    return _combine_results(
        evaluate_isinstance(subject, evaluator.evaluate_expression(pattern.cls, scope)),
        *match_all(pattern.patterns, fields),
        *match_all(
            pattern.kwd_patterns, [evaluator.get_attribute(subject, name) for name in pattern.kwd_attrs]
        ),
    )


def unpack_items(value: Any, target_count: int, star_index: int | None) -> list[Any]:
    """Return the value of each of `target_count` targets. The one at `star_index` receives a list."""
    if type(value) is UnionValue:
        unpacked = [unpack_items(alternative, target_count, star_index) for alternative in value.alternatives]
        return [reduce(join_values, items) for items in zip(*unpacked, strict=True)]
    items = [get_item(value, index) for index in range(target_count)]
    if star_index is not None and type(value) is list:
        end_index = max(len(value) - (target_count - star_index - 1), star_index)
        items[star_index:] = [value[star_index:end_index], *value[end_index:], *items][
            : target_count - star_index
        ]
    elif star_index is not None:
        items[star_index] = [items[star_index]]
    return items


def _check_type(subject: Any, container_type: type) -> bool | None:
    if type(subject) is GraphNode:
        return None if container_type is list else False  # A node can stand for a tuple of outputs.
    return (
        type(subject) is container_type
        if subject is None or type(subject) in (list, dict, str, bool)
        else None
    )


def _combine_results(*results: bool | None) -> bool | None:
    return False if False in results else None if None in results else True
