"""Confirm the repairs of a curriculum in plain PyTorch, without importing kcur. There is no sandbox.

python -m scripts.confirm_repairs DIRECTORY [--sample 200] [--workers 4] [--old]

For each sampled task, as in a harness that uses `torch.allclose`:

- Zeros, another input's output, each input, and each mutant that passed before the repair must fail.
- A second model from the same seed, with TF32 disabled, must pass.

`--old` runs the same checks on the code before the repair, where they are expected to fail.
"""

import argparse
import json
import multiprocessing
import random
import re
import runpy
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from scripts.plain_mutation import PlainTask, is_close, list_tensors

SEEDS = (9001, 9003, 9005, 9007, 9009)
"""As in KernelBench, a wrong answer is accepted only if it passes five trials."""


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def read_repairs(directory):
    """Return each repaired task's id, its code, its last patch, and the records of its old code."""
    records_by_hash = {}
    for record in read_jsonl(directory / "verification.jsonl"):
        records_by_hash.setdefault(record["code_sha256"], []).append(record)
    repairs = {}
    for entry in json.loads((directory / "manifest.json").read_bytes())["configs"].values():
        patches = {patch["task_id"]: patch for patch in entry.get("patches", ())}
        for row in read_jsonl(directory / entry["jsonl_path"]):
            if "repair" in (patch := patches.get(row["_task_id"], {})):
                repairs[row["_task_id"]] = row["code"], patch, records_by_hash[patch["old_code_sha256"]]
    return [(task_id, *repair) for task_id, repair in repairs.items()]


def revert_diff(code, diff):
    for hunk in re.split(r"\n@@ .*@@\n", diff)[1:]:
        old_text, new_text = (
            "\n".join(line[1:] for line in hunk.split("\n") if line[0] != sign) for sign in "+-"
        )
        code = code.replace(new_text, old_text)
    return code


def list_old_mutants(records, mode, tolerance):
    """Return the wrong mutants that passed. An affine one is listed again, to be fitted to the new code."""
    mutants = [
        mutant
        for record in records
        if record["audit"]
        for mutant in record["audit"]["margins"].get(mode, {}).get("variants", {}).get("mutants", ())
        if mutant.get("exposed_by") and mutant.get("margin", 0) <= tolerance
    ]
    return mutants + [
        {key: value for key, value in mutant.items() if key != "coefficients"}
        for mutant in mutants
        if "coefficients" in mutant
    ]


def run_in_true_float32(task, seed, inputs):
    torch.backends.cudnn.allow_tf32 = False
    try:
        return task.run_forward(task.build_model(seed), inputs)
    finally:
        torch.backends.cudnn.allow_tf32 = True


def check_mode(task, mutants, tolerance):
    """Return the wrong answers that pass every trial, and the correct answer if it fails the first."""
    wrong_answers = {
        "zeros": lambda: [torch.zeros_like(leaf) for leaf in expected],
        "another input's output": lambda: task.run_forward(model, generate_other_inputs()),
        "an input": lambda: next(
            ([tensor] for tensor in list_tensors(inputs) if is_close([tensor], expected, tolerance)), []
        ),
    }
    for index, mutant in enumerate(mutants):
        wrong_answers[f"mutant {index} ({mutant['mutation']} {mutant['operator']})"] = lambda mutant=mutant: (
            task.run_mutant(model, mutant, inputs, generate_other_inputs)
        )
    failures = []
    for seed in SEEDS:
        model, inputs = task.build_model(seed), task.generate_inputs(seed)
        generate_other_inputs = partial(task.generate_inputs, seed + 1)
        expected = task.run_forward(model, inputs)
        if seed == SEEDS[0] and not is_close(run_in_true_float32(task, seed, inputs), expected, tolerance):
            failures.append("true float32 fails")
        wrong_answers = {
            name: run for name, run in wrong_answers.items() if is_close(run(), expected, tolerance)
        }
        if not wrong_answers:
            break
    return failures + [f"{name} passes" for name in wrong_answers]


def confirm_repair(repair, tolerance, use_old_code):
    """Return the outcome for one task, and its details."""
    _, code, patch, records = repair
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".py", encoding="utf-8") as file, torch.no_grad():
            file.write(revert_diff(code, patch["repair"]["diff"]) if use_old_code else code)
            file.flush()
            namespace = runpy.run_path(file.name)
            failures = [
                f"{mode}: {failure}"
                for mode in ("train", "eval")
                for failure in check_mode(
                    PlainTask(namespace, mode, device), list_old_mutants(records, mode, tolerance), tolerance
                )
            ]
        outcome = ("refuted", "; ".join(failures)) if failures else ("confirmed", "")
    except torch.OutOfMemoryError:
        outcome = "out of memory", ""
    except Exception as error:
        outcome = "error", repr(error)[:200]
    torch.cuda.empty_cache()
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sample", type=int, default=200)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--tolerance", type=float, default=1e-2)
    parser.add_argument("--old", action="store_true")
    arguments = parser.parse_args()
    repairs = read_repairs(arguments.directory)
    repairs = random.Random(0).sample(repairs, min(arguments.sample, len(repairs)))
    confirm = partial(confirm_repair, tolerance=arguments.tolerance, use_old_code=arguments.old)
    outcomes = {}
    # A task that runs out of memory beside the others is run again alone.
    for worker_count in (arguments.workers, 1):
        pending = [repair for repair in repairs if outcomes.get(repair[0]) in (None, "out of memory")]
        with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork")) as executor:
            for (task_id, *_), (outcome, detail) in zip(pending, executor.map(confirm, pending), strict=True):
                outcomes[task_id] = outcome
                print(task_id, outcome, detail, flush=True)
    print(json.dumps(Counter(outcomes.values())))
    raise SystemExit(set(outcomes.values()) != {"confirmed"})


if __name__ == "__main__":
    main()
