"""`TableRow`, which every table reader returns."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from ..errors import KcurError, Problem
from ..utils.strict_json import JsonObject


class TableRow(msgspec.Struct, frozen=True, gc=False):
    """One row of a table, with its location for error messages."""

    values: JsonObject
    file: str
    line: int | None = None
    """The number of the row's first line, or None if the format has no lines."""
    base64_columns: frozenset[str] = frozenset()
    """The dotted names of the binary columns that are not UTF-8 text, and were encoded as base64."""

    def create_problem(self, row_index: int, code: str, message: str, hint: str) -> Problem:
        """Return a `Problem` located at this row's line, or at `row_index` if the row has no line number."""
        return Problem(
            code, message if self.line else f"row {row_index}: {message}", hint, self.file, self.line
        )


def check_column_names(names: Sequence[str], display_name: str) -> None:
    """Raise `KcurError` if a name occurs twice in `names`, since one column would overwrite the other."""
    if len(set(names)) < len(names):
        [(name, count)] = Counter(names).most_common(1)
        raise KcurError(f"{display_name} has {count} columns named `{name}`. Rename or remove all but one.")
