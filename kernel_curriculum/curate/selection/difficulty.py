"""Sorting tasks by difficulty: by their pass rates, then by their measured sizes."""

from collections.abc import Sequence
from math import inf

from ...errors import KcurError
from .task_entries import TaskEntry


def sort_by_difficulty(entries: Sequence[TaskEntry], *, hard_first: bool) -> list[TaskEntry]:
    """Sort by failure rate, then by op count, traced operator count and FLOPs.

    A missing value sorts last in both directions.

    Raises:
        KcurError: No entry has any of these values.
    """
    sign = -1 if hard_first else 1
    metrics = {entry: _get_difficulty_metrics(entry) for entry in entries}
    if all(value is None for values in metrics.values() for value in values):
        raise KcurError(
            "Cannot order the tasks by difficulty: no task has `ops`, a verification record or a pass rate. "
            "Run `kcur verify` and pass its records with --verified, or pass --difficulty."
        )
    return sorted(
        entries, key=lambda entry: [inf if value is None else sign * value for value in metrics[entry]]
    )


def _get_difficulty_metrics(entry: TaskEntry) -> tuple[float | None, ...]:
    ops, profile = entry.task.ops, entry.profile
    traced_op_count, flops = (profile.traced_ops, profile.flops) if profile else (None, None)
    failure_rate = None if entry.pass_rate is None else 1 - entry.pass_rate
    return failure_rate, traced_op_count if ops is None else len(ops), traced_op_count, flops
