"""Models of torch functions, Python built-ins and operators, applied to abstract values."""

from functools import reduce
from typing import Any

from .abstract_values import (
    LOOP_UNROLL_COUNT,
    ClassValue,
    ExternalMethod,
    IndexRange,
    InstanceValue,
    LayerValue,
    ListLength,
    PartialValue,
    UnsupportedProgramError,
    unroll_iterable,
)
from .dataflow_graph import (
    WEIGHT,
    GraphNode,
    ImportedName,
    OpCall,
    UnionValue,
    apply_op,
    index_node,
    iter_nodes,
    join_values,
    resolve_layer,
)
from .scalars import UNKNOWN, UnknownValue, apply_scalar_function, is_number

_NON_TENSOR_FUNCTIONS = frozenset({"print", "type", "callable", "Size", "finfo", "iinfo"})
_WEIGHT_WRAPPERS = frozenset({"Parameter", "Buffer", "Variable", "weight_norm", "spectral_norm"})
# These return their first argument, or a callable that computes the same.
_TRANSPARENT_FUNCTIONS = frozenset(
    {"cache", "compile", "copy", "deepcopy", "nullcontext", "run", "script", "staticmethod", "trace", "vmap"}
)
_BUILTIN_TYPES = {
    "str": (str,), "bool": (bool,), "int": (int, bool), "float": (float,), "dict": (dict,), "list": (list,),
    "tuple": (list,), "Tensor": (GraphNode,),
}  # fmt: skip
_MAX_STRING_LENGTH = 10_000
"""A program can double a string in a loop."""
_CONTAINER_CLASSES = frozenset({"ModuleList", "ModuleDict", "ParameterList", "ParameterDict"})
_METHODS_RETURNING_SELF = frozenset(
    {"to", "cuda", "cpu", "float", "half", "double", "eval", "train", "requires_grad_"}
)


def call_imported_name(
    callee: ImportedName, args: list[Any], kwargs: dict[str, Any], in_forward: bool
) -> Any:
    """Return the abstract result of calling an imported or built-in function or class.

    A tensor that is created while `in_forward` is false is a weight.
    """
    name = callee.base_name
    if name in _NON_TENSOR_FUNCTIONS:
        return UNKNOWN
    if name in _TRANSPARENT_FUNCTIONS and args and callee.path != "torch.trace":
        return args[0]
    if not callee.path.startswith("torch.") and (result := _call_builtin(name, args)) is not NotImplemented:
        return result
    if name in _CONTAINER_CLASSES and not args and len(kwargs) == 1:
        args, kwargs = [*kwargs.values()], {}
    if name == "partial" and args:
        return PartialValue(args[0], args[1:], kwargs)
    if name in _WEIGHT_WRAPPERS:
        return args[0] if args and type(args[0]) in (LayerValue, InstanceValue, GraphNode) else WEIGHT
    if name == "Sequential":
        return [*args[0].values()] if args and type(args[0]) is dict else args
    if name in ("ModuleList", "ParameterList"):
        return _convert_to_list(args[0]) if args else []
    if name in ("ModuleDict", "ParameterDict", "OrderedDict", "dict"):
        return _convert_to_dict(args[0] if args else {}) | kwargs
    if name[:1].isupper() and not name.endswith("Tensor"):
        op, options = resolve_layer(name, args, kwargs)
        return LayerValue(OpCall(op, args, kwargs), options)
    is_torch_op = callee.path.startswith("torch.") and name != "device"
    if not is_torch_op and next(iter_nodes([args, kwargs]), None) is None:
        return apply_scalar_function(name, *args)
    return apply_op(name, args, kwargs) if in_forward else WEIGHT


def call_method(receiver: Any, name: str, args: list[Any], kwargs: dict[str, Any], in_forward: bool) -> Any:
    """Return the abstract result of a method of a tensor, list, dict or `nn.Module`.

    The result is `UNKNOWN` for a method that is not modeled.
    """
    if type(receiver) is GraphNode:
        if name == "where":
            return apply_op(name, [*args[:1], receiver, *args[1:]], kwargs)
        result = apply_op(name, [receiver, *args], kwargs)
        return result if in_forward or result is UNKNOWN else WEIGHT
    if name in ("register_forward_hook", "register_forward_pre_hook"):
        raise UnsupportedProgramError("a forward hook can change a layer's inputs or outputs")
    if type(receiver) is str and name in ("lower", "upper", "strip"):
        return getattr(receiver, name)()
    if name in _METHODS_RETURNING_SELF:
        return receiver
    if type(receiver) is list:
        return _call_list_method(receiver, name, args)
    if type(receiver) is dict:
        return _call_dict_method(receiver, name, args)
    if type(receiver) is InstanceValue:
        if name in ("register_buffer", "register_parameter", "add_module") and len(args) > 1:
            if type(receiver.base_layer) is list and name == "add_module":
                receiver.base_layer.append(args[1])
            receiver.attributes[str(args[0])] = args[1]
        elif name == "children":
            module_types = (LayerValue, InstanceValue, list)
            return [value for value in receiver.attributes.values() if type(value) in module_types]
    return UNKNOWN


def compare_values(left: Any, right: Any) -> bool | None:
    """Return whether two values are equal, or None if that is unknown or depends on a number."""
    if any(isinstance(value, UnknownValue | UnionValue | ExternalMethod) for value in (left, right)):
        return None
    if (
        any(value is None or type(value) is str for value in (left, right))
        or type(left) is type(right) is bool
    ):
        return type(left) is type(right) and left == right
    return None


