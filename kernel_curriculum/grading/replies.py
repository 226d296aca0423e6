"""Extracts the candidate program from a model's reply, which is Markdown."""

import ast
import bisect
import builtins
import re
import symtable
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, fence

from ..tasks.syntax import parse_program

_FENCE = "```"
_MAX_NESTING_DEPTH = 8
_PYTHON_LABEL_PATTERN = re.compile(r"\W*(?:$|py|triton)", re.IGNORECASE)
_FENCE_AFTER_TEXT_PATTERN = re.compile(r"([^`]++)```+ ?\w*\s*$")
_CLOSING_TAG_PATTERN = re.compile(r"</(\w+)>")


class _Symbols(NamedTuple):
    """The module-level names of a block of valid Python."""

    assigned: frozenset[str]
    imported: frozenset[str]
    unresolved: frozenset[str]


class _CodeBlock(NamedTuple):
    """A code block. `symbols` is None if `code` is not valid Python."""

    code: str
    symbols: _Symbols | None
    has_python_label: bool = True


def get_reply_text(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """Return a completion's text. For a list of chat messages, that is the assistant's last message."""
    if isinstance(completion, str):
        return completion
    messages = [message for message in completion if message.get("role", "assistant") == "assistant"]
    content = (messages[-1].get("content") if messages else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def extract_code(reply: str, entry_point: str = "Model") -> str:
    """Return the candidate in a model's reply, ignoring everything up to the last `</think>` tag.

    The candidate is the last code block that defines the candidate's class. If that block uses a name that
    only another block defines, such as a kernel or an import, that block is included too.

    Args:
        reply: The model's reply: Markdown, or only code.
        entry_point: The name of the reference's class. The candidate's class is that name followed by `New`,
            or `ModelNew`.

    Returns:
        The candidate's code. It is empty if the reply does not define the class.
    """
    class_names = {"ModelNew", f"{entry_point}New"}
    text = textwrap.dedent(reply.rpartition("</think>")[2].removeprefix("\ufeff").replace("\r\n", "\n"))
    blocks = [_CodeBlock(text, _find_symbols(text))]
    if blocks[0].symbols is None:
        blocks = list(_iter_code_blocks(text, _MAX_NESTING_DEPTH))
    for index in reversed(range(len(blocks))):
        if _defines_class(blocks[index], class_names):
            return "\n".join(block.code for block in _resolve_dependencies(blocks, index, class_names))
    # If the prompt ends with an opening fence, the reply has only the closing one.
    for section in reversed(text.split(_FENCE)):
        if any(f"class {name}" in section for name in class_names):
            return _strip_enclosing_tags(section)
    return ""


def _parse_text_line(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Replace markdown-it's paragraph rule, so that a code block can follow text without a blank line.

    The opening fence can even be on the same line as the text, as in `<answer>```python`.
    """
    line_start = state.bMarks[start_line] + state.tShift[start_line]
    state.line = start_line + 1
    if match := _FENCE_AFTER_TEXT_PATTERN.match(state.src, line_start, state.eMarks[start_line]):
        state.tShift[start_line] += len(match[1])
        fence(state, start_line, end_line, silent)
    return True


# The "zero" preset has no HTML blocks, which would contain a fence that follows a tag such as `<answer>`.
_markdown_parser = MarkdownIt("zero").enable(["blockquote", "code", "fence", "list"])
_markdown_parser.block.ruler.at("paragraph", _parse_text_line)


def _iter_code_blocks(text: str, max_depth: int) -> Iterator[_CodeBlock]:
    for token in _markdown_parser.parse(text):
        if token.type not in ("fence", "code_block"):
            continue
        code, remaining_text = textwrap.dedent(token.content), ""
        symbols = _find_symbols(code)
        if symbols is None and _FENCE in code:
            # This fence either closes the block but shares its line with text, or opens a nested block.
            code, _, remaining_text = code.partition(_FENCE)
            if not code.strip() or remaining_text[:1].isalpha():
                remaining_text = _FENCE + remaining_text
            symbols = _find_symbols(code)
        yield _CodeBlock(code, symbols, bool(_PYTHON_LABEL_PATTERN.match(token.info)))
        if remaining_text and max_depth:
            yield from _iter_code_blocks(remaining_text, max_depth - 1)


def _find_symbols(code: str) -> _Symbols | None:
    try:
        # `symtable` takes only text, and would print a warning for each invalid escape in the original.
        module_table = symtable.symtable(ast.unparse(parse_program(code)), "<reply>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    assigned, imported, referenced = set(), set(), set()
    tables = [module_table]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is module_table or symbol.is_global():
                name = symbol.get_name()
                if symbol.is_assigned():
                    assigned.add(name)
                if symbol.is_imported():
                    imported.add(name)
                if symbol.is_referenced():
                    referenced.add(name)
    unresolved = referenced - assigned - imported - vars(builtins).keys()
    return _Symbols(frozenset(assigned), frozenset(imported), frozenset(unresolved))


def _defines_class(block: _CodeBlock, class_names: set[str]) -> bool:
    if block.symbols is None:
        # An answer with a syntax error is still the answer, so that an earlier draft is not graded instead.
        return block.has_python_label and any(f"class {name}" in block.code for name in class_names)
    return not class_names.isdisjoint(block.symbols.assigned)


def _resolve_dependencies(
    blocks: list[_CodeBlock], main_index: int, class_names: set[str]
) -> list[_CodeBlock]:
    """Return a block and the blocks that define its unresolved names, transitively, in the reply's order."""
    indices_by_name = defaultdict(list)
    for index, (_, symbols, _) in enumerate(blocks):
        # A block that uses the candidate's class without defining it is a usage example.
        if symbols and class_names.isdisjoint(symbols.unresolved | symbols.imported):
            for name in symbols.assigned | symbols.imported:
                indices_by_name[name].append(index)
    required_indices, pending_indices = {main_index}, [main_index]
    while pending_indices:
        index = pending_indices.pop()
        symbols = blocks[index].symbols
        for name in symbols.unresolved if symbols else ():
            if defining_indices := indices_by_name.get(name):
                # The closest definition before the block, or else the first one after it.
                dependency_index = defining_indices[max(bisect.bisect(defining_indices, index) - 1, 0)]
                if dependency_index not in required_indices:
                    required_indices.add(dependency_index)
                    pending_indices.append(dependency_index)
    return [blocks[index] for index in sorted(required_indices)]


def _strip_enclosing_tags(text: str) -> str:
    """Return the content of the innermost element that contains a class, such as `<answer>`, or `text`."""
    if closing_tag := _CLOSING_TAG_PATTERN.search(text, text.rfind("class ")):
        return textwrap.dedent(text[: closing_tag.start()].rpartition(f"<{closing_tag[1]}>")[2])
    return text
