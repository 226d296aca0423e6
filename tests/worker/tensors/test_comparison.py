import math
import random

import pytest
import torch

from kernel_curriculum.worker.tensors import comparison
from kernel_curriculum.worker.tensors.comparison import (
    compute_margin,
    compute_ranges_and_margins,
    compute_repeat_margin,
)

DTYPES = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.int64,
    torch.uint8,
]


def make_leaves(value):
    return [torch.tensor([1.0, value])]


@pytest.mark.parametrize("seed", range(60))
def test_margins_match_formula_for_random_tensors_and_chunk_sizes(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(comparison, "HOST_CHUNK_ELEMENT_COUNT", rng.choice([1, 7, 1000]))
    monkeypatch.setattr(comparison, "PREFIX_ELEMENT_COUNT", 3)
    dtype, shape = rng.choice(DTYPES), [rng.randint(1, 5) for _ in range(rng.randint(0, 3))]
    values = 20 * torch.rand(shape)
    expected, actual = values.to(dtype), (values + rng.choice([0, 0.1, 30]) * torch.rand(shape)).to(dtype)
    dim_order = rng.sample(range(len(shape)), len(shape))
    expected, actual = (
        tensor.permute(dim_order).expand(3, *[-1] * len(shape)) for tensor in (expected, actual)
    )
    promoted_expected, promoted_actual = expected.to(torch.complex128), actual.to(torch.complex128)
    expected_margin = (
        ((promoted_actual - promoted_expected).abs() / (1 + promoted_expected.abs())).max().item()
    )
    assert compute_margin([actual], [expected]) == pytest.approx(min(expected_margin, 1), rel=1e-5)
    min_value, max_value = promoted_expected.real.aminmax()
    expected_range = (-max_value.item() if expected.is_complex() else min_value.item(), max_value.item())
    assert compute_ranges_and_margins([expected], [])[0] == [pytest.approx(expected_range, rel=1e-5)]
    assert (compute_repeat_margin([actual], [expected]) == 0) == (expected_margin == 0)


def test_compute_margin_matches_infinity_but_not_nan():
    assert compute_margin(make_leaves(math.inf), make_leaves(math.inf)) == 0
    assert compute_margin(make_leaves(math.nan), make_leaves(math.nan)) == 1


def test_compute_repeat_margin_matches_only_identical_nonfinite_values():
    assert compute_repeat_margin(make_leaves(math.nan), make_leaves(math.nan)) == 0
    for actual, expected in [(0, math.inf), (-math.inf, math.inf), (math.nan, 0), (0, math.nan)]:
        assert compute_repeat_margin(make_leaves(actual), make_leaves(expected)) == 1


def test_range_is_unbounded_when_tensor_contains_nan():
    ranges, _ = compute_ranges_and_margins([torch.ones(2), *make_leaves(math.nan)], [])
    assert ranges == [(1, 1), (-math.inf, math.inf)]
