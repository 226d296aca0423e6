"""An abstract interpreter that evaluates a syntax tree with graph nodes instead of tensors."""

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from .abstract_values import (
    LOOP_UNROLL_COUNT,
    STAR_IMPORT,
    ClassValue,
    FunctionValue,
    InstanceValue,
    PartialValue,
    Scope,
    UnsupportedProgramError,
    evaluate_condition,
    unroll_iterable,
)
from .dataflow_graph import (
    GraphNode,
    ImportedName,
    apply_op,
    create_node,
    index_node,
    iter_nodes,
    join_values,
)
from .expression_evaluator import ExpressionEvaluator
from .patterns import match_pattern, unpack_items
from .scalars import get_named_constant

_Variables = dict[str, Any]


def build_dataflow_graph(tree: ast.Module) -> GraphNode:
    """Return the graph of `Model(*get_init_inputs())(*get_inputs())` for the program `tree`.

    Raises:
        UnsupportedProgramError: The program has no `Model`, returns no tensor or cannot be interpreted.
    """
    interpreter, module = AbstractInterpreter(), Scope({"__name__": "task"})
    try:
        interpreter.execute_block(tree.body, module)
        outputs = interpreter.run_model(module) if "Model" in module.variables else None
    # The last four come from a call to a built-in that is incorrect or is not modeled.
    except (UnsupportedProgramError, RecursionError, SyntaxError, TypeError, IndexError, ValueError) as error:
        cause = (
            str(error) if type(error) is UnsupportedProgramError else "a call is invalid or is not supported"
        )
        if type(error) is RecursionError:
            cause = "calls or expressions are nested too deeply"
        raise UnsupportedProgramError(f"line {interpreter.line_number}: {cause}") from None
    finally:
        # Functions refer back to the module's scope, and that cycle would keep the syntax tree in memory.
        module.variables.clear()
    if not outputs:
        raise UnsupportedProgramError(
            "there is no `Model`" if outputs is None else "`forward` returns no tensor"
        )
    return create_node("<return>", outputs)


