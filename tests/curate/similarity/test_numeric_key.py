"""Operators against their written-out and functional forms."""

import random

import pytest

from kernel_curriculum.curate.similarity.fingerprint import compute_fingerprint
from kernel_curriculum.curate.similarity.matching import Fingerprint, find_matches, group_matches
from kernel_curriculum.curate.similarity.op_formulas import FORMULAS
from tests.support import make_program

torch = pytest.importorskip("torch")

PREAMBLE = """
import math
def standardize(x, dim):
    return (x - x.mean(dim, keepdim=True)) / (x.var(dim, correction=0, keepdim=True) + 1e-5).sqrt()
"""
INIT = """
self.w, self.b = nn.Parameter(torch.ones(16)), nn.Parameter(torch.zeros(16))
self.linear, self.bn, self.table = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Embedding(16, 16)
self.prelu = nn.PReLU()
""".strip()
# The expressions in a row have the same value, which differs from that of every other row.
EQUIVALENT_EXPRESSIONS = [
    ["nn.Softsign()(x)", "x / (1 + x.abs())", "x * (abs(x) + 1.0).reciprocal()"],
    ["F.silu(x)", "x * x.sigmoid()", "x / (1 + torch.exp(-x))"],
    ["F.silu(x).cumsum(0)", "(torch.sigmoid(x) * x).cumsum(0)"],
    ["F.silu(x.cumsum(0)) * y", "y * x.cumsum(0) * x.cumsum(0).sigmoid()"],
    ["x * y.sigmoid()", "x / (1 + (-y).exp())"],
    [
        "F.relu(x)",
        "x.clamp(min=0)",
        "x * (x > 0)",
        "torch.max(x, torch.zeros_like(x))",
        "x.masked_fill(x < 0, 0)",
    ],
    ["nn.ReLU6()(x)", "x.relu().clamp_max(6)", "nn.Hardtanh(0, 6)(x)"],
    ["nn.LeakyReLU(0.2)(x)", "torch.maximum(x, 0.2 * x)"],
    ["self.prelu(x)", "torch.where(x > 0, x, self.prelu.weight * x)"],
    ["nn.Threshold(0.5, 2)(x)", "torch.where(x <= 0.5, 2.0, x)"],
    ["F.elu(x, alpha=2)", "x.relu() + 2 * (x.clamp(max=0).exp() - 1)", "F.celu(x * 2, 2) - x.relu()"],
    ["F.selu(x)", "1.0507 * torch.where(x > 0, x, 1.6733 * x.expm1())"],
    [
        "nn.GELU()(x)",
        "x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))",
        "0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x.pow(3))))",
        "x / 2 * torch.erfc(-x / 1.41421)",
    ],
    ["F.mish(x)", "x * F.softplus(x).tanh()"],
    ["nn.Softplus(2)(x)", "(x * 2).exp().log1p() / 2"],
    ["F.softplus(x).sin()", "torch.where(x > 20, x, x.exp().log1p()).sin()"],
    ["nn.ZeroPad2d(1)(x)", "F.pad(x, (1, 1, 1, 1))", "F.pad(x, torch.Size([1, 1, 1, 1]))"],
    ["nn.ZeroPad1d(1)(x).sin()"],
    ["nn.ZeroPad2d(1)(x).sin()"],
    ["F.logsigmoid(x)", "x.sigmoid().log()", "-torch.logaddexp(-x, torch.tensor(0.0))"],
    ["F.hardswish(x)", "x * F.hardsigmoid(x)", "x * (x + 3).clamp(0, 6) * 0.16667"],
    ["F.hardshrink(x)", "torch.where(x.abs() > 0.5, x, 0)", "x * ((x > 0.5) | (x < -0.5))"],
    ["F.softshrink(x)", "x.sign() * (x.abs() - 0.5).relu()"],
    ["F.tanhshrink(x)", "x - x.sinh() / x.cosh()"],
    ["nn.GLU()(x)", "x.chunk(2, -1)[0] * x.chunk(2, dim=-1)[1].sigmoid()"],
    ["torch.addcmul(x, x, y, value=2)", "x * (1 + y + y)"],
    ["torch.lerp(x, y, 0.25)", "0.75 * x + y / 4"],
    ["x.frac()", "x.fmod(1)", "x - x.div(1, rounding_mode='trunc')"],
    ["x % 2", "x - x // 2 * 2"],
    ["x.mean(1)", "x.sum(1) / x.size(1)", "x.sum(dim=1) / 16", "F.adaptive_avg_pool1d(x, 1).squeeze(1)"],
    ["x.mean()", "x.sum() / x.numel()"],
    ["x.sum(1)"],
    ["x.sum(1).mean(0)"],
    ["x.amax(1)", "x.max(dim=1).values"],
    ["x.relu().amax(1)"],
    [
        "x.std(1, correction=0)",
        "(x.square().mean(1) - x.mean(1) ** 2).sqrt()",
        "torch.std_mean(x, 1, False)[0]",
    ],
    ["x.norm(dim=1)", "torch.linalg.vector_norm(x, 2, 1)", "(x * x).sum(1) ** 0.5"],
    ["F.normalize(x)", "x / x.norm(dim=1, keepdim=True).clamp(min=1e-12)"],
    ["F.cosine_similarity(x, y)", "(F.normalize(x) * F.normalize(y)).sum(1)"],
    ["F.pairwise_distance(x, y)", "(y - x).norm(dim=-1)"],
    [
        "nn.Softmax(1)(x)",
        "F.softmin(-x, 1)",
        "x.log_softmax(1).exp()",
        "(z := (x - x.max(1, keepdim=True)[0]).exp()) / z.sum(1, keepdim=True)",
    ],
    ["x.log_softmax(1)", "x - x.logsumexp(1)[:, None]"],
    ["nn.RMSNorm(16)(x)", "x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.w"],
    [
        "nn.LayerNorm(16)(x).sin()",
        "standardize(x, -1).sin()",
        "(self.w * (x - x.mean(-1, True)) / (x.std(-1, False, True) + 1e-6) + self.b).sin()",
    ],
    [
        "self.bn(x)",
        "F.batch_norm(x, torch.zeros(16), torch.ones(16), training=True)",
        "standardize(x, 0) + self.b",
    ],
    ["self.bn(x.log_softmax(1))", "standardize(x.log_softmax(1), 0)"],
    ["F.layer_norm(x, [16]).cos()"],
    ["self.bn(x).cos()"],
    ["nn.MSELoss()(x, y)", "((y - x) ** 2).mean()"],
    ["nn.MSELoss(reduction='sum')(x, y)", "torch.dist(x, y) ** 2"],
    ["F.l1_loss(x, y)", "(x - y).abs().mean()"],
    [
        "F.smooth_l1_loss(x, y)",
        "F.huber_loss(x, y)",
        "torch.where((d := (x - y).abs()) < 1, d * d / 2, d - 0.5).mean()",
    ],
    [
        "F.binary_cross_entropy_with_logits(x / 4, y.sigmoid())",
        "nn.BCELoss()((x / 4).sigmoid(), y.sigmoid())",
    ],
    ["F.kl_div(x, y.exp(), reduction='sum')", "F.kl_div(x, y, reduction='sum', log_target=True)"],
    ["F.soft_margin_loss(x, y)", "F.softplus(-x * y).mean()"],
    [
        "nn.CrossEntropyLoss()(x, y.argmax(1))",
        "F.nll_loss(x.log_softmax(1), y.argmax(1))",
        "-x.log_softmax(1).gather(1, y.argmax(1).unsqueeze(1)).mean()",
        "(x.logsumexp(1) - x[torch.arange(16), y.argmax(1)]).mean()",
    ],
    [
        "self.linear(x)",
        "x @ self.linear.weight.T + self.linear.bias",
        "torch.addmm(self.linear.bias, x, self.linear.weight.t())",
    ],
    ["x @ y", "torch.einsum('ij,jk->ik', x, y)", "(y.T @ x.permute(1, 0)).T"],
    ["x @ y.T", "torch.einsum('ik,jk->ij', x, y)"],
    [
        "F.scaled_dot_product_attention(x, y, y)",
        "torch.softmax(x @ y.transpose(-2, -1) / math.sqrt(x.size(-1)), -1) @ y",
        "((x * 16**-0.5) @ y.mT).softmax(-1) @ y",
    ],
    ["self.table(x.argmax(1))", "self.table.weight[x.argmax(1)]"],
    ["nn.UpsamplingNearest2d(20)(x[None, None])", "F.interpolate(x[None, None], 20)"],
    ["x > 100"],
    ["x.exp() < 0"],
]


