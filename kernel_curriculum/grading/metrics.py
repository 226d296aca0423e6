"""Computes pass@k, fast_p and the geometric mean speedup from the grades of each task's samples."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import get_args

from msgspec.structs import replace

from .report import Metrics, TaskScore, TaskStatus
from .results import Grade, Outcome
from .task_matcher import GradingTask

SPEEDUP_THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
"""The values of p in fast_p. KernelBench reports the same ones."""
_NO_LEVEL_KEY = "none"
_MIN_SPEEDUP = 1e-4


def compute_metrics(grades_by_task: Mapping[GradingTask, Sequence[Grade]]) -> Metrics:
    """Return the metrics of all tasks and of each level. A task without samples must have an empty entry."""
    grades_by_level = defaultdict(list)
    for task, grades in grades_by_task.items():
        grades_by_level[task.level or _NO_LEVEL_KEY].append(grades)
    levels = [] if list(grades_by_level) == [_NO_LEVEL_KEY] else sorted(grades_by_level)
    return replace(
        _aggregate_tasks(list(grades_by_task.values())),
        by_level={level: _aggregate_tasks(grades_by_level[level]) for level in levels},
    )


def build_task_score(task: GradingTask, grades: Sequence[Grade]) -> TaskScore:
    return TaskScore(
        task_id=task.id,
        level=task.level,
        status=_get_task_status(grades),
        sample_count=len(grades),
        infra_error_count=len(grades) - len(_drop_infra_errors(grades)),
        passed_count=sum(grade.passed for grade in grades),
        best_speedup=max(_list_speedups(grades), default=None),
    )


def estimate_pass_at_k(sample_count: int, passed_count: int, max_k: int) -> list[float]:
    """Return `1 - C(sample_count - passed_count, k) / C(sample_count, k)` for each k from 1 to `max_k`.

    This is the probability that k samples, drawn without replacement, include one that passed.
    """
    estimates = []
    failure_probability = 1.0
    for drawn_count in range(max_k):
        remaining_count = sample_count - drawn_count
        failure_probability *= max(remaining_count - passed_count, 0) / remaining_count
        estimates.append(1 - failure_probability)
    return estimates


def _aggregate_tasks(task_grades: Sequence[Sequence[Grade]]) -> Metrics:
    """Return the metrics of a set of tasks. `task_grades` has the grades of one task per item."""
    status_counts = Counter(map(_get_task_status, task_grades))
    outcome_counts = Counter(grade.outcome for grades in task_grades for grade in grades)
    scored_tasks = [grades for grades in task_grades if _get_task_status(grades) == "scored"]
    sample_counts = [len(_drop_infra_errors(grades)) for grades in scored_tasks]
    passed_counts = [sum(grade.passed for grade in grades) for grades in scored_tasks]
    task_speedups = [_list_speedups(grades) for grades in scored_tasks]
    # Every k is computed over the same tasks, so the task with the fewest samples limits k.
    max_k = min(sample_counts, default=0)

    def estimate_mean_curve(success_counts: Sequence[int]) -> list[float]:
        curves = [
            estimate_pass_at_k(sample_count, success_count, max_k)
            for sample_count, success_count in zip(sample_counts, success_counts, strict=True)
        ]
        return [round(fmean(estimates), 12) for estimates in zip(*curves, strict=True)]

    fast_curves = {
        f"{threshold:g}": estimate_mean_curve(
            [sum(speedup > threshold for speedup in speedups) for speedups in task_speedups]
        )
        for threshold in (SPEEDUP_THRESHOLDS if scored_tasks else ())
    }
    all_speedups = [speedup for speedups in task_speedups for speedup in speedups]
    pass_rates = [count / len(grades) for count, grades in zip(passed_counts, scored_tasks, strict=True)]
    return Metrics(
        pass_at_k={str(k): value for k, value in enumerate(estimate_mean_curve(passed_counts), 1)},
        max_k=max_k,
        fast_p={threshold: curve[0] for threshold, curve in fast_curves.items()},
        fast_p_at_max_k={threshold: curve[-1] for threshold, curve in fast_curves.items()},
        geomean_speedup=geometric_mean(all_speedups) if all_speedups else None,
        pass_at_1_lower_bound=round(sum(pass_rates) / len(task_grades), 12),
        task_counts={status: status_counts[status] for status in get_args(TaskStatus)},
        outcome_counts={outcome: outcome_counts[outcome] for outcome in get_args(Outcome)},
    )


def _get_task_status(grades: Sequence[Grade]) -> TaskStatus:
    outcomes = {grade.outcome for grade in grades}
    if not outcomes:
        return "no-samples"
    # Each device measures a task itself, so a borderline task can be unjudgeable on only some of them.
    if "unjudgeable" in outcomes:
        return "unjudgeable"
    return "infra-error" if outcomes == {"infra-error"} else "scored"


def _drop_infra_errors(grades: Sequence[Grade]) -> list[Grade]:
    return [grade for grade in grades if grade.outcome != "infra-error"]


def _list_speedups(grades: Sequence[Grade]) -> list[float]:
    """Return the speedups of the passing samples. A speedup that was rounded to 0 is still positive."""
    return [max(grade.speedup or 0, _MIN_SPEEDUP) for grade in grades if grade.passed]
