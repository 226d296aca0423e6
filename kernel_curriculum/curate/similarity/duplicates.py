"""Detection of programs with equal syntax trees.

Parsing is slow, so a regular-expression prefilter first groups the programs, and only those that share a
group are parsed.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from ...tasks.syntax import hash_syntax

# Q is a placeholder for either quote character.
_TRIPLE_QUOTED_STRING = r"QQQ[^\\Q]*+(?:(?:\\.|Q(?!QQ))[^\\Q]*+)*QQQ"
_SINGLE_QUOTED_STRING = r"Q[^\\Q\n]*+(?:\\.[^\\Q\n]*+)*Q"
_STRING = f"{_TRIPLE_QUOTED_STRING}|{_SINGLE_QUOTED_STRING}"
_COMMENT_OR_STRING_PATTERN = re.compile(
    "|".join([r"#[^\r\n]*", *(_STRING.replace("Q", quote) for quote in "\"'")]), re.DOTALL
)
# The minimum length excludes `pass`, `elif` and string prefixes, which can differ between duplicates.
_LONG_IDENTIFIER_PATTERN = re.compile(r"\b[A-Za-z]\w{4,}", re.ASCII)
_NUMBER = r"0[xXoObB][\da-fA-F_]+|\.?\d[\d_]*\.?[\d_]*(?:[eE][-+]?[\d_]+)?[jJ]?"
# Only numbers after `=` are matched: a bare number is a no-op statement, which can differ between duplicates.
_ASSIGNED_NUMBER_PATTERN = re.compile(rf"=[\s(\[\\]*+({_NUMBER})")


def compute_duplicate_keys(programs: Iterable[str]) -> dict[str, str]:
    """Map each program to a key that is equal for two programs only if their syntax trees are equal."""
    token_hashes = {code: _compute_token_hash(code) for code in set(programs)}
    program_counts = Counter(token_hashes.values())
    return {
        code: hash_syntax(code) if program_counts[token_hash] > 1 else code
        for code, token_hash in token_hashes.items()
    }


def _compute_token_hash(code: str) -> int:
    """Hash the long identifiers and assigned numbers of `code`.

    Duplicates always have equal hashes. Other programs rarely do, even if they only differ in a size.
    """
    stripped_code = _COMMENT_OR_STRING_PATTERN.sub(lambda match: "" if match[0][0] == "#" else "''", code)
    numbers = map(_parse_number, _ASSIGNED_NUMBER_PATTERN.findall(stripped_code))
    return hash((*_LONG_IDENTIFIER_PATTERN.findall(stripped_code), *numbers))


@lru_cache(maxsize=4096)
def _parse_number(literal: str) -> object:
    try:
        return ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        return None
