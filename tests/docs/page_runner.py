"""Runs the code blocks of a Markdown page in order.

`sh` blocks run in bash and stop at the first failure. Their variables and working directory persist to later
blocks. A command that is expected to fail ends in a comment such as `# exits 1`. `python` blocks run in this
process and share one namespace. Blocks in other languages are ignored.

A directive on the line above a block overrides this:

    <!-- docs: skip, REASON -->   Do not run the block.
    <!-- docs: file PATH -->      Save the block as PATH.
    <!-- docs: output -->         Assert that the previous block printed each line, ignoring whitespace.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from tests.support import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"

_CODE_BLOCK_PATTERN = re.compile(
    r"^(?:<!-- docs: (?P<directive>[^\n]*?) -->\n+)?```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
_EXPECTED_EXIT_PATTERN = re.compile(
    r"^(?P<command>\S(?:.*\\\n)*.*?) +# exits (?P<exit_code>\d+)\b.*$", re.MULTILINE
)


@dataclass
class PageSession:
    """The state that persists between the code blocks of one page."""

    working_directory: Path
    env: dict
    namespace: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)
    """The output of each executed block. For `sh` blocks, it includes stderr."""

    def run_shell(self, text, location):
        script = _EXPECTED_EXIT_PATTERN.sub(
            r'_status=0; \g<command> || _status=$?; [ "$_status" = \g<exit_code> ]', text
        )
        with tempfile.NamedTemporaryFile() as env_file:
            process = subprocess.run(
                ["bash", "-aeuo", "pipefail", "-c", f'{script}\nenv -0 > "$0"', env_file.name],
                cwd=self.working_directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            output = process.stdout
            assert process.returncode == 0 and "Traceback" not in output, f"{location}:\n{text}\n{output}"
            assignments = os.fsdecode(env_file.read()).split("\0")
        self.env = dict(assignment.split("=", 1) for assignment in assignments if assignment)
        self.working_directory = Path(self.env["PWD"])
        self.outputs.append(output)

    def run_python(self, text, location):
        with (
            contextlib.chdir(self.working_directory),
            mock.patch.dict(os.environ, self.env),
            contextlib.redirect_stdout(io.StringIO()) as stdout,
        ):
            exec(compile(text, location, "exec"), self.namespace)
        self.outputs.append(stdout.getvalue())

    def write_file(self, relative_path, text):
        path = self.working_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    def assert_output(self, expected_text, location):
        output = self.outputs[-1]
        normalized_output = " ".join(output.split())
        for line in expected_text.splitlines():
            assert " ".join(line.split()) in normalized_output, f"{location}: {line!r} is not in:\n{output}"


def run_page(page_path, working_directory, *, env=None, replacements=None):
    """Run the code blocks of a page, and return the final `PageSession`.

    Args:
        page_path: The Markdown file.
        working_directory: The directory in which the first block runs.
        env: Additional environment variables.
        replacements: Maps text in the code blocks to a substitute. A callable substitute is called just
            before its block runs, so it can depend on earlier blocks.
    """
    page_text = Path(page_path).read_text(encoding="utf-8")
    replacements = replacements or {}
    for original in replacements:
        assert original in page_text, f"{page_path} does not contain {original!r}"
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    session = PageSession(Path(working_directory), {**os.environ, "PATH": search_path, **(env or {})})
    runners = {"sh": session.run_shell, "python": session.run_python}
    for block in _CODE_BLOCK_PATTERN.finditer(page_text):
        line_number = page_text.count("\n", 0, block.start("text"))
        location = f"{page_path}:{line_number}"
        text = _apply_replacements(block["text"], replacements)
        match (block["directive"] or "").replace(",", " ").split():
            case []:
                if run_block := runners.get(block["language"]):
                    run_block(text, location)
            case ["file", relative_path]:
                session.write_file(relative_path, text)
            case ["output"]:
                session.assert_output(text, location)
            case tokens:
                assert tokens[0] == "skip", f"{location}: unknown directive {block['directive']!r}"
    assert session.outputs, f"{page_path} has no executable block"
    return session


def _apply_replacements(text, replacements):
    for original, substitute in replacements.items():
        if original in text:
            text = text.replace(original, substitute() if callable(substitute) else substitute)
    return text
