import pytest
import torch

from kernel_curriculum.worker.audit.margin_tracker import MarginTracker
from kernel_curriculum.worker.tensors.comparison import compute_elementwise_error


@pytest.mark.parametrize("seed", range(20))
def test_constant_margins_are_lower_bounds_for_random_outputs(seed):
    torch.manual_seed(seed)
    mean, deviation = torch.randn(()) * 3, torch.rand(()) ** 3 * 5
    first, second = mean + deviation * torch.randn(2, 50, dtype=torch.float64)
    tracker = MarginTracker()
    tracker.record_sample([], [first])
    tracker.record_sample([], [second], previous_outputs=[first])
    margins, outputs = tracker.compute_margins(), torch.stack([first, second])
    fill_values = torch.linspace(outputs.min(), outputs.max(), 20_001, dtype=torch.float64)
    fill_margins = compute_elementwise_error(fill_values[:, None], outputs.view(1, -1)).amax(dim=1)
    assert margins.filled == pytest.approx(min(fill_margins.min().item(), margins.constant), rel=2e-3)
    best_constant = (first * (1 + second.abs()) + second * (1 + first.abs())) / (2 + outputs.abs().sum(dim=0))
    best_constant_margin = compute_elementwise_error(best_constant, outputs).max().item()
    assert best_constant_margin >= margins.constant_lower_bound * (1 - 1e-9)
