"""Writes an `InputEdit` into `get_inputs`."""

import itertools
from collections import Counter

import libcst as cst

from ...findings.perturbations import GROUP_DIMENSIONS, Group, UniformDomain
from .edits import InputEdit
from .parsed_source import NotEditableError, ParsedSource, find_assignments, find_identifiers
from .samples import Sample, find_samples

_MAX_LINE_LENGTH = 100


def edit_inputs(source: ParsedSource, edit: InputEdit) -> dict[cst.CSTNode, cst.BaseStatement]:
    """Return the new version of each top-level function in which `edit` changes a sample.

    Raises:
        NotEditableError: `edit` changes no sample.
    """
    samples = find_samples(source)
    if not edit.includes_unbatched:
        samples = _select_batched_samples(samples)
    rewriter = _SampleRewriter(source, edit, samples)
    if not rewriter.expressions:
        raise NotEditableError("get_inputs calls no torch function that samples floating-point values")
    functions = dict.fromkeys(sample.function for sample in samples)
    return {function: cst.ensure_type(function.visit(rewriter), cst.FunctionDef) for function in functions}


def _select_batched_samples(samples: list[Sample]) -> list[Sample]:
    """Return the samples that may have the same first dimension as the first sample."""
    if not (samples and (first_sizes := samples[0].layout.sizes)):
        return samples
    return [x for x in samples if x.layout.sizes is None or x.layout.sizes[:1] == first_sizes[:1]]


class _SampleRewriter(cst.CSTTransformer):
    """Replaces samples by expressions. In a long line, a random scale and offset become variables.

    Attributes:
        expressions: The expression that replaces each sample's call.
    """

    def __init__(self, source: ParsedSource, edit: InputEdit, samples: list[Sample]) -> None:
        self._source, self._edit = source, edit
        self._used_names = set(find_assignments(source.module.body)).union(
            *(find_identifiers(source.get_code(sample.function)) for sample in samples)
        )
        self._has_one_sample = len(samples) == 1
        self._sample_counts = Counter(sample.line for sample in samples)
        self._assignments: dict[cst.CSTNode, list[cst.SimpleStatementLine]] = {}
        self.expressions: dict[cst.CSTNode, cst.BaseExpression] = {}
        for sample in samples:
            if (expression := self._build_expression(sample)) is not sample.call:
                self.expressions[sample.call] = expression

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        return self.expressions.get(original_node, updated_node)

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement | cst.FlattenSentinel[cst.BaseStatement]:
        if original_node not in self._assignments:
            return updated_node
        # The comments above the statement stay above all of its new lines.
        first, *others = self._assignments[original_node]
        first = first.with_changes(leading_lines=updated_node.leading_lines)
        return cst.FlattenSentinel([first, *others, updated_node.with_changes(leading_lines=())])

    def _build_expression(self, sample: Sample) -> cst.BaseExpression:
        """Return the edited sample. It contains the call's own nodes, which keep their whitespace."""
        edit, call = self._edit, sample.call
        domain: UniformDomain = "real"
        if sample.is_uniform:
            domain = edit.uniform_domain or ("real" if sample.is_returned_directly else "positive")
        if sample.has_unit_range and domain == "real" and not (edit.offset or edit.scale_group):
            # The usual way to get values of both signs.
            name = self._source.get_qualified_name(call.func).replace("rand", "randn")
            call = call.with_changes(func=cst.parse_expression(self._source.format_name(name)))
        if not (suffix := self._format_suffix(sample, domain)):
            return call
        expression = _replace_first_operand(cst.parse_expression(f"sample{suffix}"), call)
        match sample.parent:
            case cst.BinaryOperation(left=sample.call, operator=cst.Add() | cst.Subtract()):
                return expression
            case cst.Attribute() | cst.Subscript() | cst.UnaryOperation() | cst.BinaryOperation():
                return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return expression

    def _format_suffix(self, sample: Sample, domain: UniformDomain) -> str:
        """Return the code that follows the sample's call, such as ` * 4 + 1`, or "" if there is none."""
        edit = self._edit
        scale = f"{edit.scale:g}" if edit.scale != 1 else ""
        if edit.scale_group:
            groups: list[Group] = ["draw", edit.scale_group] if edit.has_draw_factor else [edit.scale_group]
            draw = " * ".join(dict.fromkeys(self._format_draw("rand", sample, group) for group in groups))
            scale = f"{edit.min_scale:g} + {edit.scale - edit.min_scale:g} * {draw}"
        if domain == "unit":
            exponent = f"(1 / ({scale}))" if edit.scale_group else f"{1 / edit.scale:g}"
            return f" ** {exponent}" if scale and sample.has_unit_range else ""

        offset = f"{edit.offset:g}" if edit.offset and domain == "real" else ""
        if edit.offset_group and offset:
            draw = self._format_draw("randn", sample, edit.offset_group)
            offset = draw if edit.offset == 1 else f"{offset} * {draw}"

        is_too_long = self._get_line_length(sample) + len(scale + offset) > _MAX_LINE_LENGTH
        if edit.scale_group:
            scale = self._assign_variable(sample, "scale", scale) if is_too_long else f"({scale})"
        if edit.offset_group and offset and is_too_long:
            offset = self._assign_variable(sample, "offset", offset)
        return (scale and f" * {scale}") + (offset and f" + {offset}".replace("+ -", "- "))

    def _format_draw(self, function_name: str, sample: Sample, group: Group) -> str:
        """Return a call that draws one value for each group, in a shape that broadcasts with the sample."""
        sizes, dimension = sample.layout.sizes, GROUP_DIMENSIONS[group]
        if not sizes:
            shape = ["()"]  # A tensor without dimensions changes neither the shape nor the dtype.
        elif dimension is None or len(sizes) == 1:
            shape = ["1"]
        else:
            size, *later_sizes = sizes[dimension:]
            shape = [size, *["1"] * len(later_sizes)]
        arguments = ", ".join([*shape, *sample.layout.keywords])
        return f"{self._source.format_name(f'torch.{function_name}')}({arguments})"

    def _get_line_length(self, sample: Sample) -> int:
        """Return the length of the sample's statement, or 0 if no variable can be assigned before it."""
        return len(self._source.get_code(sample.line.body[0])) + 12 if sample.line else 0

    def _assign_variable(self, sample: Sample, base_name: str, value: str) -> str:
        """Assign `value` to a new variable before the sample's statement, and return the variable."""
        if sample.line is None:
            return f"({value})"
        preferred_names = [base_name] if self._has_one_sample else []
        match sample.line.body[0]:
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=target_name))]) if (
                self._sample_counts[sample.line] == 1
            ):
                preferred_names.append(f"{target_name}_{base_name}")
            case _ if self._has_one_sample:
                preferred_names.append(f"input_{base_name}")
        names = itertools.chain(preferred_names, (f"{base_name}{index}" for index in itertools.count(1)))
        name = next(name for name in names if name not in self._used_names)
        self._used_names.add(name)
        assignment = cst.ensure_type(cst.parse_statement(f"{name} = {value}"), cst.SimpleStatementLine)
        self._assignments.setdefault(sample.line, []).append(assignment)
        return name


def _replace_first_operand(expression: cst.BaseExpression, operand: cst.Call) -> cst.BaseExpression:
    if isinstance(expression, cst.BinaryOperation):
        return expression.with_changes(left=_replace_first_operand(expression.left, operand))
    return operand
