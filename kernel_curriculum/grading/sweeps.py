"""Sweeps, which generate variants of a task and its candidates by replacing top-level constants."""

import ast
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError
from ..tasks.syntax import parse_program
from .candidate_reader import Candidate
from .report import DEFAULT_SIZE_LABEL
from .task_matcher import GradingTask

MAX_COMBINATIONS = 4096


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A candidate and its reference, with one combination of swept constants substituted into both.

    Attributes:
        size_label: The swept constants of the task as text, or `DEFAULT_SIZE_LABEL` if there are none.
        constants: The value of each swept constant that the task or this candidate defines.
    """

    task: GradingTask
    candidate: Candidate
    candidate_code: str
    reference_code: str
    size_label: str = DEFAULT_SIZE_LABEL
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.candidate.name} {_format_constants(self.constants)}".strip()


def parse_sweeps(options: Sequence[str]) -> dict[str, list[Any]]:
    """Parse `--sweep` options of the form `NAME=V1,V2`.

    The values are Python literals, such as `4`, `(2, 2)` or `'tanh'`. If they do not parse as literals, they
    are read as unquoted strings.
    """
    values_by_name: dict[str, list[Any]] = {}
    for option in options:
        name, _, values_text = (part.strip() for part in option.partition("="))
        if not name.isidentifier() or not values_text.strip(",") or name in values_by_name:
            raise UsageError(
                f"Invalid option --sweep {option}. Specify each constant once and with at least one value, "
                "as in --sweep WARPS=4,8,16."
            )
        try:
            values_by_name[name] = ast.literal_eval(f"[{values_text}]")
        except (ValueError, SyntaxError, TypeError):
            values_by_name[name] = [value.strip() for value in values_text.split(",")]
    return values_by_name


def build_variants(
    task: GradingTask, candidates: Sequence[Candidate], sweep: Mapping[str, Sequence[Any]]
) -> list[Variant]:
    """Return one variant for each candidate and each combination of the constants that apply to it.

    A swept constant of the task is a problem size. It is also replaced in each candidate that defines it.

    Args:
        task: The task of all candidates.
        candidates: The candidates.
        sweep: The values of each swept constant.

    Raises:
        UsageError: A constant is undefined or has no values, or there are too many combinations.
    """
    task_constants = _find_constant_names(task.code)
    constants_by_candidate = {candidate: _find_constant_names(candidate.code) for candidate in candidates}
    _check_sweep(sweep, task_constants.union(*constants_by_candidate.values()))
    variants = []
    for candidate in candidates:
        defined_names = task_constants | constants_by_candidate[candidate]
        applicable_sweep = {name: values for name, values in sweep.items() if name in defined_names}
        for constants in _list_combinations(applicable_sweep):
            sizes = {name: value for name, value in constants.items() if name in task_constants}
            variants.append(
                Variant(
                    task=task,
                    candidate=candidate,
                    candidate_code=replace_constants(candidate.code, constants),
                    reference_code=replace_constants(task.code, constants),
                    size_label=_format_constants(sizes) or DEFAULT_SIZE_LABEL,
                    constants=constants,
                )
            )
    return variants


def replace_constants(code: str, constants: Mapping[str, Any]) -> str:
    """Replace the values of top-level constants in the source text, so that line numbers do not change."""
    replacements = [(node, constants[name]) for name, node in _iter_assignments(code) if name in constants]
    if not replacements:
        return code
    # AST column offsets count UTF-8 bytes.
    source = code.removeprefix("\ufeff").encode()
    line_offsets = [0, *itertools.accumulate(map(len, source.splitlines(keepends=True)))]
    # Replacing from the end keeps the preceding offsets valid.
    replacements.sort(key=lambda replacement: (-replacement[0].lineno, -replacement[0].col_offset))
    for node, value in replacements:
        end_line_number = node.end_lineno or node.lineno
        start_offset = line_offsets[node.lineno - 1] + node.col_offset
        end_offset = line_offsets[end_line_number - 1] + (node.end_col_offset or 0)
        line_breaks = "\n" * (end_line_number - node.lineno)
        literal = f"({value!r}{line_breaks})" if line_breaks else repr(value)
        source = source[:start_offset] + literal.encode() + source[end_offset:]
    return source.decode()


def _check_sweep(sweep: Mapping[str, Sequence[Any]], defined_names: set[str]) -> None:
    if undefined_names := [name for name in sweep if name not in defined_names]:
        raise UsageError(
            f"Neither the task nor a candidate assigns {undefined_names[0]} at the top level. "
            f"These constants can be swept: {', '.join(sorted(defined_names)) or 'none'}."
        )
    if empty_names := [name for name, values in sweep.items() if not values]:
        raise UsageError(f"The swept constant {empty_names[0]} has no values. Specify at least one value.")


def _list_combinations(sweep: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    if (combination_count := math.prod(map(len, sweep.values()))) > MAX_COMBINATIONS:
        raise UsageError(
            f"The sweep has {combination_count:,} combinations, and the limit is {MAX_COMBINATIONS:,}. "
            "Sweep fewer values at a time."
        )
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def _format_constants(constants: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in constants.items())


def _find_constant_names(code: str) -> set[str]:
    return {name for name, _ in _iter_assignments(code)}


def _iter_assignments(code: str) -> Iterator[tuple[str, ast.expr]]:
    """Yield the name and the value node of each top-level assignment."""
    try:
        statements = parse_program(code).body
    except SyntaxError:
        return  # The syntax error is reported in the program's grade.
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                yield from _unpack_assignment(target, value)


def _unpack_assignment(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match target, value:
        # Triton requires a wrapper around global constants: `BLOCK = tl.constexpr(64)`.
        case ast.Name(id=name), ast.Call(func=ast.Attribute(attr="constexpr"), args=[wrapped_value]):
            yield name, wrapped_value
        case ast.Name(id=name), _:
            yield name, value
        case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
            for element_target, element_value in zip(targets, values, strict=True):
                yield from _unpack_assignment(element_target, element_value)
