from itertools import combinations
from statistics import fmean

import pytest

from kernel_curriculum.grading.metrics import compute_metrics, estimate_pass_at_k
from kernel_curriculum.grading.results import Grade
from kernel_curriculum.grading.task_matcher import GradingTask


def compute_test_metrics(*tasks):
    """Each task is its level, followed by its samples: the speedup of one that passed, or else an outcome."""
    return compute_metrics(
        {
            GradingTask(str(index), "", "", level): [
                Grade(outcome=sample, speedup=9.0 if sample == "no-kernel" else None)
                if isinstance(sample, str)
                else Grade(passed=True, outcome="passed", speedup=sample)
                for sample in samples
            ]
            for index, (level, *samples) in enumerate(tasks)
        }
    )


def test_estimate_pass_at_k_equals_mean_over_all_subsets():
    for sample_count in range(1, 9):
        for passed_count in range(sample_count + 1):
            results = [index < passed_count for index in range(sample_count)]
            expected = [fmean(map(any, combinations(results, k))) for k in range(1, sample_count + 1)]
            assert estimate_pass_at_k(sample_count, passed_count, sample_count) == pytest.approx(expected)


def test_compute_metrics_weights_tasks_equally_when_sample_counts_differ():
    metrics = compute_test_metrics(
        ("L1", 4.0, 1.0, "mismatch", "no-kernel"), ("L2", 0.5, "timeout"), (None, "mismatch", "compile-error")
    )
    assert metrics.pass_at_k == pytest.approx({"1": 1 / 3, "2": (5 / 6 + 1) / 3})
    assert metrics.fast_p == pytest.approx(
        {"0": 1 / 3, "0.5": 1 / 6, "0.8": 1 / 6, "1": 1 / 12, "1.5": 1 / 12, "2": 1 / 12}
    )
    assert metrics.fast_p_at_max_k["1"] == pytest.approx(1 / 6)
    assert metrics.geomean_speedup == pytest.approx(2 ** (1 / 3))
    assert {level: each.pass_at_k["1"] for level, each in metrics.by_level.items()} == {
        "L1": 0.5,
        "L2": 0.5,
        "none": 0,
    }
    assert metrics.by_level["L1"].pass_at_k["4"] == 1


def test_compute_metrics_counts_unscored_tasks_separately():
    metrics = compute_test_metrics(
        (None, 2.0, "mismatch", "infra-error"), (None,), (None, 8.0, "unjudgeable"), (None, "infra-error")
    )
    assert metrics.task_counts == {"scored": 1, "no-samples": 1, "unjudgeable": 1, "infra-error": 1}
    assert metrics.outcome_counts["infra-error"] == 2
    assert metrics.pass_at_k == {"1": 0.5, "2": 1}
    assert metrics.geomean_speedup == pytest.approx(2)
    assert metrics.pass_at_1_lower_bound == pytest.approx(1 / 12)
    assert metrics.by_level == {}


def test_compute_metrics_has_no_rates_when_no_task_is_scored():
    metrics = compute_test_metrics(("L1", "unjudgeable"))
    assert (metrics.pass_at_k, metrics.fast_p, metrics.geomean_speedup) == ({}, {}, None)
