"""Benchmark a `Grader` on a new random sample of tasks, or test it with faults.

    python -m scripts.bench_grade [torch] [triton] [cuda] --tasks ops6k.parquet
    python -m scripts.bench_grade clock
    python -m scripts.bench_grade --soak 1000

`torch`, `triton` and `cuda` grade groups of new candidates, including the time to measure each reference. A
plain loop then runs as many other new candidates on the same tasks, without a sandbox, so use only tasks that
you trust. `clock` compares `cuda_us` with Triton's `do_bench`. `--soak` mixes crashes, hangs and killed
workers with correct candidates, and exits 1 if an outcome is wrong or a resource grows.
"""

import argparse
import os
import random
import secrets
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow.parquet

import kernel_curriculum
from kernel_curriculum.utils.system import get_cpu_count

from .grade_benchmark import plain_loop
from .grade_benchmark.clock import compare_timers
from .grade_benchmark.gpu_monitor import sample_gpu_utilization
from .grade_benchmark.soak import run_soak
from .grade_benchmark.workloads import WORKLOAD_NAMES, make_samples

TABLE_HEADER = """| workload | runner | a minute | median wait, s | 95th percentile, s | GPU busy | outcomes |
| --- | --- | ---: | ---: | ---: | ---: | --- |"""


def print_row(workload, runner_name, device, get_results):
    """Measure `get_results`, which yields each candidate's outcome and wait, and print a row of the table."""
    start_time = time.perf_counter()
    with sample_gpu_utilization(device) as utilizations:
        outcomes, waits = zip(*get_results(), strict=True)
    rate = 60 * len(outcomes) / (time.perf_counter() - start_time)
    cells = (
        workload,
        runner_name,
        f"{rate:.0f}",
        f"{statistics.median(waits):.1f}",
        f"{sorted(waits)[int(0.95 * len(waits))]:.1f}",
        f"{statistics.mean(utilizations):.0%}" if utilizations else "",
        ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).most_common()),
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def benchmark_grader(workload, samples, device, unexpected_errors):
    def grade_sample(sample):
        start_time = time.perf_counter()
        grade = grader.grade(sample.task_code, sample.candidate_code)
        if grade.outcome != sample.expected_outcome:
            unexpected_errors[f"{workload}: {grade.outcome}: {grade.error!s:.200}"] += 1
        return grade.outcome, time.perf_counter() - start_time

    with kernel_curriculum.Grader(device) as grader, ThreadPoolExecutor(grader.capacity) as executor:
        print_row(workload, "Grader", device, partial(executor.map, grade_sample, samples))


def benchmark_plain_loop(workload, samples, device):
    codes = [sample.candidate_code for sample in samples]
    run_candidate = partial(plain_loop.run_candidate, device=device)
    with plain_loop.open_executor(min(plain_loop.PROCESS_COUNT, get_cpu_count())) as executor:
        print_row(workload, "plain loop", device, partial(executor.map, run_candidate, codes))


def benchmark_workloads(workloads, options, rng):
    all_codes = sorted(set(pyarrow.parquet.read_table(options.tasks, columns=["code"])["code"].to_pylist()))
    task_codes = rng.sample(all_codes, min(options.task_count, len(all_codes)))
    unexpected_errors = Counter()
    print(TABLE_HEADER)
    for workload in workloads:
        get_samples = partial(make_samples, task_codes, workload, options.device, options.group_size, rng)
        benchmark_grader(workload, get_samples(), options.device, unexpected_errors)
        if loop_samples := get_samples()[: options.loop]:
            benchmark_plain_loop(workload, loop_samples, options.device)
    for message, count in unexpected_errors.items():
        print(f"{count} unexpected in {message}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="torch, triton, cuda or clock (default: the first three)")
    parser.add_argument("--tasks", help="a Parquet file with the column `code`, such as Ops-6K")
    parser.add_argument("--task-count", type=int, default=24, help="the number of tasks (default: 24)")
    parser.add_argument("--group-size", type=int, default=8, help="the candidates per task (default: 8)")
    parser.add_argument("--loop", type=int, help="the maximum number of candidates in the plain loop")
    parser.add_argument("--soak", type=int, metavar="COUNT", help="grade COUNT candidates with faults")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="repeats an earlier sample")
    parser.add_argument("--cpu", dest="device", action="store_const", const="cpu", default="cuda")
    options = parser.parse_args()
    if not options.parts and not options.soak:
        options.parts = [name for name in WORKLOAD_NAMES if name != "triton" or options.device == "cuda"]
    if unknown_parts := set(options.parts) - {*WORKLOAD_NAMES, "clock"}:
        parser.error(f"unknown part {unknown_parts.pop()!r}")
    if options.device == "cpu" and {"triton", "clock"} & set(options.parts):
        parser.error("triton and clock need a GPU")
    if set(options.parts) & set(WORKLOAD_NAMES) and not options.tasks:
        parser.error("--tasks is required for torch, triton and cuda")
    return options


def main():
    options = parse_options()
    rng = random.Random(options.seed)
    print(f"--seed {options.seed}", flush=True)
    # NVML numbers the GPUs by their bus.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(KCUR_CACHE=directory, TORCH_EXTENSIONS_DIR=directory, TRITON_CACHE_DIR=directory)
        if workloads := [part for part in options.parts if part in WORKLOAD_NAMES]:
            benchmark_workloads(workloads, options, rng)
        if "clock" in options.parts:
            compare_timers(directory)
        if options.soak:
            tempfile.tempdir = directory  # The soak test finds its files and processes by this directory.
            if not run_soak(options.device, options.soak, rng):
                raise SystemExit(1)


if __name__ == "__main__":
    main()
