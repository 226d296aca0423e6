import pytest

from kernel_curriculum.findings.op_labels import collect_used_ops, find_unused_labels
from kernel_curriculum.tasks.syntax import parse_program


@pytest.mark.parametrize(
    ("label", "expression", "is_used"),
    [
        ("nn.BatchNorm2d", "F.batch_norm(x)", True),
        ("F.batch_norm", "nn.LazyBatchNorm3d()(x)", True),
        ("nn.BatchNorm2d", "nn.BatchNorm3d(3)(x)", False),
        ("F.max_pool2d_with_indices", "nn.MaxPool2d(2)(x)", True),
        ("F.binary_cross_entropy_with_logits", "nn.BCEWithLogitsLoss()(x, x)", True),
        ("nn.L1Loss", "F.smooth_l1_loss(x, x)", False),
        ("torch.bmm", "x @ x", True),
        ("nn.Mish", "x * F.softplus(x).tanh()", True),
        ("nn.Mish", "x * x.tanh()", False),
        ("nn.ZeroPad2d", "F.pad(x, (1, 1))", True),
        ("torch.relu", "x.relu_()", True),
        ("torch.log2", "x.log()", False),
        ("torch.mean", "(mean := x.sum()) + mean", False),
        ("torch.tril", "self.tril(x)", False),
    ],
)
def test_find_unused_labels_accepts_aliases_and_decompositions(label, expression, is_used):
    used_ops = collect_used_ops(parse_program(expression), [])
    assert find_unused_labels([label], used_ops) == ([] if is_used else [label])
