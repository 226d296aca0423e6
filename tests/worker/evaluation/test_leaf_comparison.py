import pytest
import torch

from kernel_curriculum.worker.evaluation.leaf_comparison import LeafComparison

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.float8_e4m3fn),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (5, 7)], ids=str)
def test_leaf_comparison_reports_only_the_wrong_value_in_every_dtype(device, dtype, shape):
    values = torch.full(shape, 96.0, device=device)
    wrong_values = values.clone()
    wrong_values.view(-1)[-1] = 0
    expected, actual = values.to(dtype), wrong_values.to(dtype)
    assert not LeafComparison(expected.clone(), expected, 1e-2, may_hold_indices=True).mismatch_count
    leaf = LeafComparison(actual, expected, 1e-2, may_hold_indices=True)
    is_float = expected.is_floating_point() and expected.element_size() > 1
    leaf.accept_accurate_values(expected.double() if is_float else expected)
    leaf.accept_unstable_values(expected, is_limited=False)
    assert (leaf.mismatch_count, leaf.count_plain_mismatches(1e-2), leaf.has_overflow()) == (1, 1, False)
    assert f"at {[size - 1 for size in shape]} is" in leaf.describe_mismatches()
    leaf.accept_jumps(actual)
    assert not leaf.mismatch_count


@pytest.mark.parametrize("scale", [1, 1e-3, 1e-12])
def test_leaf_comparison_applies_tolerance_relative_to_scale_beside_non_finite_values(scale):
    expected = torch.randn(1000, generator=torch.Generator().manual_seed(0)) * scale
    expected[:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    assert not LeafComparison(expected + 0.005 * scale, expected, 1e-2, False).mismatch_count
    assert LeafComparison(expected * 1.07, expected, 1e-2, False).mismatch_count > 500
    assert LeafComparison(expected.nan_to_num(), expected, 1e-2, False).mismatch_count == 3