def make_task(expression, *, swap_inputs=False):
    forward = f"{'y, x' if swap_inputs else 'x, y'} = x, rest[0]\nreturn {expression}"
    inputs = "[torch.randn(16, 16) * 2, torch.randn(16, 16) * 2]"
    return make_program(forward, init=INIT, inputs=inputs, preamble=PREAMBLE)


def run_task(code):
    namespace = {}
    exec(code, namespace)
    torch.manual_seed(0)
    return namespace["Model"]()(*namespace["get_inputs"]())


@pytest.mark.parametrize("expressions", EQUIVALENT_EXPRESSIONS, ids=lambda expressions: expressions[0])
def test_fingerprint_matches_expressions_that_torch_evaluates_equally(expressions):
    first, *others = map(make_task, expressions)
    for code, expression in zip(others, expressions[1:], strict=True):
        torch.testing.assert_close(run_task(code), run_task(first), atol=1e-3, rtol=1e-3, msg=expression)
        assert find_matches([compute_fingerprint(code)], [compute_fingerprint(first)]) == [0], expression


def test_fingerprint_distinguishes_different_expressions():
    expressions = [row[0] for row in EQUIVALENT_EXPRESSIONS]
    groups = group_matches([compute_fingerprint(make_task(expression)) for expression in expressions])
    assert [[expressions[index] for index in group] for group in groups if len(group) > 1] == []


