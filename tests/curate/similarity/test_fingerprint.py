import random
import sys

import pytest

from kernel_curriculum.curate.similarity import fingerprint
from kernel_curriculum.curate.similarity.fingerprint import compute_fingerprint, iter_fingerprints
from kernel_curriculum.curate.similarity.matching import find_matches, group_matches
from kernel_curriculum.tasks.syntax import hash_syntax
from tests.support import REPOSITORY_ROOT, make_program

TWO_INPUTS = {"inputs": "[torch.randn(8, 8), torch.randn(8, 8)]"}
CONV_LAYER = {"init": "self.f = nn.Conv2d(3, 8, 3)"}

# The programs in each list perform the same computation, which differs from that of every other list.
EQUIVALENCE_CLASSES = [
    [
        make_program("return torch.relu(x)"),
        make_program("return x.relu()", inputs="[torch.rand(3)]"),
        make_program("y = x.clone()\ny.relu_()\nreturn y"),
        make_program(
            "return self.act(x)", init="self.act = nn.ReLU(inplace=True)\nself.unused = nn.Linear(2, 2)"
        ),
        make_program(
            "unused = x.exp()\nreturn rectify(input=x).contiguous()",
            preamble="from torch import relu as rectify",
        ),
        make_program("return relu(x)", inputs="[randn(4)]", preamble="from torch import *"),
        make_program("return helper(x)", preamble="helper = lambda value: F.relu(value)"),
        make_program("return self.f(x)", init="self.f = nn.Sequential(nn.Identity(), nn.ReLU())"),
        make_program("if self.on:\n    return x.relu()\nreturn x.sin()", init="self.on = True"),
        make_program(
            "return self.f['a'](x)", init="self.f = nn.ModuleDict(modules={'a': nn.ReLU(), 'b': nn.ELU()})"
        ),
        make_program(
            "return Op.apply(x)",
            preamble="class Op(torch.autograd.Function):\n  @staticmethod\n"
            "  def forward(ctx, x):\n    return x.relu()",
        ),
    ],
    [
        make_program("return x.relu().sin()"),
        make_program("for f in (torch.relu, torch.sin):\n    x = f(x)\nreturn x"),
    ],
    [make_program("return x.sin().relu()")],
    [
        make_program("return x.relu() + x"),
        make_program("y = x.relu()\ny += x\nreturn y"),
        make_program("return x.add(F.relu(x))"),
    ],
    [make_program("y = x.relu()\nreturn y + y")],
    [make_program("return 1 - x"), make_program("return torch.sub(2.5, x)")],
    [make_program("return x - 1")],
    [
        make_program("return x * rest[0].exp()", **TWO_INPUTS),
        make_program("return torch.mul(x.exp(), rest[0])", **TWO_INPUTS),
    ],
    [make_program("return x * x.exp()")],
    [
        make_program("return x > rest[0].exp()", **TWO_INPUTS),
        make_program("return torch.less(rest[0].exp(), x)", **TWO_INPUTS),
    ],
    [make_program("return x < rest[0].exp()", **TWO_INPUTS)],
    [
        make_program("return x.max(1)[0]"),
        make_program("return torch.max(x, dim=-1).values"),
        make_program("values, _ = torch.max(x, 1, True)\nreturn values"),
    ],
    [make_program("return x.max(1)[1]"), make_program("return x.max(dim=0).indices")],
    [make_program("return x.max()")],
    [make_program("return x.sum()")],
    [make_program("return x.sum(1)"), make_program("return torch.sum(x, dim=(0, 1))")],
    [
        make_program("return x.clamp(min=2)"),
        make_program("return torch.clamp_min(x, 1)"),
        make_program("return x.clip(0.5)"),
    ],
    [make_program("return x.clamp(max=0)")],
    [
        make_program("return self.f(x)", **CONV_LAYER),
        make_program("return F.conv2d(x, self.f.weight, self.f.bias, stride=2)", **CONV_LAYER),
        make_program(
            "return self.f(x)",
            init="self.f = CustomConv(3, 8, 5)",
            preamble="class CustomConv(nn.Conv2d):\n  pass",
        ),
    ],
    [make_program("return self.f(x)", init="self.f = nn.Conv2d(3, 8, 3, bias=False)")],
    [make_program("return self.f(x)", init="self.f = nn.Conv1d(3, 8, 3)")],
    [
        make_program("return F.interpolate(x, scale_factor=2)"),
        make_program("return nn.Upsample(9, mode='nearest')(x)"),
    ],
    [make_program("return F.interpolate(x, scale_factor=2, mode='bilinear')")],
    [make_program("return x.sort()[0]"), make_program("return x.sort(descending=False).values")],
    [make_program("return x.sort(descending=True)[0]"), make_program("return torch.sort(x, 1, True)[0]")],
    [make_program("return torch.einsum('ij->ji', x)"), make_program("return torch.einsum('a b -> b a', x)")],
    [make_program("return torch.einsum('ij->i', x)")],
    [make_program("return x.half()"), make_program("return x.to(x.device, dtype=torch.float16)")],
    [make_program("return x.long()")],
    [make_program("return torch.where(x > 0, x, 1)"), make_program("return x.where(x.gt(1), 2.0)")],
    [make_program("return torch.where(x > 0, 1, x)")],
    [make_program("x[x > 0] = 3\nreturn x")],
    [make_program("return x")],
    [make_program("return x.cos() if self.training else x.sin()")],
    [
        make_program(
            "for layer in self.layers:\n    x = layer(x).tanh()\nreturn x",
            init=f"self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range({depth}))",
        )
        for depth in (3, 30)
    ],
    # These cannot be interpreted, so they are compared by their structural signatures.
    [make_program(f"{name} = x.relu()\nreturn eval(rest[{index}])") for index, name in enumerate("ab")],
    [make_program("a = x.sin()\nreturn eval(rest[0])")],
    ["not ( python"],
    ["nor ( this"],
]


