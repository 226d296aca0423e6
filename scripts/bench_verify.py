"""Compare `kcur verify --gpu` with a sequential loop that generates inputs on the CPU, and report GPU usage.

python -m scripts.bench_verify SOURCE -o records.jsonl [--sample 60] [-- other options of verify]
"""

import argparse
import json
import math
import random
import subprocess
import sys
import time
from pathlib import Path

from kernel_curriculum.sources.reader import read_source


def run_verify(source, records_path, extra_arguments):
    """Return the JSON result, the elapsed seconds, and the seconds in which NVML saw a kernel running."""
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    arguments = ["verify", source, "--gpu", "--json", "-o", records_path, *extra_arguments]
    command = [sys.executable, "-m", "kernel_curriculum", *arguments]
    result_path = Path(records_path).with_suffix(".json")
    start_time, utilizations = time.perf_counter(), []
    with result_path.open("wb") as file, subprocess.Popen(command, stdout=file) as process:
        while process.poll() is None:
            utilizations.append(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)
            time.sleep(0.1)
    seconds = time.perf_counter() - start_time
    return json.loads(result_path.read_bytes()), seconds, seconds * sum(utilizations) / len(utilizations)


def run_baseline(code):
    """Check one task for the same defects in one mode, with two input samples and three forward passes."""
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    def move_to_gpu(values):
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, list(values))

    def get_tensors(values):
        return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]

    def is_close(actual_tensors, expected_tensors):
        return all(
            actual.shape == expected.shape
            and torch.allclose(actual.to(expected), expected, atol=1e-2, rtol=1e-2)
            for actual, expected in zip(actual_tensors, expected_tensors, strict=False)
        )

    namespace = {"__name__": __name__ + "_task"}
    exec(code, namespace)
    with torch.no_grad():
        model = namespace["Model"](*move_to_gpu(namespace["get_init_inputs"]())).cuda().eval()
        inputs = move_to_gpu(namespace["get_inputs"]())
        outputs = get_tensors(model(*inputs))
        return [
            is_close(get_tensors(model(*inputs)), outputs),
            is_close(map(torch.zeros_like, outputs), outputs),
            is_close(get_tensors(inputs), outputs),
            is_close(get_tensors(model(*move_to_gpu(namespace["get_inputs"]()))), outputs),
        ]


def count_input_elements(task):
    return sum(math.prod(leaf.get("shape") or ()) for leaf in task["profile"]["inputs"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a source of trusted tasks: the baseline loop has no sandbox")
    parser.add_argument("-o", "--output", required=True, help="the records file to write")
    parser.add_argument(
        "--sample", type=int, default=60, help="the number of tasks for the baseline loop; each takes seconds"
    )
    options, extra_arguments = parser.parse_known_args()
    extra_arguments = [argument for argument in extra_arguments if argument != "--"]
    result, seconds, busy_seconds = run_verify(options.source, options.output, extra_arguments)
    print(result["environment"], result["summary"], sep="\n")
    print(f"kcur: {seconds:.1f} s, with the GPU busy for {busy_seconds:.1f} s ({busy_seconds / seconds:.0%})")
    if not options.sample:
        return

    code_by_id = {task.id: task.code for task in read_source(options.source).tasks}
    tasks = sorted((task for task in result["tasks"] if task["status"] == "ok"), key=count_input_elements)
    # The sample is stratified by input size, because a few large tasks would dominate a uniform sample.
    stratum_size = len(tasks) / min(options.sample, len(tasks))
    rng = random.Random(0)
    sample = [
        tasks[int((index + rng.random()) * stratum_size)] for index in range(round(len(tasks) / stratum_size))
    ]
    run_baseline(code_by_id[tasks[0]["task_id"]])  # Warm-up.
    start_time = time.perf_counter()
    for completed_count, task in enumerate(sample, 1):
        run_baseline(code_by_id[task["task_id"]])
        elapsed_seconds = time.perf_counter() - start_time
        print(f"{completed_count} of {len(sample)} after {elapsed_seconds:.0f} s", file=sys.stderr)
    sample_seconds = time.perf_counter() - start_time
    total_seconds = sample_seconds * stratum_size
    print(
        f"baseline loop: {sample_seconds:.1f} s for {len(sample)} tasks, an estimated {total_seconds:,.0f} s "
        f"for all; kcur is {total_seconds / seconds:.0f}x as fast"
    )


if __name__ == "__main__":
    main()