class AbstractInterpreter(ExpressionEvaluator):
    """Interprets statements. Both branches of an unknown condition are joined."""

    def __init__(self) -> None:
        super().__init__()
        self._unknown_branch_depth = 0
        self._loop_exits: list[dict[type[ast.AST], list[_Variables]]] = []
        """For each enclosing loop, the variables at each `break` and `continue` that was reached."""

    def run_model(self, module: Scope) -> list[GraphNode]:
        """Build and call the model that `module` defines, and return its output tensors."""
        model_class = module.resolve_name("Model")
        if type(model_class) is ImportedName and not model_class.path.startswith("torch."):
            raise UnsupportedProgramError(f"`Model` is imported from `{model_class.path}`")
        init_inputs = self.call_value(module.resolve_name("get_init_inputs"), [], {})
        model = self.call_value(model_class, init_inputs if type(init_inputs) is list else [], {})
        inputs = self.create_input_nodes(self.call_value(module.resolve_name("get_inputs"), [], {}))
        self.in_forward = True
        return list(iter_nodes(self.call_value(model, inputs if type(inputs) is list else [], {})))

    def execute_block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        for statement in statements:
            self._count_step()
            self.line_number = statement.lineno
            handler = _STATEMENT_HANDLERS.get(type(statement), AbstractInterpreter.reject_node)
            if handler(self, statement, scope) is False:
                return False
        return True

    # Statements. A handler returns False if control cannot reach the next statement.

    def _execute_expression(self, node: ast.Expr, scope: Scope) -> None:
        self.evaluate_expression(node.value, scope)

    def _execute_assignment(self, node: ast.Assign | ast.AnnAssign, scope: Scope) -> None:
        if node.value is not None:
            value = self.evaluate_expression(node.value, scope)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.assign_target(target, value, scope)

    def _execute_augmented_assignment(self, node: ast.AugAssign, scope: Scope) -> None:
        operands = self.evaluate_expression(node.target, scope), self.evaluate_expression(node.value, scope)
        self.assign_target(node.target, self.apply_operator(node.op, *operands), scope)

    def assign_target(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if type(target) is ast.Name:  # A class pattern takes several times as long.
            scope.assign_name(target.id, value)
            return
        match target:
            case ast.Attribute(base, name):
                if type(owner := self.evaluate_expression(base, scope)) is InstanceValue:
                    if self._unknown_branch_depth and name in owner.attributes:
                        value = join_values(owner.attributes[name], value)
                    owner.attributes[name] = value
                elif type(owner) is ClassValue:
                    owner.members[name] = value
            case ast.Tuple(elements) | ast.List(elements):
                star_index = next((i for i, item in enumerate(elements) if type(item) is ast.Starred), None)
                for element, item in zip(
                    elements, unpack_items(value, len(elements), star_index), strict=True
                ):
                    self.assign_target(element, item, scope)
            case ast.Starred(element):
                self.assign_target(element, value, scope)
            case ast.Subscript(base, subscript):
                owner, key = self.evaluate_expression(base, scope), self.evaluate_expression(subscript, scope)
                if type(owner) is GraphNode and self.in_forward:
                    updated = apply_op("<assign>", [owner, index_node(owner, key), value], {})
                    self.assign_target(base, updated, scope)
                elif type(owner) is dict:
                    owner[key if type(key) is str else len(owner)] = value
                elif type(owner) is list and type(key) is int and -len(owner) <= key < len(owner):
                    owner[key] = value

    def _execute_return(self, node: ast.Return, scope: Scope) -> bool:
        scope.return_values.append(node.value and self.evaluate_expression(node.value, scope))
        return False

    def _execute_if(self, node: ast.If, scope: Scope) -> bool:
        condition = evaluate_condition(self.evaluate_expression(node.test, scope))
        return self._execute_branches(
            condition, node.body, partial(self.execute_block, node.orelse, scope), scope
        )

    def _execute_match(self, node: ast.Match, scope: Scope) -> bool:
        subject = self.evaluate_expression(node.subject, scope)

        def execute_cases(index: int) -> bool:
            if index == len(node.cases):
                return True
            case = node.cases[index]
            condition = match_pattern(case.pattern, subject, scope, self)
            if case.guard and condition is not False:
                guard = evaluate_condition(self.evaluate_expression(case.guard, scope))
                condition = condition if guard else guard
            return self._execute_branches(condition, case.body, partial(execute_cases, index + 1), scope)

        return execute_cases(0)

    def _execute_branches(
        self, condition: bool | None, body: list[ast.stmt], execute_else: Callable[[], bool], scope: Scope
    ) -> bool:
        if condition is not None:
            return self.execute_block(body, scope) if condition else execute_else()
        initial_variables, branch_variables = scope.variables, []
        self._unknown_branch_depth += 1
        for execute_branch in (partial(self.execute_block, body, scope), execute_else):
            scope.variables = dict(initial_variables)
            if execute_branch():
                branch_variables.append(scope.variables)
        self._unknown_branch_depth -= 1
        return _join_variables(branch_variables, scope)

    def _execute_for(self, node: ast.For | ast.AsyncFor, scope: Scope) -> bool:
        def iter_iterations() -> Iterator[None]:
            for item in unroll_iterable(self.evaluate_expression(node.iter, scope)):
                self.assign_target(node.target, item, scope)
                yield None

        return self._execute_loop(node, iter_iterations(), scope)

    def _execute_while(self, node: ast.While, scope: Scope) -> bool:
        def iter_iterations() -> Iterator[None]:
            for _ in range(LOOP_UNROLL_COUNT):
                if evaluate_condition(self.evaluate_expression(node.test, scope)) is False:
                    return
                yield None

        return self._execute_loop(node, iter_iterations(), scope)

    def _execute_loop(
        self, node: ast.For | ast.AsyncFor | ast.While, iterations: Iterator[None], scope: Scope
    ) -> bool:
        """Interpret a loop. Advancing `iterations` prepares the next iteration."""
        exits: dict[type[ast.AST], list[_Variables]] = {ast.Break: []}
        self._loop_exits.append(exits)
        is_reachable = True
        for _ in iterations:
            exits[ast.Continue] = []
            end_variables = [scope.variables] if self.execute_block(node.body, scope) else []
            if not (is_reachable := _join_variables([*exits[ast.Continue], *end_variables], scope)):
                break
        self._loop_exits.pop()
        end_variables = [scope.variables] if is_reachable and self.execute_block(node.orelse, scope) else []
        return _join_variables([*exits[ast.Break], *end_variables], scope)

    def _exit_iteration(self, node: ast.Break | ast.Continue, scope: Scope) -> bool:
        self._loop_exits[-1][type(node)].append(dict(scope.variables))
        return False

    def _execute_with(self, node: ast.With | ast.AsyncWith, scope: Scope) -> bool:
        for item in node.items:
            if item.optional_vars:
                self.assign_target(
                    item.optional_vars, self.evaluate_expression(item.context_expr, scope), scope
                )
        return self.execute_block(node.body, scope)

    def _execute_try(self, node: ast.Try | ast.TryStar, scope: Scope) -> bool:
        """Interpret a `try`. Only an unconditional `raise` in its body is assumed to reach a handler."""
        return_count = len(scope.return_values)
        is_reachable = self.execute_block(node.body, scope)
        has_raised = not is_reachable and return_count == len(scope.return_values)
        if has_raised and node.handlers and type(node.body[-1]) is ast.Raise:
            is_reachable = self.execute_block(node.handlers[0].body, scope)
        elif is_reachable:
            is_reachable = self.execute_block(node.orelse, scope)
        return self.execute_block(node.finalbody, scope) and is_reachable

    def _declare_outer_names(self, node: ast.Global | ast.Nonlocal, scope: Scope) -> None:
        for name in node.names:
            outer_scope = scope.parent or scope
            while outer_scope.parent and (type(node) is ast.Global or name not in outer_scope.variables):
                outer_scope = outer_scope.parent
            scope.outer_scopes = {**(scope.outer_scopes or {}), name: outer_scope}

    def _define_function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope) -> None:
        scope.assign_name(
            node.name, self._apply_decorators(node.decorator_list, FunctionValue(node, scope), scope)
        )

    def _define_class(self, node: ast.ClassDef, scope: Scope) -> None:
        class_scope = Scope({}, scope)
        self.execute_block(node.body, class_scope)
        for member in class_scope.variables.values():
            if type(member) is FunctionValue and member.scope is class_scope:
                member.scope = scope
        bases = [self.evaluate_expression(base, scope) for base in node.bases]
        field_names = [ast.unparse(item.target) for item in node.body if type(item) is ast.AnnAssign]
        class_value = ClassValue(bases, class_scope.variables, field_names)
        scope.assign_name(node.name, self._apply_decorators(node.decorator_list, class_value, scope))

    def _apply_decorators(self, expressions: list[ast.expr], value: Any, scope: Scope) -> Any:
        """Apply the decorators that the program defines. An imported one does not change the computation."""
        for expression in reversed(expressions):
            decorator = self.evaluate_expression(expression, scope)
            if type(decorator) in (FunctionValue, ClassValue, InstanceValue, PartialValue):
                value = self.call_value(decorator, [value], {})
        return value

    def _execute_import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            if alias.name != STAR_IMPORT or prefix.startswith("torch."):
                path = alias.name if alias.asname else alias.name.partition(".")[0]
                scope.variables[alias.asname or path] = (prefix and get_named_constant(path)) or ImportedName(
                    prefix + path
                )


