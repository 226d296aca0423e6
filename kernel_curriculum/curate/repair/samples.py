"""Finds the calls that take random samples for `get_inputs`, and infers their shapes from the source."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import libcst as cst

from .parsed_source import ParsedSource, find_assignments, find_identifiers

_UNIT_SAMPLERS = {"torch.rand", "torch.rand_like"}
_SAMPLERS = {*_UNIT_SAMPLERS, "torch.randn", "torch.randn_like", "torch.normal"}
_IN_PLACE_SAMPLERS = {"uniform_", "normal_"}
_FACTORIES = {"torch.rand", "torch.randn", "torch.empty", "torch.zeros", "torch.ones", "torch.FloatTensor"}
_INHERITED_KEYWORDS = {"dtype", "device", "generator"}
# A statement cannot be inserted before an expression inside these, since it may use their variables.
_NESTED_SCOPES = (cst.BaseComp, cst.Lambda, cst.IfExp, cst.BooleanOperation)
_MAX_LOOKUP_DEPTH = 8


@dataclass(frozen=True)
class TensorLayout:
    """What the source shows about a tensor.

    Attributes:
        sizes: The code of each dimension's size, or None if the number of dimensions is unknown.
        keywords: The code of the arguments that a tensor needs in order to be combined with this one.
    """

    sizes: list[str] | None = None
    keywords: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sample:
    """One call that returns a floating-point random tensor.

    Attributes:
        call: The call's node.
        parent: The node that contains the call.
        function: The top-level function that contains the call.
        line: The statement before which the sample's scale may be computed, or None if there is none.
        is_returned_directly: `get_inputs` builds nothing from the sample.
        is_uniform: The distribution is uniform.
        has_unit_range: The distribution is uniform on [0, 1).
    """

    call: cst.Call
    parent: cst.CSTNode
    function: cst.FunctionDef
    line: cst.SimpleStatementLine | None
    layout: TensorLayout
    is_returned_directly: bool
    is_uniform: bool
    has_unit_range: bool


def find_samples(source: ParsedSource) -> list[Sample]:
    """Return the samples in `get_inputs` and in the functions that only it uses, in source order."""
    input_names = _find_reachable_definitions(source, "get_inputs")
    model_names = _find_reachable_definitions(source, "Model", "get_init_inputs")
    return [
        sample
        for name, definition in source.definitions.items()
        if isinstance(definition, cst.FunctionDef)
        and (name == "get_inputs" or name in input_names - model_names)
        for sample in _SampleFinder(source, definition).iter_samples([definition])
    ]


def _find_reachable_definitions(source: ParsedSource, *root_names: str) -> set[str]:
    reached_names: set[str] = set()
    pending_names = set(root_names)
    while pending_names := (pending_names & source.definitions.keys()) - reached_names:
        reached_names |= pending_names
        code = "".join(source.get_code(source.definitions[name]) for name in pending_names)
        pending_names = find_identifiers(code)
    return reached_names


class _SampleFinder:
    def __init__(self, source: ParsedSource, function: cst.FunctionDef) -> None:
        self._source, self._function = source, function
        parameter_names = find_identifiers(source.get_code(function.params))
        self._variables = {
            name: value
            for name, value in find_assignments(source.module.body).items()
            if name not in parameter_names
        } | find_assignments(function.body.body)

    def iter_samples(self, path: list[cst.CSTNode]) -> Iterator[Sample]:
        """Yield the samples in the last node of `path`, which lists the nodes from the function down."""
        node = path[-1]
        if isinstance(node, cst.Call) and (sampler_name := self._get_sampler_name(node)):
            # A comparison makes a mask of a chosen density, and a statement discards the edited value.
            if not isinstance(path[-2], cst.Comparison | cst.ComparisonTarget | cst.Expr):
                yield self._create_sample(node, sampler_name, path)
            return
        for child in node.children:
            samples = list(self.iter_samples([*path, child]))
            yield from samples
            # In `a * b + c`, the later samples are usually the scale and the offset of the first.
            if samples and isinstance(node, cst.BinaryOperation):
                break

    def _get_sampler_name(self, call: cst.Call) -> str | None:
        if isinstance(call.func, cst.Attribute) and call.func.attr.value in _IN_PLACE_SAMPLERS:
            return call.func.attr.value
        name = self._source.get_qualified_name(call.func)
        return name if name in _SAMPLERS else None

    def _create_sample(self, call: cst.Call, sampler_name: str, path: list[cst.CSTNode]) -> Sample:
        lines = [node for node in path if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1]
        is_nested = any(isinstance(node, (*_NESTED_SCOPES, cst.SimpleStatementSuite)) for node in path)
        return Sample(
            call=call,
            parent=path[-2],
            function=self._function,
            line=lines[0] if lines and not is_nested else None,
            layout=self._infer_layout(call),
            is_returned_directly=self._is_returned_directly(path),
            is_uniform=sampler_name in (*_UNIT_SAMPLERS, "uniform_"),
            has_unit_range=sampler_name in _UNIT_SAMPLERS,
        )

    def _is_returned_directly(self, path: list[cst.CSTNode]) -> bool:
        """Return whether the last node of `path` is a returned item, itself or through a variable."""
        match path[-4:-1]:
            case [cst.Return(), cst.List() | cst.Tuple(), cst.Element()]:
                return True
            case [_, _, cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))])]:
                code = re.sub(r"#.*", "", self._source.get_code(self._function))
                is_returned = re.search(rf"return [\[(]?(\w+, )*{name}[,\])]", code)
                return bool(is_returned) and len(re.findall(rf"\b{name}\b", code)) == 2
        return False

    def _infer_layout(self, node: cst.BaseExpression, depth: int = 0) -> TensorLayout:
        if isinstance(node, cst.Name) and node.value in self._variables and depth < _MAX_LOOKUP_DEPTH:
            return self._infer_layout(self._variables[node.value], depth + 1)
        if not isinstance(node, cst.Call):
            return TensorLayout()
        if isinstance(node.func, cst.Attribute) and node.func.attr.value in _IN_PLACE_SAMPLERS:
            return self._infer_layout(node.func.value, depth)
        name = self._source.get_qualified_name(node.func)
        arguments = [argument for argument in node.args if not argument.keyword]
        keywords = {argument.keyword.value: argument.value for argument in node.args if argument.keyword}
        if any(argument.star == "**" for argument in arguments):
            return TensorLayout()
        inherited = [
            f"{keyword}={self._source.get_code(value)}"
            for keyword, value in keywords.items()
            if keyword in _INHERITED_KEYWORDS
        ]
        if name.endswith("_like") and arguments and not inherited:
            return self._infer_layout(arguments[0].value, depth)
        if "size" in keywords:
            sizes = self._infer_sizes(keywords["size"])
        elif name == "torch.normal" and len(arguments) == 3:
            sizes = self._infer_sizes(arguments[2].value)
        elif name not in _FACTORIES:
            sizes = None
        elif len(arguments) == 1 and not arguments[0].star:
            sizes = self._infer_sizes(arguments[0].value)
        else:
            sizes = self._join_sizes([(argument.value, bool(argument.star)) for argument in arguments])
        return TensorLayout(sizes, inherited)

    def _infer_sizes(self, node: cst.BaseExpression, depth: int = 0) -> list[str] | None:
        """Return the code of each item of a shape, or None if their number is unknown."""
        match node:
            case cst.Tuple(elements=items) | cst.List(elements=items):
                return self._join_sizes([(x.value, isinstance(x, cst.StarredElement)) for x in items], depth)
            case cst.Integer(value=size):
                return [size]
            case cst.BinaryOperation(left=left, operator=cst.Add(), right=right):
                is_sequence = any(isinstance(each, cst.Tuple | cst.List) for each in (left, right))
                return self._join_sizes([(left, True), (right, True)], depth) if is_sequence else None
            case cst.Name(value=name) if name in self._variables and depth < _MAX_LOOKUP_DEPTH:
                if isinstance(value := self._variables[name], cst.Integer):
                    return [name]
                sizes = None if isinstance(value, cst.Name) else self._infer_sizes(value, depth + 1)
                return sizes and [f"{name}[{index}]" for index in range(len(sizes))]
        return None

    def _join_sizes(self, items: list[tuple[cst.BaseExpression, bool]], depth: int = 0) -> list[str] | None:
        """Return the sizes of a shape whose items are one size, or several if they are unpacked."""
        sizes = []
        for node, is_unpacked in items:
            item_sizes = self._infer_sizes(node, depth) if is_unpacked else [self._source.get_code(node)]
            # A size that is random would differ if the edit evaluated it again.
            if item_sizes is None or re.search(r"rand\w*\(|choice\(", "".join(item_sizes)):
                return None
            sizes += item_sizes
        return sizes
