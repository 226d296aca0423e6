import pytest

from kernel_curriculum.tasks.op_aliases import canonicalize_graph_op, canonicalize_op_label


@pytest.mark.parametrize("canonicalize", [canonicalize_graph_op, canonicalize_op_label])
@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("true_divide", "div"),
        ("fix", "trunc"),
        ("arctan2", "atan2"),
        ("view_as", "reshape"),
        ("broadcast_to", "expand"),
        ("logical_and", "bitwise_and"),
        ("BCELoss", "binary_cross_entropy"),
    ],
)
def test_canonicalize_resolves_alias_for_both_checks(canonicalize, alias, name):
    assert canonicalize(alias) == canonicalize(name)


@pytest.mark.parametrize(
    ("first", "second"),
    [("max", "maximum"), ("sub", "rsub"), ("clamp", "clamp_min"), ("pow", "square"), ("split", "chunk")],
)
def test_related_operators_are_equal_only_as_labels(first, second):
    assert canonicalize_op_label(first) == canonicalize_op_label(second)
    assert canonicalize_graph_op(first) != canonicalize_graph_op(second)


def test_flatten_equals_view_only_in_graphs():
    assert canonicalize_graph_op("flatten") == canonicalize_graph_op("view")
    assert canonicalize_op_label("flatten") != canonicalize_op_label("view")


@pytest.mark.parametrize(
    ("label", "expected"),
    [("nn.LazyBatchNorm2d", "batchnorm:2d"), ("&", "logicaland"), ("F.mse_loss", "mse"), ("relu_", "relu")],
)
def test_canonicalize_op_label_returns_name_stored_in_records(label, expected):
    assert canonicalize_op_label(label) == expected
    assert canonicalize_op_label(expected) == expected
