"""The baseline: a new process for each candidate, with no sandbox, no comparison and no exclusive timing."""

import multiprocessing
import secrets
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

PROCESS_COUNT = 8
_CALL_COUNT = 30


def import_program(code, directory):
    """Import `code` from a new file in `directory`. Triton needs a file to read a kernel's source from."""
    module_name = f"program_{secrets.token_hex(4)}"
    (Path(directory) / f"{module_name}.py").write_text(code)
    sys.path.insert(0, str(directory))
    sys.path_importer_cache.clear()
    return import_module(module_name)


def run_candidate(candidate_code, device):
    """Call a candidate on new inputs repeatedly, and return its outcome and the elapsed seconds."""
    import torch

    start_time = time.perf_counter()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as directory, torch.no_grad():
            program = import_program(candidate_code, directory)
            model = program.ModelNew(*program.get_init_inputs()).to(device)
            for _ in range(_CALL_COUNT):
                with torch.device(device):
                    inputs = program.get_inputs()
                model(*inputs)
            getattr(torch, device).synchronize()
        outcome = "passed"
    except Exception as error:
        outcome = "compile-error" if "Error building extension" in str(error) else "runtime-error"
    return outcome, time.perf_counter() - start_time


def open_executor(process_count):
    """Return an executor that forks a new process for each call, from one that has already imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    executor = ProcessPoolExecutor(process_count, context, max_tasks_per_child=1)
    executor.submit(int).result()
    return executor
