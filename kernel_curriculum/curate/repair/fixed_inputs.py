"""Edits a `get_inputs` that returns the same values on every call, so that it takes new samples."""

import re

import libcst as cst

from .parsed_source import (
    NotEditableError,
    ParsedSource,
    find_assignments,
    find_identifiers,
    to_indented_block,
)

_RANDOM_CALL_PATTERN = re.compile(r"\b(rand\w*|normal_?|uniform_?|bernoulli_?|multinomial)\(")
_SEED_CALL_PATTERN = re.compile(r"[\w.]*\b(manual_seed(_all)?|seed)\(\w+\)")


def resample_inputs(source: ParsedSource) -> str:
    """Return the code with its module-level samples moved into `get_inputs`, and its seed removed.

    Raises:
        NotEditableError: There is no such sample or seed.
    """
    function = source.definitions.get("get_inputs")
    if not isinstance(function, cst.FunctionDef):
        raise NotEditableError("get_inputs is not a top-level function")
    block = to_indented_block(function.body)
    kept_lines = [
        line
        for line in block.body
        if not (
            isinstance(line, cst.SimpleStatementLine)
            and _SEED_CALL_PATTERN.fullmatch("".join(map(source.get_code, line.body)))
        )
    ]
    moved_lines = _find_movable_samples(source, function)
    if not moved_lines and len(kept_lines) == len(block.body):
        raise NotEditableError("get_inputs sets no seed, and returns no sample that only it uses")
    match kept_lines:
        case [cst.SimpleStatementLine(body=[cst.Expr(value=cst.SimpleString())]), *_]:
            index = 1  # After the docstring.
        case _:
            index = 0
    kept_lines[index:index] = [
        line.with_changes(leading_lines=[each for each in line.leading_lines if each.comment])
        for line in moved_lines
    ]
    new_function = function.with_changes(body=block.with_changes(body=kept_lines))
    return source.render_code({function: new_function}, removed=moved_lines)


def _find_movable_samples(source: ParsedSource, function: cst.FunctionDef) -> list[cst.SimpleStatementLine]:
    """Return the module-level assignments of random values that nothing but `function` depends on."""
    lines_by_name: dict[str, cst.SimpleStatementLine] = {}
    for line in source.module.body:
        if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
            for name, value in find_assignments([line]).items():
                code = source.get_code(value)
                if _RANDOM_CALL_PATTERN.search(code) or lines_by_name.keys() & find_identifiers(code):
                    lines_by_name[name] = line
    while True:
        # A class is left out, since the parameters of `forward` usually have the same names as the inputs.
        other_words = {
            word
            for statement in source.module.body
            if statement not in (function, *lines_by_name.values())
            and not isinstance(statement, cst.ClassDef)
            for word in find_identifiers(source.get_code(statement))
        }
        if not (shared_names := lines_by_name.keys() & other_words):
            return sorted(lines_by_name.values(), key=source.module.body.index)
        lines_by_name = {name: line for name, line in lines_by_name.items() if name not in shared_names}