def _join_variables(states: list[_Variables], scope: Scope) -> bool:
    """Set the variables of `scope` to the join of `states`. Return False if there is none."""

    def join_pair(first: _Variables, second: _Variables) -> _Variables:
        return (
            first
            | second
            | {name: join_values(first[name], second[name]) for name in first if name in second}
        )

    if states:
        scope.variables = reduce(join_pair, states)
    return bool(states)


_STATEMENT_HANDLERS: dict[type[ast.AST], Callable[[AbstractInterpreter, Any, Scope], bool | None]] = {
    ast.Expr: AbstractInterpreter._execute_expression,
    ast.AugAssign: AbstractInterpreter._execute_augmented_assignment,
    ast.Return: AbstractInterpreter._execute_return,
    ast.If: AbstractInterpreter._execute_if,
    ast.Match: AbstractInterpreter._execute_match,
    ast.While: AbstractInterpreter._execute_while,
    ast.ClassDef: AbstractInterpreter._define_class,
    ast.Raise: lambda self, node, scope: False,
    **dict.fromkeys([ast.Assign, ast.AnnAssign], AbstractInterpreter._execute_assignment),
    **dict.fromkeys([ast.For, ast.AsyncFor], AbstractInterpreter._execute_for),
    **dict.fromkeys([ast.Break, ast.Continue], AbstractInterpreter._exit_iteration),
    **dict.fromkeys([ast.With, ast.AsyncWith], AbstractInterpreter._execute_with),
    **dict.fromkeys([ast.Try, ast.TryStar], AbstractInterpreter._execute_try),
    **dict.fromkeys([ast.Global, ast.Nonlocal], AbstractInterpreter._declare_outer_names),
    **dict.fromkeys([ast.FunctionDef, ast.AsyncFunctionDef], AbstractInterpreter._define_function),
    **dict.fromkeys([ast.Import, ast.ImportFrom], AbstractInterpreter._execute_import),
    # Python 3.12 added `TypeAlias`.
    **dict.fromkeys(
        [ast.Pass, ast.Assert, ast.Delete, getattr(ast, "TypeAlias", ast.Pass)],
        lambda self, node, scope: None,
    ),
}
