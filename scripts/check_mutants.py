"""Check the mutation testing of `kcur verify` against plain PyTorch, on trusted tasks: there is no sandbox.

python -m scripts.check_mutants recall SOURCE RECORDS [--sample 300]
    Runs every mutant of random tasks at full size, and counts the flagged tasks that RECORDS flags too.
python -m scripts.check_mutants confirm SOURCE RECORDS [--sample 100] [--programs DIRECTORY]
    Writes random `mutant-passes` findings as stand-alone programs, and runs them.
"""

import argparse
import multiprocessing
import random
import runpy
import signal
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import torch

from kernel_curriculum.defaults import DEFAULT_TOLERANCE as TOLERANCE
from kernel_curriculum.findings.perturbations import PERTURBATIONS
from kernel_curriculum.findings.record_store import read_records
from kernel_curriculum.findings.rules import find_defects
from kernel_curriculum.sources.reader import read_source
from scripts import plain_mutation
from scripts.plain_mutation import PlainTask, get_weights, is_close, list_tensors

TRIVIAL_OUTPUT_CODES = {"zeros-pass", "constant-passes", "input-passes"}
OWN_SAMPLE_COUNT = 5
WRONG_MARGIN = 0.1
CHECK_TEMPLATE = """
torch.set_grad_enabled(False)
plain_task = PlainTask(globals(), {mode!r}, {device!r})
MUTANT = {mutant!r}
passes_own_check = all(plain_task.does_mutant_pass(MUTANT, {tolerance}, seed) for seed in (101, 103, 105))
is_wrong = any(
    plain_task.does_mutant_pass(MUTANT, {tolerance}, seed, MUTANT["exposed_by"]) is False
    for seed in (101, 103, 105)
)
if __name__ == "__main__":
    print(f"passes the task's own check: {{passes_own_check}}; fails under the perturbation: {{is_wrong}}")
"""


def list_all_mutants(task, model, inputs):
    """Return every mutation of every call and weight, with no pruning and no limit."""
    mutants = []

    def add_mutants(name, occurrence, function, args, kwargs):
        result, operands = function(*args, **kwargs), list_tensors((args, kwargs))
        for result_index, tensor in enumerate(list_tensors(result) if operands else ()):
            if not tensor.is_floating_point() or tensor._is_view() or isinstance(tensor, torch.nn.Parameter):
                continue
            call = {"operator": name, "occurrence": occurrence, "result_index": result_index}
            mutants.extend({**call, "mutation": mutation} for mutation in ("zeros", "cached"))
            for index, operand in enumerate(operands):
                call = {**call, "operand_index": index}
                if operand.shape == tensor.shape and operand.is_floating_point():
                    mutants.extend({**call, "mutation": mutation} for mutation in ("skip", "affine"))
                elif index == 0 and operand.numel() > tensor.numel():
                    dimensions = [dimension for dimension, size in enumerate(operand.shape) if size > 1]
                    mutants.extend({**call, "mutation": "subsample", "dimension": d} for d in dimensions)
        return result

    task.run_forward(model, inputs, add_mutants)
    for name, weight in get_weights(model).items():
        is_norm = "norm" in type(model.get_submodule(name.rpartition(".")[0])).__name__.lower()
        for value in (0.0, 1.0):
            is_ignorable = "bias" in name or "mean" in name if value == 0 else is_norm and "bias" not in name
            if is_ignorable or bool((weight == value).all()):
                mutants.append({"mutation": "ignore-weights", "weights": {name: value}})
    return mutants


def filter_passing_mutants(task, mutants, tolerance, seed, perturbation=None):
    """Return the mutants that pass on one sample. All do if the reference fails or is not finite there."""
    passing_mutants = []
    with suppress_program_errors():
        model, inputs = task.build_model(seed, perturbation), task.generate_inputs(seed, perturbation)
        expected = task.run_forward(model, inputs)
        if not all(leaf.isfinite().all() for leaf in expected):
            return mutants
        generate_other_inputs = partial(task.generate_inputs, seed + 1, perturbation)
        for mutant in mutants:
            with suppress_program_errors():
                if is_close(
                    task.run_mutant(model, mutant, inputs, generate_other_inputs), expected, tolerance
                ):
                    passing_mutants.append(mutant)
        return passing_mutants
    return mutants


def find_wrong_passing_mutant(code, device):
    """Return a mutant that passes the task and fails under a perturbation, or None."""
    namespace = {"__name__": "builtins"}
    exec(code, namespace)
    for mode in ("eval", "train"):
        task = PlainTask(namespace, mode, device)
        mutants = list_all_mutants(task, task.build_model(0), task.generate_inputs(0))
        for seed in range(0, 2 * OWN_SAMPLE_COUNT, 2):
            mutants = mutants and filter_passing_mutants(task, mutants, TOLERANCE, seed)
        for perturbation in msgspec.to_builtins(PERTURBATIONS) if mutants else ():
            passing_mutants = filter_passing_mutants(task, mutants, WRONG_MARGIN, 99, perturbation)
            if wrong_mutants := [mutant for mutant in mutants if mutant not in passing_mutants]:
                return {**wrong_mutants[0], "mode": mode, "exposed_by": perturbation}
    return None


