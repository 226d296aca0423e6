"""Abstract evaluation of calls and attribute access, including the program's own functions and classes."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import count
from typing import Any

from .abstract_values import (
    ClassValue,
    ExternalMethod,
    FunctionValue,
    InstanceValue,
    LayerValue,
    PartialValue,
    Scope,
    SuperProxy,
    UnsupportedProgramError,
    check_list_size,
    evaluate_condition,
    unroll_iterable,
)
from .dataflow_graph import (
    WEIGHT,
    GraphNode,
    ImportedName,
    OpCall,
    UnionValue,
    apply_layer,
    apply_op,
    index_node,
    iter_nodes,
    join_values,
)
from .library_models import call_imported_name, call_method
from .scalars import UNKNOWN, UnknownValue, get_named_constant

SUPER_VARIABLE = "<super>"
"""The variable of a method's scope that stores the value of `super()`."""
_MAX_STEP_COUNT = 50_000
_NAMED_TUPLE_INDICES = {"values": 0, "indices": 1, "output": 0, "loss": 1}
_METADATA_ATTRIBUTES = frozenset({"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad"})
_NON_LAYER_BASES = frozenset({"Module", "object", "dict", "ABC", "Generic", "NamedTuple"})
_WEIGHT_NAME_PARTS = ("weight", "bias", "running_")


