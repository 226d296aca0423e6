"""Time every command except verify and grade against a baseline script, and print Markdown tables.

    python -m scripts.benchmark
    python -m scripts.benchmark build --sizes 250 60000 600000 --floats
    python -m scripts.benchmark select report --source tasks.parquet --records records.jsonl

Run it from the repository root, on Linux or macOS. Each run is a new process, the baseline and kcur
alternate, and the tables show medians. The "call" columns time only the function calls, after their imports.
Hub jobs use the tests' fake Hub on the loopback interface, so their times include no network latency.
"""

import argparse
import compileall
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median_low

import kernel_curriculum
from tests.fake_hub import FakeHub

from .inputs import BenchmarkInputs
from .jobs import HUB_JOBS, LOCAL_JOBS, BenchmarkJob
from .timing import Measurement, time_call, time_process

TimedRun = Callable[[Path], Measurement]
"""Runs one implementation of a job in the working directory that it receives."""

_PROCESS_CELL_FORMAT = "{0.wall_seconds:.2f} s, {0.cpu_seconds:.2f} s CPU, {0.peak_memory_mb:,.0f} MB"
_HEADERS = ["job", "tasks", "baseline", "kcur", "speedup", "baseline call", "library call", "speedup"]


def measure_job(
    job: BenchmarkJob, scratch_directory: Path, hub: FakeHub | None, max_rounds: int, budget_seconds: float
) -> list[Measurement]:
    """Return the median measurements of the baseline, the command and the library function.

    For a job without a command, the library function's measurement is used for both. No new round starts
    after `budget_seconds` of measured time.
    """
    baseline_name = f"{job.baseline.func.__module__}.{job.baseline.func.__name__}"
    runs: list[TimedRun] = [
        partial(time_call, baseline_name, job.baseline.keywords, job.baseline_imports),
        partial(time_call, f"{job.function_module}.{job.function_name}", job.arguments, job.function_imports),
    ]
    if job.command:
        command = [sys.executable, "-m", "kernel_curriculum", *map(str, job.command)]
        runs.insert(1, partial(time_process, command, expected_exit_code=job.expected_exit_code))
    rounds: list[list[Measurement]] = []
    elapsed_seconds = 0.0
    while len(rounds) < max_rounds and elapsed_seconds <= budget_seconds:
        rounds.append([_measure_run(job, run, scratch_directory, hub) for run in runs])
        elapsed_seconds += sum(measurement.wall_seconds for measurement in rounds[-1])
    medians = [
        Measurement(*map(median_low, zip(*samples, strict=True))) for samples in zip(*rounds, strict=True)
    ]
    return [medians[0], medians[1], medians[-1]]


def _measure_run(
    job: BenchmarkJob, run: TimedRun, scratch_directory: Path, hub: FakeHub | None
) -> Measurement:
    with tempfile.TemporaryDirectory(dir=scratch_directory) as temp_directory:
        working_directory = Path(temp_directory)
        job.prepare_output(working_directory / "out")
        if hub is None:
            return run(working_directory)
        hub.clear_cache()
        if job.time_second_run:
            run(working_directory)
        hub.requests.clear()
        return run(working_directory)._replace(request_count=len(hub.requests))


def _format_cells(baseline: Measurement, command: Measurement, function: Measurement) -> list[str]:
    return [
        *map(_PROCESS_CELL_FORMAT.format, (baseline, command)),
        f"{baseline.wall_seconds / command.wall_seconds:.1f}x",
        f"{baseline.call_seconds:.3f} s",
        f"{function.call_seconds:.3f} s",
        f"{baseline.call_seconds / function.call_seconds:.1f}x",
    ]


def _print_table(headers: list[str], rows: list[list[str]]) -> None:
    if rows:
        print(*(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows)), "", sep="\n")


def _parse_arguments() -> argparse.Namespace:
    job_names = [*LOCAL_JOBS, *HUB_JOBS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"by default, all of: {', '.join(job_names)}")
    parser.add_argument(
        "--sizes",
        type=int,
        nargs="+",
        default=[600, 6_000, 60_000],
        metavar="N",
        help="the task counts to test",
    )
    parser.add_argument("--floats", action="store_true", help="add a column of floats")
    parser.add_argument("--seed", type=int, default=0, help="the seed for generating tasks")
    parser.add_argument("--source", help="repeat this source's tasks instead of generating synthetic ones")
    parser.add_argument("--records", type=Path, help="the records of `kcur verify` for all tasks of --source")
    parser.add_argument("--repeats", type=int, default=3, help="the maximum number of rounds per job")
    parser.add_argument(
        "--budget", type=float, default=2, help="seconds after which a job starts no new round"
    )
    options = parser.parse_args()
    if unknown_jobs := set(options.jobs) - set(job_names):
        parser.error(f"there is no job {', '.join(unknown_jobs)}. Choose from: {', '.join(job_names)}")
    options.jobs = [name for name in job_names if name in (options.jobs or job_names)]
    if bool(options.source) != bool(options.records):
        parser.error("--source and --records must be used together")
    if min(options.repeats, *options.sizes) < 1 or options.budget < 0:
        parser.error("--repeats and --sizes must be at least 1, and --budget must be at least 0")
    return options


def main() -> None:
    options = _parse_arguments()
    # Write bytecode as an installer does. Under PYTHONDONTWRITEBYTECODE, every run would otherwise compile.
    for directory in (*kernel_curriculum.__path__, Path(__file__).parent):
        compileall.compile_dir(directory, quiet=2)
    rows_by_job: dict[str, list[list[str]]] = {name: [] for name in options.jobs}
    baseline_descriptions = {}
    for task_count in options.sizes:
        with tempfile.TemporaryDirectory() as temp_directory:
            scratch_directory = Path(temp_directory)
            inputs = BenchmarkInputs(
                scratch_directory, task_count, options.seed, options.source, options.records, options.floats
            )
            for name in options.jobs:
                if name in LOCAL_JOBS:
                    job = LOCAL_JOBS[name](inputs)
                    measurements = measure_job(job, scratch_directory, None, options.repeats, options.budget)
                    request_cells = []
                else:
                    with FakeHub() as hub:
                        job = HUB_JOBS[name](inputs, hub)
                        measurements = measure_job(
                            job, scratch_directory, hub, options.repeats, options.budget
                        )
                    request_cells = [str(measurement.request_count) for measurement in measurements[:2]]
                row = [name, f"{task_count:,}", *_format_cells(*measurements), *request_cells]
                rows_by_job[name].append(row)
                baseline_descriptions[name] = job.baseline.func.__doc__ or ""
                print(*row, sep=" | ", file=sys.stderr)
    _print_table(_HEADERS, [row for name in LOCAL_JOBS for row in rows_by_job.get(name, [])])
    hub_rows = [row for name in HUB_JOBS for row in rows_by_job.get(name, [])]
    _print_table([*_HEADERS, "baseline requests", "kcur requests"], hub_rows)
    _print_table(["job", "baseline"], [list(item) for item in baseline_descriptions.items()])


if __name__ == "__main__":
    main()