def test_fingerprint_matches_written_out_operator_when_inputs_are_swapped():
    named, written_out = make_task("F.silu(x) - y"), make_task("x * x.sigmoid() - y", swap_inputs=True)
    assert find_matches([compute_fingerprint(named)], [compute_fingerprint(written_out)]) == [0]


def test_fingerprint_matches_function_but_not_layer_of_another_rank():
    layers = [
        "nn.BatchNorm1d(4)(x)",
        "nn.BatchNorm2d(4)(x)",
        "nn.SyncBatchNorm(4)(x)",
        "nn.GroupNorm(2, 4)(x)",
    ]
    fingerprints = [compute_fingerprint(make_task(layer)) for layer in layers]
    assert find_matches(fingerprints, fingerprints[1:2]) == [None, 0, 0, None]
    function_fingerprint = compute_fingerprint(make_task("F.batch_norm(x, y, y, y, y)"))
    assert find_matches(fingerprints, [function_fingerprint]) == [0, 0, 0, None]


def test_compute_fingerprint_accepts_any_arguments_for_any_formula():
    rng = random.Random(0)
    values = [
        "x",
        "x",
        "y",
        "self.w",
        "0",
        "-1",
        "1e400",
        "10**400",
        "1" * 400,
        "2j",
        "None",
        "True",
        "'ij,jk->ik'",
    ]
    values += ["[]", "[1, 2]", "[x]", "{}", "x.shape", "torch.max(x, 1)", "torch.var_mean(x)[1]"]
    for op in FORMULAS:
        for _ in range(8):
            arguments = [
                *rng.choices(values, k=rng.randrange(5)),
                *rng.sample([f"dim={rng.choice(values)}"], rng.randrange(2)),
            ]
            expression = f"torch.{op}({', '.join(arguments)})[0] * x"
            assert compute_fingerprint(make_task(expression)).failure is None, expression


def test_group_matches_joins_programs_that_match_a_third():
    fingerprints = [Fingerprint(keys) for keys in (("a",), ("x",), ("b",), ("b", "c"), ("c", "a"))]
    assert group_matches(fingerprints) == [[0, 2, 3, 4], [1]]
