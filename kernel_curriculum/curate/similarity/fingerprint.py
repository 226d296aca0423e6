"""Fingerprints, which are equal for programs that perform the same computation.

Large batches are split among subprocesses that run this module. `multiprocessing` is not used, because it
would either fork a caller that has threads or run the caller's main script again.
"""

import ast
import gc
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil

from msgspec import msgpack

from ...errors import UnavailableError
from ...tasks.syntax import parse_program
from ...tasks.task import hash_code
from ...utils.system import get_cpu_count
from .abstract_values import UnsupportedProgramError
from .interpreter import build_dataflow_graph
from .matching import Fingerprint
from .numeric_key import compute_numeric_keys

# Starting a process takes as long as fingerprinting 200 programs.
_MIN_BATCH_SIZE = 1000
_MAX_BATCH_SIZE = 5000


def compute_fingerprint(code: str) -> Fingerprint:
    """Return the fingerprint of `code`, which ignores names, sizes, dead code and how operators are written.

    A program that cannot be interpreted is hashed by its structure, and one that cannot be parsed by its
    text. Both have a `failure`.
    """
    try:
        tree = parse_program(code)
    except SyntaxError as error:
        location = f"line {error.lineno}: " if error.lineno else ""
        return Fingerprint((hash_code(code),), failure=f"{location}syntax error: {error.msg}")
    try:
        graph = build_dataflow_graph(tree)
    except UnsupportedProgramError as error:
        return Fingerprint((hash_code(_compute_structural_signature(tree)),), failure=str(error))
    return Fingerprint((graph.key, *compute_numeric_keys(graph)), graph.qualifiers)


def iter_fingerprints(programs: Sequence[str]) -> Iterator[Fingerprint]:
    """Yield the fingerprint of each program in order, using every CPU if there are enough programs."""
    process_count = min(get_cpu_count(), len(programs) // _MIN_BATCH_SIZE)
    if process_count < 2:
        yield from map(compute_fingerprint, programs)
        return
    batches_per_process = ceil(len(programs) / process_count / _MAX_BATCH_SIZE)
    batch_size = ceil(len(programs) / process_count / batches_per_process)
    batches = (programs[start : start + batch_size] for start in range(0, len(programs), batch_size))
    with ThreadPoolExecutor(process_count) as executor:
        for fingerprints in executor.map(_compute_batch_in_subprocess, batches):
            yield from fingerprints


def _compute_structural_signature(tree: ast.Module) -> str:
    """Serialize the top-level definitions, without constants and without the names that the program binds."""
    definitions = [
        node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)
    ] or tree.body
    bound_names = {_get_node_name(node) for node in ast.walk(tree) if _is_name_binding(node)}
    return " ".join(
        type(node).__name__ if (name := _get_node_name(node)) in bound_names else name
        for definition in definitions
        for node in ast.walk(definition)
        if type(node) not in (ast.Expr, ast.Constant, ast.Pass)
    )


def _is_name_binding(node: ast.AST) -> bool:
    is_assignment_target = type(getattr(node, "ctx", None)) is ast.Store
    return is_assignment_target or isinstance(node, ast.ClassDef | ast.FunctionDef | ast.arg)


def _get_node_name(node: ast.AST) -> str:
    names = (getattr(node, field, None) for field in ("id", "attr", "name", "arg"))
    return next(filter(None, names), type(node).__name__)


def _compute_batch_in_subprocess(programs: Sequence[str]) -> list[Fingerprint]:
    # With -P and this process's sys.path, a task file in the working directory cannot shadow a module.
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgpack.encode(programs),
        capture_output=True,
        # Importing NumPy would otherwise start one OpenBLAS thread per CPU, which the small arrays never use.
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
    )
    if process.returncode:
        last_error_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_error_line or f"exit code {process.returncode}"
        raise UnavailableError(
            f"A subprocess that compares programs failed ({cause}). Run the command again."
        )
    return msgpack.decode(process.stdout, type=list[Fingerprint])


if __name__ == "__main__":
    gc.set_threshold(100_000)  # At the default threshold, the collector scans each syntax tree repeatedly.
    batch = msgpack.decode(sys.stdin.buffer.read())
    sys.stdout.buffer.write(msgpack.encode(list(map(compute_fingerprint, batch))))
