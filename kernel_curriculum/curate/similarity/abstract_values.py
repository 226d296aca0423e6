"""The abstract interpreter's scopes, and its representation of functions, classes and instances."""

import ast
import builtins
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .dataflow_graph import GraphNode, ImportedName, OpCall, UnionValue, index_node
from .scalars import UNKNOWN, UnknownValue, is_number

LOOP_UNROLL_COUNT = 2
"""The iterations of a loop whose length is a number. Like any size, a layer count is not compared."""
STAR_IMPORT = "*"
"""The variable that a module's scope has after `from torch... import *`."""
_MAX_LIST_ITEMS = 1_000
_Value = TypeVar("_Value")


class UnsupportedProgramError(Exception):
    """The program uses a construct that is not modeled, or exceeds a limit. The message names the cause."""


@dataclass(slots=True)
class Scope:
    variables: dict[str, Any]
    parent: "Scope | None" = None
    return_values: list[Any] = field(default_factory=list)
    """The value of each reachable `return` statement."""
    yielded_values: list[Any] | None = None
    outer_scopes: dict[str, "Scope"] | None = None
    """The scope of each name that is declared `global` or `nonlocal`."""

    def assign_name(self, name: str, value: Any) -> None:
        (self.outer_scopes.get(name, self) if self.outer_scopes else self).variables[name] = value

    def resolve_name(self, name: str) -> Any:
        if name in self.variables:
            return self.variables[name]
        if self.parent:
            return self.parent.resolve_name(name)
        is_from_torch = STAR_IMPORT in self.variables and not hasattr(builtins, name)
        return ImportedName(f"torch.{name}" if is_from_torch else name)


@dataclass(slots=True)
class FunctionValue:
    """A function, lambda or method that the program defines."""

    definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defining_class: "ClassValue | None" = None
    bound_args: tuple[Any, ...] = ()

    def has_decorator(self, name: str) -> bool:
        decorators = getattr(self.definition, "decorator_list", ())
        return any(type(decorator) is ast.Name and decorator.id == name for decorator in decorators)


@dataclass(slots=True, eq=False)
class ClassValue:
    """A class that the program defines."""

    bases: list[Any]
    members: dict[str, Any]
    field_names: list[str]
    """The annotated names in its body, which are the fields of a dataclass or a named tuple."""

    def iter_ancestors(self) -> Iterator[Any]:
        """Yield this class and then its base classes, including imported ones, depth first."""
        yield self
        for base in self.bases:
            yield from base.iter_ancestors() if type(base) is ClassValue else [base]


@dataclass(slots=True, eq=False)
class InstanceValue:
    """An instance of a class that the program defines."""

    class_value: ClassValue
    attributes: dict[str, Any] = field(default_factory=dict)
    base_layer: Any = None
    """The `nn` layer or container that the class extends. None if it only extends `nn.Module`."""


@dataclass(slots=True)
class SuperProxy:
    """The result of `super()`."""

    instance: InstanceValue
    current_class: ClassValue | None
    """Member lookup starts after this class, or at the instance's own class if None."""


@dataclass(slots=True)
class LayerValue:
    """An instance of an imported class: an `nn` layer or a configuration object."""

    constructor: OpCall
    options: list[str]


@dataclass(frozen=True, slots=True, eq=False)
class ListLength(UnknownValue):
    """The result of `len` for a list of layers or tensors. A `range` over it visits every item."""

    length: int = 0


@dataclass(slots=True)
class IndexRange:
    """A `range` whose length is known and is not a size."""

    length: int


@dataclass(slots=True)
class ExternalMethod:
    """A bound method that the program does not define."""

    receiver: Any
    name: str


@dataclass(slots=True)
class PartialValue:
    """The result of `functools.partial`."""

    callee: Any
    args: list[Any]
    kwargs: dict[str, Any]


def unroll_iterable(value: Any) -> list[Any]:
    """Return the items that a loop over `value` is interpreted with."""
    if type(value) is list and not (value and all(map(is_number, value))):
        return list(value)
    if type(value) is dict:
        return list(value)
    if type(value) is IndexRange:
        return list(range(value.length))
    if type(value) is GraphNode:
        return [index_node(value, index) for index in range(LOOP_UNROLL_COUNT)]
    if type(value) is UnionValue:
        return unroll_iterable(value.alternatives[0])
    if type(value) is InstanceValue and value.base_layer is not None:
        return unroll_iterable(value.base_layer)
    return [UNKNOWN] * LOOP_UNROLL_COUNT


def evaluate_condition(value: Any) -> bool | None:
    """Return the truth value of `value`, or None if it is unknown or depends on a number."""
    if value is None or type(value) in (bool, str, list, dict):
        return bool(value)
    return True if type(value) in (FunctionValue, ClassValue, InstanceValue, LayerValue) else None


def check_list_size(value: _Value) -> _Value:
    """Return `value`, unless it is a list that is too large to traverse.

    A program can double a list in a loop, or make a list contain itself.

    Raises:
        UnsupportedProgramError: The nested lists have more than `_MAX_LIST_ITEMS` items in total.
    """
    pending: list[object] = [value]
    item_count = 0
    while pending:
        if type(items := pending.pop()) is list:
            item_count += len(items)
            pending += items
        if item_count > _MAX_LIST_ITEMS:
            raise UnsupportedProgramError(f"a list has more than {_MAX_LIST_ITEMS:,} items")
    return value
