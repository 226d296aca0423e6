"""The task type, and the level that is derived from its `ops` label."""

import hashlib
import re
from typing import Any, Literal

import msgspec

Level = Literal["L1", "L2", "L3"]
"""The number of operators in a task's `ops` label: one for L1, two for L2, and three to five for L3."""
LEVELS: tuple[Level, ...] = ("L1", "L2", "L3")

_LEVEL_BY_OP_COUNT: dict[int | None, Level] = {1: "L1", 2: "L2", 3: "L3", 4: "L3", 5: "L3"}
_decode_ops = msgspec.json.Decoder(list[str]).decode
_QUOTED_NAME = r"""'[^'\\]*'|"[^"\\]*\""""
# NumPy separates the items with spaces, so `ast.literal_eval` would concatenate them.
_SEQUENCE_REPR_PATTERN = re.compile(rf"\s*[\[(]\s*(?:(?:{_QUOTED_NAME})[\s,]*)*[\])]\s*")


def parse_ops(value: object) -> list[str] | None:
    """Return the operator names in an `ops` value, which is a list of strings or its text.

    The text is JSON, or the `repr` of a list, a tuple or a NumPy array, which pandas writes to CSV.
    The result is None for any other value, including a string that contains only a name.
    """
    if isinstance(value, str):
        try:
            return _decode_ops(value)
        except msgspec.DecodeError:
            if not _SEQUENCE_REPR_PATTERN.fullmatch(value):
                return None
            return [name[1:-1] for name in re.findall(_QUOTED_NAME, value)]
    return value if isinstance(value, list) and all(isinstance(name, str) for name in value) else None


def get_level(op_count: int | None) -> Level | None:
    return _LEVEL_BY_OP_COUNT.get(op_count)


def hash_code(code: str) -> str:
    """Return the SHA-256 of a program's source code, which is stored as `code_sha256`."""
    return hashlib.sha256(code.encode()).hexdigest()


class Task(msgspec.Struct, frozen=True, gc=False):
    """One row of a source.

    Attributes:
        id: The task's id.
        code: The source code of the reference program.
        row: All columns of the row.
    """

    id: str
    code: str
    row: dict[str, Any] = {}

    @property
    def code_sha256(self) -> str:
        return hash_code(self.code)

    @property
    def ops(self) -> list[str] | None:
        return parse_ops(self.row.get("ops"))

    @property
    def level(self) -> Level | None:
        ops = self.ops
        return None if ops is None else get_level(len(ops))
