"""The result types of `grade`. Their field names are also the keys of `kcur grade --json`."""

from typing import Any, Literal

from msgspec import Struct

from ..findings.records import Environment, Mode
from .results import Baseline, Grade, Outcome

DEFAULT_SIZE_LABEL = "default"
"""The `size` of a variant for which no constant of the task is swept."""

TaskStatus = Literal["scored", "no-samples", "unjudgeable", "infra-error"]
"""Whether a task counts in the metrics. Only `scored` tasks do.

- `scored`: At least one sample was graded, and none is `unjudgeable`.
- `no-samples`: No sample names the task.
- `unjudgeable`: At least one of its samples has that outcome.
- `infra-error`: The environment failed for all of its samples.
"""


class VariantGrade(Grade, frozen=True, kw_only=True):
    """The grade of one candidate with one combination of swept constants.

    Attributes:
        task_id: The task's id.
        task_sha256: The SHA-256 of the task's code before constants were substituted.
        candidate: The candidate's path, followed by `:NUMBER` if the file contains several candidates.
        variant: `candidate`, followed by the swept constants.
        size: The swept constants of the task, or "default" if there are none.
        constants: The value of each swept constant.
        candidate_sha256: The SHA-256 of the candidate's code before constants were substituted.
        grading_sha256: A hash of both programs, the options and the environment. A later run reuses the row
            if it computes the same hash.
    """

    task_id: str
    task_sha256: str
    candidate: str
    variant: str
    size: str
    constants: dict[str, Any]
    candidate_sha256: str
    grading_sha256: str


class TaskScore(Struct, frozen=True, kw_only=True):
    """The results of one task's samples.

    Attributes:
        task_id: The task's id.
        level: The task's level, such as "L2" or KernelBench's "level1", if it has one.
        status: Whether the task counts in the metrics.
        sample_count: The number of its samples.
        infra_error_count: The number of those for which the environment failed.
        passed_count: The number of those that passed.
        best_speedup: The highest speedup of a sample that passed.
    """

    task_id: str
    level: str | None
    status: TaskStatus
    sample_count: int
    infra_error_count: int
    passed_count: int
    best_speedup: float | None


class Metrics(Struct, frozen=True, kw_only=True):
    """The metrics of a set of tasks. Each is a mean over the `scored` tasks, unless stated otherwise.

    A sample with the outcome `infra-error` counts as neither passed nor failed.

    Attributes:
        pass_at_k: The unbiased probability that at least one of k samples passes. It has every k from 1 to
            `max_k`.
        max_k: The smallest number of graded samples of a scored task, or 0 if no task is scored.
        fast_p: The probability that one sample passes with a speedup above p.
        fast_p_at_max_k: The unbiased probability that at least one of `max_k` samples does.
        geomean_speedup: The geometric mean over the scored tasks' passing samples, if there are any.
        pass_at_1_lower_bound: pass@1 over all tasks, where a task that is not scored and a sample with an
            `infra-error` count as failed.
        task_counts: The number of tasks with each status.
        outcome_counts: The number of samples with each outcome.
        by_level: The same metrics for each level, with the key "none" for the tasks that have no level. It
            is empty if no task has a level, and in a level's own metrics.
    """

    pass_at_k: dict[str, float]
    max_k: int
    fast_p: dict[str, float]
    fast_p_at_max_k: dict[str, float]
    geomean_speedup: float | None
    pass_at_1_lower_bound: float
    task_counts: dict[TaskStatus, int]
    outcome_counts: dict[Outcome, int]
    by_level: dict[str, "Metrics"] = {}


class GradeReport(Struct, frozen=True, kw_only=True):
    """The result of `grade`.

    A single-task run is one whose source has one task, or that selects one with `task`.

    Attributes:
        ok: In a single-task run, whether every candidate passed at every size in at least one variant.
            Otherwise, whether at least one task is scored and no outcome is `infra-error`.
        task_id: The task's id in a single-task run, or else None.
        task_sha256: The SHA-256 of that task's code.
        mode: The mode in which the models ran.
        environment: The hardware and library versions of the first device.
        metrics: pass@k, fast_p and the counts. It is None for a sweep.
        tasks: The results of each task. It is empty for a sweep.
        references: The baseline for each size. It is empty except in a single-task run.
        rows: The grade of each variant, in the order of the candidates.
        selected: The fastest passing variant for each size. It is empty except in a single-task run.
        reused_count: The number of rows that were read from `output` instead of being graded again.
        notes: Messages about the samples or earlier results that this run left out.
        seconds: The duration of the call.
    """

    ok: bool
    task_id: str | None
    task_sha256: str | None
    mode: Mode
    environment: Environment
    metrics: Metrics | None
    tasks: list[TaskScore]
    references: dict[str, Baseline]
    rows: list[VariantGrade]
    selected: dict[str, VariantGrade]
    reused_count: int
    notes: list[str]
    seconds: float
