"""`grade`: checks and times candidates, each against its task, and computes the metrics of the run."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ..defaults import DEFAULT_GRADING_DEVICE, DEFAULT_GRADING_MODE, DEFAULT_TIMEOUT, DEFAULT_TOLERANCE
from ..errors import KcurError, UsageError
from ..findings.records import Mode
from ..progress import ProgressCallback, ignore_progress
from ..sources.inputs import SourceInput, list_source_paths
from ..sources.reader import read_source
from ..utils.arguments import PathOrPaths, ensure_list
from ..utils.text_format import format_count
from .candidate_reader import Candidate, read_candidates
from .grader_factory import create_grader
from .metrics import build_task_score, compute_metrics
from .report import GradeReport, VariantGrade
from .result_store import open_result_store
from .run import grade_variants
from .sweeps import Variant, build_variants
from .task_matcher import GradingTask, TaskMatcher


def grade(
    source: SourceInput,
    candidates: PathOrPaths,
    *,
    task: str | None = None,
    config: str | None = None,
    code_column: str | None = None,
    device: Literal["cuda", "cpu"] = DEFAULT_GRADING_DEVICE,
    mode: Mode = DEFAULT_GRADING_MODE,
    tolerance: float = DEFAULT_TOLERANCE,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    require_kernel: float | None = None,
    compile: bool = False,
    energy: bool = False,
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    workers: int | None = None,
    sandbox: bool = True,
    output: str | Path | None = None,
    rerun: bool = False,
    ray: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> GradeReport:
    """Check each candidate against its task, and time the candidates that are correct.

    Rows in `output` that match the programs, the options and the environment are reused. Repeating a call
    therefore resumes an interrupted run, and retries the samples whose outcome was `infra-error`.

    Args:
        source: A curriculum, a release, a table, a Python file, a directory of such files, an `hf://`
            address, or rows in memory (a `datasets.Dataset` or a list of dicts).
        candidates: One or more Python files that define `ModelNew`, samples files, or KernelBench run
            directories. A sample has `task_id`, and either `kernel_code` or a model's reply in `completion`.
        task: Grade only this task. It is also the task of the candidates that name none.
        config: The config that contains the tasks. By default, all configs are searched.
        code_column: The column that contains the programs. By default, it is detected.
        device: "cuda" for all visible GPUs, or "cpu".
        mode: The mode in which the models run, "train" or "eval".
        tolerance: The maximum `atol` and `rtol`. A lower value is used if a trivial output would otherwise
            pass.
        sweep: The values to try for top-level constants of the task or the candidates, by constant name.
            Every combination is graded. This requires a single task.
        require_kernel: The minimum fraction of the kernel time that must be spent in kernels that the
            candidate defines. 0 requires at least one such kernel, and None requires none.
        compile: Also time the reference under `torch.compile`, and report `speedup_over_compile`.
        energy: Also measure the energy per call. This requires a GPU.
        seed: The seed of the weights and inputs. By default, each variant gets a new random seed.
        timeout: The time limit for one variant, in seconds. Compiling extensions does not count against it.
        workers: The number of worker processes per device. The default depends on the CPUs and the memory.
        sandbox: Deny the programs access to the user's files and the network. Disable only for trusted code.
        output: The results file. A `.jsonl` file gets one row per line, and any other file the whole report.
        rerun: Grade every candidate, even if `output` has a reusable row.
        ray: The address of a Ray cluster to run on, such as "auto" or "HOST:6379".
        progress: Called as `progress(stage, done, total)`.

    Returns:
        The grade of each variant, and the metrics. For a single task, also the baselines and the fastest
        passing variant for each size. A failing candidate is reported there and raises no exception.

    Raises:
        UsageError: An argument is invalid, or a candidate names no task and `task` does not select one.
        UnavailableError: A GPU, the sandbox, a required package, the Hub or the Ray cluster is unavailable.
        KcurError: The source or a candidate file is invalid, or names a config or task that does not exist.
    """
    start_time = time.monotonic()
    candidate_paths = ensure_list(candidates)
    all_candidates = read_candidates(candidate_paths)
    matcher = TaskMatcher(read_source(source, config=config, code_column=code_column, progress=progress))
    single_task = matcher.select_task(task)
    variants, notes = _plan_variants(matcher, all_candidates, single_task, sweep)
    settings: dict[str, Any] = {
        "mode": mode,
        "tolerance": float(tolerance),
        "require_kernel": None if require_kernel is None else float(require_kernel),
        "compile": compile,
        "energy": energy,
        "seed": seed,
        "timeout": float(timeout),
    }
    with open_result_store(output, [*list_source_paths(source), *candidate_paths]) as store:
        with create_grader(device, ray=ray, workers=workers, sandbox=sandbox, **settings) as grader:
            rows, reused_count = grade_variants(
                variants, grader, settings, store, rerun=rerun, progress=progress
            )
            reference_by_size = {each.size_label: each.reference_code for each in variants if single_task}
            baseline_by_size = {size: grader.baseline(code) for size, code in reference_by_size.items()}
        tasks = [single_task] if single_task else matcher.tasks
        rows_by_task = {} if sweep else _group_rows_by_task(tasks, variants, rows)
        metrics = None if sweep else compute_metrics(rows_by_task)
        if metrics and not single_task:
            is_ok = metrics.task_counts["scored"] > 0 and not metrics.outcome_counts["infra-error"]
        else:
            is_ok = _has_passed_everywhere(rows)
        report = GradeReport(
            ok=is_ok,
            task_id=single_task.id if single_task else None,
            task_sha256=single_task.code_sha256 if single_task else None,
            mode=mode,
            environment=grader.environment,
            metrics=metrics,
            tasks=[build_task_score(*task_and_rows) for task_and_rows in rows_by_task.items()],
            references=baseline_by_size,
            rows=rows,
            selected=_select_fastest_rows(rows, list(baseline_by_size)),
            reused_count=reused_count,
            notes=notes + store.notes if store else notes,
            seconds=round(time.monotonic() - start_time, 1),
        )
        if store:
            store.write_report(report)
    return report


def _plan_variants(
    matcher: TaskMatcher,
    candidates: Sequence[Candidate],
    single_task: GradingTask | None,
    sweep: Mapping[str, Sequence[Any]] | None,
) -> tuple[list[Variant], list[str]]:
    """Return the variants to grade, and a note if `single_task` excludes some of the candidates."""
    variants = [
        Variant(task=task, candidate=candidate, reference_code=task.code, candidate_code=candidate.code)
        for candidate, task in zip(candidates, matcher.match_candidates(candidates, single_task), strict=True)
        if single_task in (None, task)
    ]
    if single_task is None:
        if sweep:
            raise UsageError(
                f"--sweep requires a single task. Select one, as in --task {variants[0].task.id}."
            )
        return variants, []
    if not variants:
        raise KcurError(f"No sample names the task {single_task.id}. Correct --task, or omit it.")
    skipped_count = len(candidates) - len(variants)
    notes = [f"Skipped {format_count(skipped_count, 'sample')} for other tasks."] if skipped_count else []
    if sweep:
        variants = build_variants(single_task, [variant.candidate for variant in variants], sweep)
    return variants, notes


def _group_rows_by_task(
    tasks: Sequence[GradingTask], variants: Sequence[Variant], rows: Sequence[VariantGrade]
) -> dict[GradingTask, list[VariantGrade]]:
    rows_by_task: dict[GradingTask, list[VariantGrade]] = {task: [] for task in tasks}
    for variant, row in zip(variants, rows, strict=True):
        rows_by_task[variant.task].append(row)
    return rows_by_task


def _has_passed_everywhere(rows: Sequence[VariantGrade]) -> bool:
    """Return whether every candidate passed at every size in at least one variant."""
    passing_pairs = {(row.candidate, row.size) for row in rows if row.passed}
    return all((row.candidate, row.size) in passing_pairs for row in rows)


def _select_fastest_rows(rows: Sequence[VariantGrade], sizes: Sequence[str]) -> dict[str, VariantGrade]:
    # Rows are ranked by speedup, because times from different GPU models are not comparable.
    passing_rows = sorted((row for row in rows if row.passed), key=lambda row: row.speedup or 0)
    fastest_by_size = {row.size: row for row in passing_rows}
    return {size: fastest_by_size[size] for size in sizes if size in fastest_by_size}