@contextmanager
def suppress_program_errors():
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError, TimeoutError):
        raise
    except Exception:
        pass


def run_program(path):
    namespace = runpy.run_path(str(path), run_name="mutant")
    return namespace["passes_own_check"], namespace["is_wrong"]


def raise_timeout(signal_number, frame):
    raise TimeoutError


def call_safely(function, timeout, item):
    """Return the function's result, or the name of its exception."""
    torch.set_grad_enabled(False)
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(timeout)
    try:
        return function(item)
    except Exception as error:
        name = type(error).__name__
    finally:
        signal.alarm(0)
    with suppress(torch.AcceleratorError):
        torch.cuda.empty_cache()
    return name


def map_in_processes(function, items, options):
    """Map `function` in parallel, and then run the items that failed one at a time."""
    results, indices = [None] * len(items), range(len(items))
    call = partial(call_safely, function, options.timeout)
    for process_count in (options.processes, 1):
        with ProcessPoolExecutor(process_count, multiprocessing.get_context("fork")) as executor:
            for index, result in zip(indices, executor.map(call, [items[i] for i in indices]), strict=True):
                results[index] = result
        indices = [index for index in indices if results[index] in ("OutOfMemoryError", "AcceleratorError")]
    return results


def measure_recall(tasks, records, options):
    tasks = random.Random(options.seed).sample(tasks, min(options.sample or 300, len(tasks)))
    search = partial(find_wrong_passing_mutant, device=options.device)
    counts = Counter()
    for task, mutant in zip(
        tasks, map_in_processes(search, [task.code for task in tasks], options), strict=True
    ):
        codes = {
            finding.code for finding in find_defects(records.get_best_record(task.code_sha256), TOLERANCE)
        }
        if isinstance(mutant, str):
            outcome = f"the loop failed with {mutant}"
        elif mutant is None:
            outcome = "only kcur finds a mutant" if "mutant-passes" in codes else "neither finds a mutant"
        elif "mutant-passes" in codes:
            outcome = "both find a mutant"
        elif codes & TRIVIAL_OUTPUT_CODES:
            outcome = "the loop finds a mutant, and kcur a trivial output"
        else:
            outcome = "only the loop finds a mutant"
        counts[outcome] += 1
        if outcome.startswith(("only", "the loop failed")):
            print(f"{task.id}: {outcome}: {mutant}, {sorted(codes)}")
    print(dict(counts))


def confirm_findings(tasks, records, options):
    findings = []
    for task in tasks:
        audit = records.get_best_record(task.code_sha256).audit
        mutants = [
            (mode, mutant)
            for mode, margins in (audit.margins.items() if audit else ())
            for mutant in (margins.variants.mutants if margins.variants else ())
            if mutant.exposed_by
        ]
        if mutants:
            findings.append((task, *random.Random(options.seed).choice(mutants)))
    findings = random.Random(options.seed).sample(findings, min(options.sample or 100, len(findings)))
    directory = Path(options.programs or tempfile.mkdtemp())
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"mutant_{index}.py" for index in range(len(findings))]
    for path, (task, mode, mutant) in zip(paths, findings, strict=True):
        check = CHECK_TEMPLATE.format(
            mode=mode, device=options.device, mutant=msgspec.to_builtins(mutant), tolerance=TOLERANCE
        )
        path.write_text("\n".join([task.code, Path(plain_mutation.__file__).read_text(), check]))
    results = map_in_processes(run_program, paths, options)
    for (task, mode, mutant), result in zip(findings, results, strict=True):
        if result != (True, True):
            print(f"{task.id}, {mode} mode: (passes, is wrong) = {result}: {mutant}")
    print(f"{results.count((True, True))} of {len(results)} confirmed. The programs are in {directory}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["recall", "confirm"])
    parser.add_argument("source")
    parser.add_argument("records", type=Path)
    parser.add_argument("--sample", type=int, help="the number of tasks or findings")
    parser.add_argument("--seed", type=int, default=0, help="the seed of that sample")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--timeout", type=int, default=20, help="the loop's seconds for one task")
    parser.add_argument("--programs", help="the directory for the stand-alone programs")
    options = parser.parse_args()
    records = read_records(options.records)
    tasks = [task for task in read_source(options.source).tasks if records.get_best_record(task.code_sha256)]
    (measure_recall if options.check == "recall" else confirm_findings)(tasks, records, options)


if __name__ == "__main__":
    main()
