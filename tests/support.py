"""Helpers that run the `kcur` command and build small programs, sources and records."""

import json
import os
import subprocess
import sys
from pathlib import Path

from kernel_curriculum.findings.perturbations import Perturbation
from kernel_curriculum.findings.records import (
    MODES,
    Audit,
    Environment,
    Leaf,
    Margins,
    Mutant,
    Profile,
    Record,
    Variants,
)
from kernel_curriculum.tasks.syntax import hash_syntax
from kernel_curriculum.tasks.task import hash_code

REPOSITORY_ROOT = Path(__file__).parent.parent
KCUR_COMMAND = [sys.executable, "-m", "kernel_curriculum"]


def run_kcur(*args, cwd=None, env=None):
    """Run the CLI in a subprocess, and fail the test if it prints a traceback."""
    process = subprocess.run(
        [*KCUR_COMMAND, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in process.stderr, process.stderr
    return process


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_tasks(path, code_by_task_id):
    """Write a JSONL source with one row for each task."""
    return write_jsonl(
        path, [{"_task_id": task_id, "code": code} for task_id, code in code_by_task_id.items()]
    )


def make_program(
    forward="return torch.tanh(x) * 3", *, init="pass", inputs="[torch.randn(64, 64)]", preamble=""
):
    """Return the source code of a reference program.

    Args:
        forward: The body of `Model.forward`, without indentation.
        init: The body of `Model.__init__`, without indentation.
        inputs: The expression that `get_inputs` returns.
        preamble: Module-level code to insert after the imports.
    """
    forward, init = (body.replace("\n", "\n        ") for body in (forward, init))
    return f"""import torch
import torch.nn as nn
import torch.nn.functional as F
{preamble}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x, *rest):
        {forward}


def get_inputs():
    return {inputs}


def get_init_inputs():
    return []
"""


def make_mutant(**fields):
    """Return a wrong mutant of `make_program()` that passes at every tolerance, unless `fields` change it."""
    defaults = {"mutation": "skip", "operator": "tanh", "line": 12, "draws": 2, "perturbed_margin": 0.5}
    return Mutant(**{**defaults, "exposed_by": Perturbation(weights="vectors"), **fields})


def make_record(task_id, code, *, margins=None, variants=(), profile=None, **fields):
    """Return a CPU record for `code` that has no defect, unless the keyword arguments add one.

    `margins`, `variants`, `profile` and `fields` override fields of `Margins`, `Variants`, `Profile` and
    `Record`. With `variants=None`, the audit has only the checks of kcur 0.2.0.
    """
    margin_fields = {"draws": 2, "zeros": 0.7, "constant": 1.0, "input": 1.0, "noise": 0.0, **(margins or {})}
    if variants is not None:
        variant_fields = {"mutant_count": 3, "tested_mutant_count": 3, "exact": 1e-7, **dict(variants)}
        margin_fields.setdefault("variants", Variants(**variant_fields))
    leaf = Leaf("float32", (64, 64))
    profile_fields = {
        "inputs": [leaf],
        "outputs": [leaf],
        "parameters": 0,
        "flops": 8192,
        "traced_ops": 2,
        "operators": ["mul", "tanh"],
        "uses": ["mul", "tanh"],
        **(profile or {}),
    }
    defaults = {
        "code_sha256": hash_code(code),
        "syntax_sha256": hash_syntax(code),
        "task_ids": [task_id],
        "environment": Environment(device="cpu", torch="2.13.0", python="3.11.7", kcur="0.1.0"),
        "seed": 0,
        "modes": MODES,
        "status": "ok",
    }
    if fields.get("status", "ok") == "ok":
        defaults["profile"] = Profile(**profile_fields)
        defaults["audit"] = Audit(
            margins=dict.fromkeys(MODES, Margins(**margin_fields)),
            rounding=1e-4,
            tolerance=None if variants is None else 0.01,
        )
    return Record(**{**defaults, **fields})


def index_by_task_id(verification_result):
    return {task.task_id: task for task in verification_result.tasks}


def get_finding_codes(findings):
    return {finding.code for finding in findings}