def evaluate_isinstance(value: Any, classes: Any) -> bool | None:
    """Return the result of `isinstance(value, classes)`, or None if it is unknown."""
    results: list[bool | None] = []
    for class_value in classes if type(classes) is list else [classes]:
        expected_types = (
            _BUILTIN_TYPES.get(class_value.base_name) if type(class_value) is ImportedName else None
        )
        if type(value) is InstanceValue and type(class_value) is ClassValue:
            results.append(any(base is class_value for base in value.class_value.iter_ancestors()))
        elif expected_types and type(value) in expected_types:
            results.append(True)
        else:
            # A node can stand for a tuple of outputs, and a list for an `nn.Sequential`.
            is_known = value is None or type(value) is str or (expected_types and type(value) in (list, dict))
            results.append(False if is_known else None)
    return True if True in results else None if None in results else False


def apply_operator(op: str, *operands: Any) -> Any:
    """Return the abstract result of the Python operator whose torch name is `op`."""
    if any(type(operand) is GraphNode for operand in operands):
        return apply_op(op, operands, {})
    if op == "add" and {*map(type, operands)} in ({list}, {str}):
        total = operands[0] + operands[1]
        return UNKNOWN if type(total) is str and len(total) > _MAX_STRING_LENGTH else total
    if op == "mul" and type(operands[0]) is list:
        return operands[0] * LOOP_UNROLL_COUNT
    if op == "neg" and type(operands[0]) is int:
        return -operands[0]
    return (
        apply_op(op, operands, {})
        if any(iter_nodes(list(operands)))
        else apply_scalar_function(op, *operands)
    )


def get_item(container: Any, key: Any) -> Any:
    """Return the abstract value of `container[key]`. An unknown key gives the join of all items."""
    if type(container) is GraphNode:
        return index_node(container, key)
    if type(container) is list and container:
        # Loops are unrolled a fixed number of times, so an index can exceed the abstract list's length.
        if type(key) is slice:
            bounds = [bound if type(bound) is int else None for bound in (key.start, key.stop, key.step)]
            return container[bounds[0] : bounds[1] : bounds[2] or None] or container[-1:]
        if type(key) is int:
            return container[max(-len(container), min(key, len(container) - 1))]
        return reduce(join_values, container)
    if type(container) is dict and container:
        has_key = type(key) is str and key in container
        return container[key] if has_key else reduce(join_values, container.values())
    if type(container) is ImportedName and type(key) is str:
        return ImportedName(f"{container.path}.{key}")  # A function table, such as Transformers' ACT2FN.
    if type(container) is InstanceValue:
        if type(key) is str:
            return container.attributes.get(key, UNKNOWN)
        return get_item(container.base_layer, key)
    return UNKNOWN


def _call_builtin(name: str, args: list[Any]) -> Any:
    """Return the abstract result of a built-in function, or `NotImplemented` if it is not modeled."""
    match name, args:
        case "len", [list() as items] if not all(map(is_number, items)):
            return ListLength(length=len(items))
        case "str", [str() as text]:
            return text
        case "len" | "str", _:
            return UNKNOWN
        case "range", [ListLength(length=length)]:
            return IndexRange(length)
        case "range", _:
            return list(range(LOOP_UNROLL_COUNT))
        case "list" | "tuple" | "iter", _:
            return _convert_to_list(args[0]) if args else []
        case "next", [list() as items, *_] if items:
            return items.pop(0)
        case "chain", _:
            return [item for iterable in args for item in unroll_iterable(iterable)]
        case "getitem", [container, key]:
            return get_item(container, key)
        case "reversed", [iterable]:
            return unroll_iterable(iterable)[::-1]
        case "enumerate", [iterable, *_]:
            return [[index, item] for index, item in enumerate(unroll_iterable(iterable))]
        case "zip", _:
            return [list(items) for items in zip(*map(unroll_iterable, args), strict=False)]
        case "sum", [iterable, *start]:
            terms = [*iter_nodes(start), *unroll_iterable(iterable)] or [0]
            return reduce(lambda total, term: apply_operator("add", total, term), terms)
        case "hasattr", [InstanceValue() as instance, str(attribute)]:
            return attribute in instance.attributes or attribute in instance.class_value.members
        case "isinstance", [value, classes]:
            return UNKNOWN if (result := evaluate_isinstance(value, classes)) is None else result
    return NotImplemented


def _convert_to_list(iterable: Any) -> list[Any]:
    return list(iterable) if type(iterable) is list else unroll_iterable(iterable)


def _convert_to_dict(iterable: Any) -> dict[Any, Any]:
    if type(iterable) is dict:
        return iterable
    pairs = [item for item in unroll_iterable(iterable) if type(item) is list and len(item) == 2]
    return {key if type(key) is str else index: value for index, (key, value) in enumerate(pairs)}


def _call_list_method(items: list[Any], name: str, args: list[Any]) -> Any:
    if name in ("append", "add_module"):
        items.append(args[-1])
    elif name == "extend":
        items += unroll_iterable(args[0])
    elif name == "insert":
        items.insert(args[0] if type(args[0]) is int else len(items), args[1])
    elif name == "pop" and items:
        return items.pop(0 if args == [0] else -1)
    return UNKNOWN


def _call_dict_method(mapping: dict[Any, Any], name: str, args: list[Any]) -> Any:
    if name == "update" and args:
        mapping.update(_convert_to_dict(args[0]))
    elif name in ("get", "pop"):
        return get_item(mapping, args[0])
    views = {
        "keys": [*mapping],
        "values": [*mapping.values()],
        "items": [[*pair] for pair in mapping.items()],
    }
    return views.get(name, UNKNOWN)