class CallEvaluator(ABC):
    """The part of the abstract interpreter that resolves callees and attributes.

    Attributes:
        in_forward: Whether the model's `forward` has started. A tensor created earlier is a weight.
        line_number: The line of the statement that started last.
    """

    def __init__(self) -> None:
        self.in_forward = False
        self.line_number = 0
        self._step_count = 0
        self._input_indices = count()

    @abstractmethod
    def execute_block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        """Interpret `statements`, and return False if every path through them returns or raises."""

    @abstractmethod
    def evaluate_expression(self, expression: ast.expr, scope: Scope) -> Any:
        """Return the abstract value of `expression`."""

    def create_input_nodes(self, value: Any) -> Any:
        """Replace each tensor in the nested `value` with a new model input."""
        if type(value) is list:
            return [self.create_input_nodes(item) for item in value]
        if type(value) is dict:
            return {key: self.create_input_nodes(item) for key, item in value.items()}
        return (
            GraphNode("<input>", "input", (next(self._input_indices),)) if any(iter_nodes(value)) else value
        )

    def call_value(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Return the abstract result of `callee(*args, **kwargs)`.

        Raises:
            UnsupportedProgramError: `forward` passes a tensor to a callee that is not modeled.
        """
        self._count_step()
        if type(callee) is ImportedName:
            return self._call_imported_name(callee, args, kwargs)
        if type(callee) is FunctionValue:
            return self._call_function(callee, [*callee.bound_args, *args], kwargs)
        match callee:
            case ExternalMethod(SuperProxy(instance) as proxy, "__init__"):
                bases = [base for base in instance.class_value.iter_ancestors() if type(base) is ImportedName]
                if bases and bases[0].base_name not in _NON_LAYER_BASES:
                    instance.base_layer = self.call_value(bases[0], args, kwargs)
                elif proxy.current_class is None:
                    instance.attributes.update(
                        zip(instance.class_value.field_names, args, strict=False), **kwargs
                    )
                return None
            case LayerValue():
                return apply_layer(callee.constructor, callee.options, args, kwargs)
            case ExternalMethod(SuperProxy(instance) | (InstanceValue() as instance), "forward"):
                return self.call_value(instance.base_layer, args, kwargs)
            case ExternalMethod(ClassValue() as autograd_function, "apply"):
                forward = self.get_attribute(autograd_function, "forward")
                return self.call_value(forward, [InstanceValue(autograd_function), *args], kwargs)
            case ExternalMethod(LayerValue() | list(), "forward") | ExternalMethod(_, "__call__"):
                return self.call_value(callee.receiver, args, kwargs)
            case ExternalMethod(receiver, name):
                result = call_method(receiver, name, args, kwargs, self.in_forward)
                is_modeled = (
                    type(check_list_size(receiver)) in (GraphNode, list, dict) or result is not UNKNOWN
                )
                return result if is_modeled else self._call_inherited_method(receiver, name, args)
            case PartialValue():
                return self.call_value(callee.callee, [*callee.args, *args], callee.kwargs | kwargs)
            case ClassValue():
                instance = InstanceValue(callee)
                self.call_value(self.get_attribute(SuperProxy(instance, None), "__init__"), args, kwargs)
                return instance
            case InstanceValue():
                name = "__call__" if "__call__" in callee.class_value.members else "forward"
                return self.call_value(self.get_attribute(callee, name), args, kwargs)
            case list() if args:  # `nn.Sequential` is modeled as a list.
                return reduce(lambda tensor, layer: self.call_value(layer, [tensor], {}), callee, args[0])
            case UnionValue(alternatives):
                results = [
                    self.call_value(alternative, args, kwargs)
                    for alternative in alternatives
                    if evaluate_condition(alternative) is not False
                ]
                return reduce(join_values, results) if results else UNKNOWN
        if self.in_forward and any(iter_nodes([args, kwargs])):
            raise UnsupportedProgramError("a tensor is passed to a callable that is chosen at run time")
        return UNKNOWN

    def get_attribute(self, owner: Any, name: str) -> Any:
        """Return the abstract value of `owner.name`. An unresolved attribute is assumed to be a method."""
        if type(owner) is ImportedName:
            return get_named_constant(name) or ImportedName(f"{owner.path}.{name}")
        if type(owner) is InstanceValue and name in owner.attributes:
            return owner.attributes[name]
        match owner:
            case GraphNode() if name in _METADATA_ATTRIBUTES:
                return UNKNOWN
            case GraphNode() if name in _NAMED_TUPLE_INDICES:
                return index_node(owner, _NAMED_TUPLE_INDICES[name])
            case GraphNode() if name in ("T", "mT", "data", "real", "imag"):
                return call_method(owner, name, [], {}, self.in_forward)
            case InstanceValue() | SuperProxy() | ClassValue() if (
                member := self._find_class_member(owner, name)
            ) is not UNKNOWN:
                return member
            case InstanceValue(base_layer=LayerValue() as layer) if name in ("bias", "eps"):
                return self.get_attribute(layer, name)
            case LayerValue() if name == "eps":
                return UnknownValue(0.0)
            case LayerValue(options=options) if name == "bias" and "no-bias" in options:
                return None
            case LayerValue(OpCall(kwargs=fields)) | (dict() as fields) if name in fields and name != "bias":
                return fields[name]
            case LayerValue() | InstanceValue() if any(part in name for part in _WEIGHT_NAME_PARTS):
                return WEIGHT
            case UnionValue(alternatives):
                return reduce(join_values, [self.get_attribute(value, name) for value in alternatives])
        return ExternalMethod(owner, name)

    def _call_imported_name(self, callee: ImportedName, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Evaluate the library functions that call one of their arguments, and delegate the others."""
        match callee.base_name, args:
            case "checkpoint", [function, *inputs]:
                return self.call_value(function, inputs, {})
            case "checkpoint_sequential", [layers, _, tensor]:
                return self.call_value(layers, [tensor], {})
            case "map", [function, *iterables]:
                rows = zip(*map(unroll_iterable, iterables), strict=False)
                return [self.call_value(function, list(row), {}) for row in rows]
            case "reduce", [function, iterable, *initial]:
                items = [*initial, *unroll_iterable(iterable)]
                return reduce(lambda total, item: self.call_value(function, [total, item], {}), items)
        result = call_imported_name(callee, args, kwargs, self.in_forward)
        if type(result) is GraphNode and self.in_forward:
            for argument in (*args, *kwargs.values()):
                if type(argument) in (FunctionValue, PartialValue, LayerValue):
                    raise UnsupportedProgramError(f"`{callee.path}` receives a function")
        return result

    def _find_class_member(self, owner: InstanceValue | SuperProxy | ClassValue, name: str) -> Any:
        """Look up `name` in the class hierarchy and bind it. Return `UNKNOWN` if no class defines it."""
        receiver = owner.instance if isinstance(owner, SuperProxy) else owner
        ancestors = (receiver if isinstance(receiver, ClassValue) else receiver.class_value).iter_ancestors()
        if isinstance(owner, SuperProxy) and owner.current_class:
            while next(ancestors, owner.current_class) is not owner.current_class:
                pass
        for ancestor in ancestors:
            if type(ancestor) is ClassValue and name in ancestor.members:
                member = ancestor.members[name]
                if type(member) is not FunctionValue or member.has_decorator("staticmethod"):
                    return member
                is_unbound = isinstance(receiver, ClassValue) and not member.has_decorator("classmethod")
                bound_args = () if is_unbound else (receiver,)
                method = FunctionValue(member.definition, member.scope, ancestor, bound_args)
                return self.call_value(method, [], {}) if member.has_decorator("property") else method
        return UNKNOWN

    def _call_inherited_method(self, receiver: Any, name: str, args: list[Any]) -> Any:
        """Treat a method of an imported layer, such as `Conv2d._conv_forward`, as a separate operator."""
        if not self.in_forward or not any(iter_nodes(args)) or name.startswith(("register_", "save_")):
            return UNKNOWN
        layer = receiver.base_layer if type(receiver) is InstanceValue else receiver
        if type(layer) is not LayerValue:
            raise UnsupportedProgramError(f"the definition of the method `{name}` is unknown")
        return apply_op(f"{layer.constructor.op}.{name}", args, {})

    def _call_function(self, function: FunctionValue, args: list[Any], kwargs: dict[str, Any]) -> Any:
        signature, body = function.definition.args, function.definition.body
        positional_names = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        parameter_names = [*positional_names, *(parameter.arg for parameter in signature.kwonlyargs)]
        variables = dict(zip(positional_names, args, strict=False)) | kwargs
        if len(variables) < len(parameter_names) or kwargs:
            required_count = len(positional_names) - len(signature.defaults)
            defaults = [*[None] * required_count, *signature.defaults, *signature.kw_defaults]
            for name, default in zip(parameter_names, defaults, strict=True):
                if name not in variables:
                    placeholder = self.create_input_nodes(WEIGHT) if self.in_forward else UNKNOWN
                    variables[name] = (
                        placeholder if default is None else self.evaluate_expression(default, function.scope)
                    )
        if signature.vararg:
            variables[signature.vararg.arg] = args[len(positional_names) :]
        if signature.kwarg:
            variables[signature.kwarg.arg] = {
                name: value for name, value in kwargs.items() if name not in parameter_names
            }
        if function.defining_class and args and type(args[0]) is InstanceValue:
            variables[SUPER_VARIABLE] = SuperProxy(args[0], function.defining_class)
        scope = Scope(variables, function.scope)
        if not isinstance(body, list):
            return self.evaluate_expression(body, scope)
        self.execute_block(body, scope)
        if scope.yielded_values is not None:
            return scope.yielded_values
        return reduce(join_values, scope.return_values) if scope.return_values else None

    def _count_step(self) -> None:
        self._step_count += 1
        if self._step_count > _MAX_STEP_COUNT:
            raise UnsupportedProgramError(f"the analysis takes more than {_MAX_STEP_COUNT:,} steps")
