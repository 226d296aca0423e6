"""The exceptions that kcur raises deliberately. Any other exception is a bug and keeps its traceback."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Problem:
    """One error in the user's files, with its location, its cause and its fix.

    Attributes:
        code: A stable identifier for the kind of error, such as `hash-mismatch`.
        message: A description of the error.
        remedy: Instructions for fixing the error.
        file: The path of the file that contains the error, if there is one.
        line: The 1-based line number in `file`, if it is known.
        expected: The expected value, if the error is a mismatch.
        actual: The actual value, if the error is a mismatch.
    """

    code: str
    message: str
    remedy: str
    file: str | None = None
    line: int | None = None
    expected: str | None = None
    actual: str | None = None

    def __str__(self) -> str:
        return "\n".join(self.format_lines())

    def format_lines(self) -> list[str]:
        location = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        lines = [f"{location}: {self.message}" if location else self.message]
        if self.expected is not None:
            lines.append(f"  expected {self.expected}")
        if self.actual is not None:
            lines.append(f"  actual   {self.actual}")
        return [*lines, f"  {self.remedy}"]


class KcurError(Exception):
    """A check failed or an input was rejected. This is the base class of kcur's public exceptions.

    Attributes:
        message: The cause of the error and how to fix it.
        problems: The individual errors in the user's files. It can be empty.
        exit_code: The status with which the command line exits.
    """

    exit_code = 1

    def __init__(self, message: str, problems: Iterable[Problem] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "\n".join([self.message, *map(str, self.problems)])


class UsageError(KcurError):
    """The arguments are invalid, regardless of the contents of any file."""

    exit_code = 2


class UnavailableError(KcurError):
    """The environment lacks a requirement: a GPU, the sandbox, an optional dependency, or Hub access."""

    exit_code = 3