def is_match(first_code, second_code):
    return find_matches([compute_fingerprint(first_code)], [compute_fingerprint(second_code)]) == [0]


@pytest.mark.parametrize("programs", EQUIVALENCE_CLASSES, ids=range(len(EQUIVALENCE_CLASSES)))
def test_fingerprint_is_equal_for_equivalent_programs(programs):
    for code in programs[1:]:
        assert is_match(code, programs[0]), code


def test_fingerprint_differs_for_different_computations():
    programs = [programs[0] for programs in EQUIVALENCE_CLASSES]
    groups = group_matches(list(map(compute_fingerprint, programs)))
    assert [[programs[index] for index in group] for group in groups if len(group) > 1] == []


@pytest.mark.parametrize(
    ("call", "alias_call"),
    [("torch.trunc(x)", "torch.fix(x)"), ("torch.atan2(x, x.exp())", "torch.arctan2(x, x.exp())")],
)
def test_fingerprint_is_equal_for_operator_aliases(call, alias_call):
    code, alias_code = make_program(f"return {call}"), make_program(f"return {alias_call}")
    assert compute_fingerprint(code) == compute_fingerprint(alias_code)


@pytest.mark.parametrize(
    "forward",
    [
        "return self.forward(x)",
        "a = [x]\n" + "a = [a, a]\n" * 60 + "return a",
        "a = [x]\n" + "a = a + a\n" * 60 + "return a",
        "".join(f"{'    ' * depth}for _ in range(9):\n" for depth in range(19))
        + "    " * 19
        + "x = x + 1\nreturn x",
        "a = 'a'\n" + "a = a + f'{a}'\n" * 60 + "return x",
        "x = x.exp() if x.dim() else x.sin() * x\n" * 300 + "return x",
        "while True:\n    x = x + 9 ** 9 ** 9\nreturn x",
        "[].append()\nreturn x",
        "return " + "x + " * 900 + "x",
    ],
    ids=[
        "recursion",
        "nested-list",
        "doubled-list",
        "nested-loops",
        "doubled-string",
        "many-branches",
        "infinite-loop",
        "invalid-call",
        "long-expression",
    ],
)
def test_compute_fingerprint_terminates_for_pathological_program(forward):
    code = make_program(forward)
    assert (
        compute_fingerprint(code).keys
        == compute_fingerprint("# comment\n" + code).keys
        != compute_fingerprint(make_program()).keys
    )


def test_compute_fingerprint_accepts_arbitrary_python():
    """The package's own modules serve as programs that use every kind of statement."""
    paths = sorted((REPOSITORY_ROOT / "kernel_curriculum").rglob("*.py"))
    fingerprints = {compute_fingerprint(path.read_text() + make_program()) for path in paths}
    assert compute_fingerprint(make_program()) in fingerprints


def test_iter_fingerprints_matches_serial_results_when_task_file_shadows_module(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_MIN_BATCH_SIZE", 2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    (tmp_path / "msgspec.py").write_text("raise SystemExit('a task was run')")
    programs = [*(make_program(f"return x.{op}()") for op in ("sin", "cos", "exp")), "broken (", "é = 1"]
    assert list(iter_fingerprints(programs)) == list(map(compute_fingerprint, programs))


@pytest.mark.parametrize(
    ("rewrites_name", "seed", "min_recall"),
    [("LEXICAL_REWRITES", 0, 0.99), ("STATEMENT_REWRITES", 1, 0.95), ("STRUCTURAL_REWRITES", 2, 0.95)],
)
def test_fingerprint_matches_obfuscated_ops6k_programs(ops6k_programs, rewrites_name, seed, min_recall):
    pytest.importorskip("torch")
    from scripts import obfuscate

    rng = random.Random(seed)
    originals = rng.sample(ops6k_programs, 200)
    copies = [obfuscate.obfuscate_program(code, getattr(obfuscate, rewrites_name), rng) for code in originals]
    assert not {*map(hash_syntax, originals)} & {*map(hash_syntax, copies)}
    match_count = sum(is_match(original, copy) for original, copy in zip(originals, copies, strict=True))
    assert match_count >= min_recall * len(originals)


def test_fingerprint_distinguishes_most_ops6k_programs(ops6k_programs):
    fingerprints = list(map(compute_fingerprint, set(ops6k_programs)))
    assert len(group_matches(fingerprints)) > 4300
    assert not any(fingerprint.failure for fingerprint in fingerprints)
