"""Compare the throughput of `kcur serve` under 64 clients with that of a `Grader` in this process.

    python -m scripts.bench_serve [--gpu] [--clients 64] [--gradings 128] [--rounds 3]

The two take turns, so that a change in the machine's load affects both. The in-process `Grader` is measured
with one thread per client and with `capacity` threads, and the faster one is the baseline.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from kernel_curriculum import Grader, RemoteGrader
from kernel_curriculum.grading.prompts import BACKENDS, EXAMPLE_REFERENCE


@contextmanager
def start_remote_grader(device):
    command = [sys.executable, "-m", "kernel_curriculum", "serve", "--port", "0"]
    command.append("--gpu" if device == "cuda" else "--cpu")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            match = re.search(r"Listening on (\S+)\.", line) or sys.exit(line)
            yield RemoteGrader(match[1], require_kernel=0)
        finally:
            process.terminate()


def measure_cpu_seconds():
    """Return the CPU time of this process and all of its descendants, including those that have exited."""
    total_seconds = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total_seconds += sum(process.cpu_times()[:4])
    return total_seconds


def measure_throughput(grader, candidate_code, thread_count, grading_count):
    """Return the gradings per minute, and the CPU seconds per grading."""

    def grade_candidate(index):
        grade = grader.grade(EXAMPLE_REFERENCE, f"{candidate_code}# Rollout {index}\n")
        if not grade.passed:
            raise RuntimeError(f"The candidate did not pass: {grade.outcome}: {grade.error}")

    grade_candidate(-1)  # Measures the reference and compiles the kernel.
    start_time, start_cpu_seconds = time.monotonic(), measure_cpu_seconds()
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(grade_candidate, range(grading_count)))
    seconds, cpu_seconds = time.monotonic() - start_time, measure_cpu_seconds() - start_cpu_seconds
    return 60 * grading_count / seconds, cpu_seconds / grading_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--gradings", type=int, default=128, help="The number of gradings per measurement.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    device = "cuda" if arguments.gpu else "cpu"
    candidate_code = BACKENDS["triton" if arguments.gpu else "cpp"].example_candidate

    setups = {
        "server": (lambda: start_remote_grader(device), arguments.clients),
        "in-process": (lambda: Grader(device, require_kernel=0), arguments.clients),
        "in-process, capacity threads": (lambda: Grader(device, require_kernel=0), None),
    }
    measurements = {name: [] for name in setups}
    for round_index in range(arguments.rounds):
        for name in reversed(setups) if round_index % 2 else setups:
            start_grader, thread_count = setups[name]
            with start_grader() as grader:
                rate, cpu_seconds = measure_throughput(
                    grader, candidate_code, thread_count or grader.capacity, arguments.gradings
                )
            measurements[name].append((rate, cpu_seconds))
            print(
                f"{name}: {rate:.1f}/min, {cpu_seconds:.3f} CPU s each, load {os.getloadavg()[0]:.1f}",
                flush=True,
            )

    medians = {
        name: [*map(statistics.median, zip(*rows, strict=True))] for name, rows in measurements.items()
    }
    server_rate, server_cpu_seconds = medians.pop("server")
    baseline_rate, baseline_cpu_seconds = max(medians.values())
    print(f"Median: {server_rate:.1f} against {baseline_rate:.1f}/min, {server_rate / baseline_rate:.0%}")
    print(f"Median CPU time: {server_cpu_seconds:.3f} against {baseline_cpu_seconds:.3f} s per grading")


if __name__ == "__main__":
    main()
