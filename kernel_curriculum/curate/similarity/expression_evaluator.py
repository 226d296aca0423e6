"""Abstract evaluation of expressions."""

import ast
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from ...tasks.syntax import parse_program
from .abstract_values import (
    ExternalMethod,
    FunctionValue,
    IndexRange,
    InstanceValue,
    LayerValue,
    Scope,
    UnsupportedProgramError,
    check_list_size,
    evaluate_condition,
    unroll_iterable,
)
from .call_evaluator import SUPER_VARIABLE, CallEvaluator
from .dataflow_graph import WEIGHT, GraphNode, ImportedName, UnionValue, join_values
from .library_models import apply_operator, compare_values, get_item
from .scalars import UNKNOWN, UnknownValue

_OPERATOR_NAMES = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder", ast.Pow: "pow", ast.MatMult: "matmul", ast.USub: "neg", ast.UAdd: "clone",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.Invert: "bitwise_not",
    ast.LShift: "bitwise_left_shift", ast.RShift: "bitwise_right_shift",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_COMPUTED_ATTRIBUTE = "<computed>"
"""Stands for every attribute name that is computed at run time, such as `f"conv{index}"`."""


class ExpressionEvaluator(CallEvaluator):
    """The part of the abstract interpreter that evaluates expressions."""

    @abstractmethod
    def assign_target(self, target: ast.expr, value: Any, scope: Scope) -> None:
        """Interpret `target = value`."""

    def evaluate_expression(self, expression: ast.expr, scope: Scope) -> Any:
        if type(expression) is ast.Name:
            return scope.resolve_name(expression.id)
        if type(expression) is ast.Constant:
            return expression.value
        handler = _EXPRESSION_HANDLERS.get(type(expression), ExpressionEvaluator.reject_node)
        return handler(self, expression, scope)

    def reject_node(self, node: ast.AST, scope: Scope) -> None:
        raise UnsupportedProgramError(f"the syntax `{type(node).__name__}` is not supported")

    def _evaluate_call(self, node: ast.Call, scope: Scope) -> Any:
        callee, args = self.evaluate_expression(node.func, scope), self._evaluate_items(node.args, scope)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate_expression(keyword.value, scope)
            if keyword.arg:
                kwargs[keyword.arg] = value
            elif type(value) is dict:
                kwargs |= {str(key): item for key, item in value.items()}
        is_method = type(callee) is ExternalMethod
        name = callee.path if type(callee) is ImportedName else callee.name if is_method else ""
        if name == "super":
            return scope.resolve_name(SUPER_VARIABLE)
        if name in ("eval", "exec"):
            return self._execute_text(name, args, scope)
        if name in ("getattr", "setattr") and len(args) > 1:
            attribute = args[1] if type(args[1]) is str else _COMPUTED_ATTRIBUTE
            if name == "setattr" and type(args[0]) is InstanceValue:
                args[0].attributes[attribute] = args[2]
            value = self.get_attribute(args[0], attribute)
            is_missing = type(value) is ExternalMethod and type(args[0]) is InstanceValue
            if attribute is _COMPUTED_ATTRIBUTE and type(value) in (ImportedName, ExternalMethod):
                return UNKNOWN
            return args[2] if is_missing and len(args) > 2 else value
        if name == "range" and args == [1] and type(node.args[0]) is ast.Constant:
            return IndexRange(1)
        result = self.call_value(callee, args, kwargs)
        if type(result) is not GraphNode:
            return result
        options = callee.constructor.kwargs if type(callee) is LayerValue else kwargs
        if (name.endswith("_") and not name.endswith("__")) or options.get("inplace") is True:
            # An in-place operator rebinds every local variable that refers to the tensor.
            mutated = callee.receiver if is_method else next(iter(args), None)
            if mutated is not WEIGHT:
                scope.variables |= {key: result for key, value in scope.variables.items() if value is mutated}
        return result

    def _execute_text(self, function_name: str, args: list[Any], scope: Scope) -> Any:
        """Interpret the code that is passed to `eval` or `exec`."""
        match args:
            case [str(code)]:
                statements = parse_program(code.strip()).body
                if function_name == "eval" and statements and type(statements[0]) is ast.Expr:
                    return self.evaluate_expression(statements[0].value, scope)
                self.execute_block(statements, scope)
                return None
        raise UnsupportedProgramError(f"`{function_name}` runs code that is computed at run time")

    def _evaluate_items(self, expressions: Sequence[ast.expr], scope: Scope) -> list[Any]:
        items = []
        for expression in expressions:
            if type(expression) is ast.Constant:
                items.append(expression.value)
            elif type(expression) is ast.Name:
                items.append(scope.resolve_name(expression.id))
            elif type(expression) is ast.Starred:
                iterable = self.evaluate_expression(expression.value, scope)
                items += iterable if type(iterable) is list else unroll_iterable(iterable)
            else:
                items.append(self.evaluate_expression(expression, scope))
        return check_list_size(items) if len(items) > len(expressions) or list in map(type, items) else items

    def apply_operator(self, operator: ast.AST, *operands: Any) -> Any:
        result = apply_operator(_OPERATOR_NAMES.get(type(operator), ""), *operands)
        return WEIGHT if type(result) is GraphNode and not self.in_forward else check_list_size(result)

    def _evaluate_unary_op(self, node: ast.UnaryOp, scope: Scope) -> Any:
        operand = self.evaluate_expression(node.operand, scope)
        if type(node.op) is not ast.Not:
            return self.apply_operator(node.op, operand)
        condition = evaluate_condition(operand)
        return UNKNOWN if condition is None else not condition

    def _evaluate_binary_op(self, node: ast.BinOp, scope: Scope) -> Any:
        left, right = self.evaluate_expression(node.left, scope), self.evaluate_expression(node.right, scope)
        return self.apply_operator(node.op, left, right)

    def _evaluate_comparison(self, node: ast.Compare, scope: Scope) -> Any:
        left = self.evaluate_expression(node.left, scope)
        right = self.evaluate_expression(node.comparators[0], scope)
        operator = type(node.ops[0])
        result = None
        if len(node.ops) > 1:
            return UNKNOWN
        if operator in (ast.Is, ast.IsNot):
            if not any(
                isinstance(value, UnknownValue | UnionValue | ExternalMethod) for value in (left, right)
            ):
                result = left is right
        elif operator in (ast.In, ast.NotIn):
            if type(right) is list or (type(right) is dict and all(type(key) is str for key in right)):
                results = [compare_values(left, item) for item in right]
                result = True if True in results else None if None in results else False
        elif operator not in (ast.Eq, ast.NotEq) or (result := compare_values(left, right)) is None:
            return self.apply_operator(node.ops[0], left, right)
        return UNKNOWN if result is None else result == (operator in (ast.Is, ast.In, ast.Eq))

    def _evaluate_bool_op(self, node: ast.BoolOp, scope: Scope) -> Any:
        possible_results: list[Any] = []
        for expression in node.values:
            value = self.evaluate_expression(expression, scope)
            condition = evaluate_condition(value)
            if condition is (type(node.op) is ast.Or):  # The operator short-circuits here.
                return value if type(value) is bool else reduce(join_values, [*possible_results, value])
            if condition is None or expression is node.values[-1]:
                possible_results.append(value)
        return reduce(join_values, possible_results)

    def _evaluate_conditional(self, node: ast.IfExp, scope: Scope) -> Any:
        condition = evaluate_condition(self.evaluate_expression(node.test, scope))
        if condition is None:
            true_value = self.evaluate_expression(node.body, scope)
            return join_values(true_value, self.evaluate_expression(node.orelse, scope))
        return self.evaluate_expression(node.body if condition else node.orelse, scope)

    def _evaluate_named_expression(self, node: ast.NamedExpr, scope: Scope) -> Any:
        value = self.evaluate_expression(node.value, scope)
        scope.assign_name(node.target.id, value)
        return value

    def _evaluate_yield(self, node: ast.Yield | ast.YieldFrom, scope: Scope) -> None:
        """Collect a generator's values. Its function runs to the end when it is called."""
        value = node.value and self.evaluate_expression(node.value, scope)
        items = unroll_iterable(value) if type(node) is ast.YieldFrom else [value]
        scope.yielded_values = check_list_size([*(scope.yielded_values or ()), *items])

    def _evaluate_formatted_string(self, node: ast.JoinedStr, scope: Scope) -> Any:
        expressions = [part.value if isinstance(part, ast.FormattedValue) else part for part in node.values]
        parts = self._evaluate_items(expressions, scope)
        return reduce(partial(apply_operator, "add"), parts, "") if {*map(type, parts)} <= {str} else UNKNOWN

    def _evaluate_attribute(self, node: ast.Attribute, scope: Scope) -> Any:
        return self.get_attribute(self.evaluate_expression(node.value, scope), node.attr)

    def _evaluate_subscript(self, node: ast.Subscript, scope: Scope) -> Any:
        return get_item(*self._evaluate_items([node.value, node.slice], scope))

    def _evaluate_slice(self, node: ast.Slice, scope: Scope) -> slice:
        bounds = (node.lower, node.upper, node.step)
        return slice(*(bound and self.evaluate_expression(bound, scope) for bound in bounds))

    def _evaluate_list_comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp, scope: Scope
    ) -> list[Any]:
        item_scopes = self._iter_comprehension_scopes(node.generators, scope)
        return [self.evaluate_expression(node.elt, item_scope) for item_scope in item_scopes]

    def _evaluate_dict_comprehension(self, node: ast.DictComp, scope: Scope) -> dict[Any, Any]:
        item_scopes = self._iter_comprehension_scopes(node.generators, scope)
        return self._build_dict([(node.key, node.value, item_scope) for item_scope in item_scopes])

    def _evaluate_dict(self, node: ast.Dict, scope: Scope) -> dict[Any, Any]:
        return self._build_dict([(*pair, scope) for pair in zip(node.keys, node.values, strict=True)])

    def _iter_comprehension_scopes(
        self, generators: Sequence[ast.comprehension], scope: Scope
    ) -> Iterator[Scope]:
        """Yield one scope, with the loop variables bound, for each item of a comprehension."""
        generator, *nested_generators = generators
        for item in unroll_iterable(self.evaluate_expression(generator.iter, scope)):
            self._count_step()
            item_scope = Scope({}, scope)
            self.assign_target(generator.target, item, item_scope)
            tests = (self.evaluate_expression(test, item_scope) for test in generator.ifs)
            if any(evaluate_condition(test) is False for test in tests):
                continue
            if nested_generators:
                yield from self._iter_comprehension_scopes(nested_generators, item_scope)
            else:
                yield item_scope

    def _build_dict(self, entries: Sequence[tuple[ast.expr | None, ast.expr, Scope]]) -> dict[Any, Any]:
        """Evaluate (key, value, scope) entries. A key of None stands for `**value`."""
        mapping: dict[Any, Any] = {}
        for key_node, value_node, scope in entries:
            key = key_node and self.evaluate_expression(key_node, scope)
            value = self.evaluate_expression(value_node, scope)
            if key_node is None and type(value) is dict:
                mapping |= value
            else:
                mapping[key if type(key) is str else len(mapping)] = value
        return mapping


_EXPRESSION_HANDLERS: dict[type[ast.AST], Callable[[ExpressionEvaluator, Any, Scope], Any]] = {
    ast.Call: ExpressionEvaluator._evaluate_call,
    ast.UnaryOp: ExpressionEvaluator._evaluate_unary_op,
    ast.BinOp: ExpressionEvaluator._evaluate_binary_op,
    ast.Compare: ExpressionEvaluator._evaluate_comparison,
    ast.BoolOp: ExpressionEvaluator._evaluate_bool_op,
    ast.IfExp: ExpressionEvaluator._evaluate_conditional,
    ast.NamedExpr: ExpressionEvaluator._evaluate_named_expression,
    ast.Attribute: ExpressionEvaluator._evaluate_attribute,
    ast.Subscript: ExpressionEvaluator._evaluate_subscript,
    ast.Slice: ExpressionEvaluator._evaluate_slice,
    ast.Dict: ExpressionEvaluator._evaluate_dict,
    ast.DictComp: ExpressionEvaluator._evaluate_dict_comprehension,
    ast.Lambda: lambda self, node, scope: FunctionValue(node, scope),
    ast.JoinedStr: ExpressionEvaluator._evaluate_formatted_string,
    ast.Yield: ExpressionEvaluator._evaluate_yield,
    ast.YieldFrom: ExpressionEvaluator._evaluate_yield,
    ast.Await: lambda self, node, scope: self.evaluate_expression(node.value, scope),
    **dict.fromkeys(
        [ast.List, ast.Tuple, ast.Set], lambda self, node, scope: self._evaluate_items(node.elts, scope)
    ),
    **dict.fromkeys(
        [ast.ListComp, ast.GeneratorExp, ast.SetComp], ExpressionEvaluator._evaluate_list_comprehension
    ),
}
