"""Programs that have each finding, and similar programs that do not."""

from tests.support import make_program

VALID_OUTPUT = "torch.tanh(x) * 3"
SCALE_BY_WEIGHTS = "return x * x.new_tensor(self.w)"
VARIABLE_LENGTH_INPUTS = "[torch.rand(random.randint(2, 10**4), 4)]"
IMPORT_DEFAULT_RNG = "from numpy.random import default_rng"

# Case name: the program and its exact set of defect codes, apart from `mutant-passes`.
DEFECT_CASES = {
    "valid": (make_program(), set()),
    "near-zero output": (make_program("return x * 1e-4"), {"zeros-pass", "constant-passes"}),
    "small output": (make_program("return x * 1e-2"), set()),
    "near-zero leaf and valid leaf": (make_program(f"return x * 1e-4, {{'y': [{VALID_OUTPUT}]}}"), set()),
    "near zero except last element": (
        make_program("y = x * 1e-4\ny[-1, -1] = 100 * x[0, 0]\nreturn y", inputs="[torch.randn(1024, 1024)]"),
        set(),
    ),
    "all false": (make_program("return x > 100"), {"zeros-pass", "constant-passes"}),
    "mask": (make_program("return x > 0"), set()),
    "near-zero complex output": (
        make_program("return torch.complex(x, x) * 1e-4"),
        {"zeros-pass", "constant-passes"},
    ),
    "imaginary": (make_program("return torch.complex(x * 1e-4, x)"), set()),
    "mean of large tensor": (
        make_program("return x.square().mean()", inputs="[torch.randn(1024, 1024)]"),
        {"constant-passes"},
    ),
    "mean of small tensor": (make_program("return x.square().mean()", inputs="[torch.randn(300)]"), set()),
    "python float": (
        make_program("return x.square().mean().item()", inputs="[torch.randn(2**20)]"),
        {"constant-passes"},
    ),
    "single boolean": (make_program("return x[0, 0] > 0"), set()),
    "changes on half of samples": (make_program("return (x[0, 0] > 0) + torch.ones_like(x)"), set()),
    "matches only fill value": (
        make_program("return x.softmax(dim=1)", inputs="[torch.rand(64, 80)]"),
        {"constant-passes"},
    ),
    "range exceeds fill tolerance": (
        make_program("return x.softmax(dim=1)", inputs="[torch.rand(64, 40)]"),
        set(),
    ),
    "almost constant": (
        make_program("return torch.arange(64).to(x) / 64 + x * 0.015", inputs="[torch.rand(64, 64)]"),
        {"constant-passes"},
    ),
    "two integer values": (make_program("return 60 + (x > 0)"), set()),
    "constant with data-dependent shape": (make_program("return 1 + 0 * x[x > 0]"), set()),
    "constant with input-dependent shape": (
        make_program(
            "return x.softmax(dim=1).sum(dim=1)", inputs=VARIABLE_LENGTH_INPUTS, preamble="import random"
        ),
        {"constant-passes"},
    ),
    "loss of small tensors": (
        make_program("return F.cosine_similarity(x, *rest).mean()", inputs="list(torch.rand(2, 4, 4, 4, 3))"),
        set(),
    ),
    "ignores input": (
        make_program("return self.w * 2", init="self.w = nn.Parameter(torch.randn(64, 64))"),
        {"constant-passes"},
    ),
    "zero for some weights": (
        make_program("return torch.relu(self.w) * x * 50", init="self.w = nn.Parameter(torch.randn(1))"),
        set(),
    ),
    "reuses output buffer": (
        make_program(
            "return torch.mul(x, 3, out=self.out)", init="self.register_buffer('out', torch.zeros(64, 64))"
        ),
        set(),
    ),
    "input within tolerance": (make_program("return x * 1.001"), {"input-passes"}),
    "input outside tolerance": (make_program("return x * 1.05"), set()),
    "swaps inputs": (
        make_program("return rest[0] + 0, None, x + 0", inputs="[torch.randn(8, 8), torch.randn(8, 8)]"),
        {"input-passes"},
    ),
    "passes through one leaf": (make_program(f"return x, {VALID_OUTPUT}"), set()),
    "input leaf and constant leaf": (
        make_program("return x * 1.001, x.square().mean()", inputs="[torch.randn(1024, 1024)]"),
        {"input-passes"},
    ),
    "reshaped and cast input": (
        make_program("return x.relu().flatten().double()", inputs="[torch.rand(64, 64)]"),
        {"input-passes"},
    ),
    "only reshapes and casts": (make_program("return torch.stack(x.chunk(2)).double()"), set()),
    "many inputs, reversed": (
        make_program("return [item * 1.001 for item in x[::-1]]", inputs="[list(torch.randn(70, 4))]"),
        {"input-passes"},
    ),
    "mutates input": (make_program("return x.mul_(3)"), set()),
    "mutates input data": (make_program("x.data.add_(1)\nreturn x * 3"), set()),
    "nan": (make_program("return x.log()"), {"nonfinite-output"}),
    "one overflow in half": (
        make_program("y = x.half()\ny[5, 5] = 60_000\nreturn x.sin(), y * 3"),
        {"nonfinite-output"},
    ),
    "nan on a third of samples": (
        make_program("return x * (x[0, 0] + 0.43).sqrt().add(3)"),
        {"nonfinite-output"},
    ),
    "sqrt of positive values": (make_program("return x * (x.abs() + 4).sqrt()"), set()),
    "large finite output": (make_program("return x * 1e37"), set()),
    "uninitialized": (
        make_program("return x + self.w", init="self.w = nn.Parameter(torch.empty(64))"),
        {"nonfinite-output"},
    ),
    "initializes empty tensor": (make_program("y = torch.empty_like(x)\nreturn y.copy_(x * 3)"), set()),
    "torch noise": (make_program("return x + torch.randn_like(x)"), {"random-output"}),
    "numpy noise": (
        make_program("return x * (2 + np.random.rand())", preamble="import numpy as np"),
        {"random-output"},
    ),
    "python random choice": (
        make_program("return x * random.choice([2, 3])", preamble="import random"),
        {"random-output"},
    ),
    "unused random values": (make_program(f"return {VALID_OUTPUT} + 0 * torch.rand_like(x)"), set()),
    "lazy": (make_program("return self.fc(x)", init="self.fc = nn.LazyLinear(64)"), set()),
    "output depends on call count": (
        make_program("self.n += 1\nreturn x * self.n", init="self.n = 1"),
        {"unstable-output"},
    ),
    "unused call count": (make_program(f"self.n += 1\nreturn {VALID_OUTPUT}", init="self.n = 1"), set()),
    "unseeded weights": (
        make_program(
            SCALE_BY_WEIGHTS, init="self.w = default_rng().normal(size=64)", preamble=IMPORT_DEFAULT_RNG
        ),
        {"unstable-output"},
    ),
    "unseeded constant": (
        make_program(
            SCALE_BY_WEIGHTS,
            init="self.w = W",
            preamble=f"{IMPORT_DEFAULT_RNG}\nW = default_rng().normal(size=64)",
        ),
        {"unstable-output"},
    ),
    "locally seeded weights": (
        make_program(
            SCALE_BY_WEIGHTS, init="self.w = default_rng(1).normal(size=64)", preamble=IMPORT_DEFAULT_RNG
        ),
        set(),
    ),
    "seeded module-level generator": (
        make_program(
            SCALE_BY_WEIGHTS,
            init="self.w = G.normal(size=64)",
            preamble=f"import os\n{IMPORT_DEFAULT_RNG}\nG = default_rng(1)",
        ),
        set(),
    ),
    "caches scale of first input": (
        make_program(
            "self.n = self.n or x.max()\nreturn 9 * x / self.n", init="self.n = 0", preamble="import time"
        ),
        set(),
    ),
    "global input": (
        make_program(inputs="[X]", preamble="X = torch.randn(64, 64)"),
        {"fixed-inputs", "constant-passes"},
    ),
    "locally seeded inputs": (
        make_program(inputs="[torch.randn(64, 64, generator=torch.Generator().manual_seed(1))]"),
        {"fixed-inputs", "constant-passes"},
    ),
    "one input of two is fixed": (make_program(inputs="[torch.randn(64, 64), torch.ones(4)]"), set()),
    "numpy input": (
        make_program(inputs="[torch.tensor(np.random.randn(64, 64))]", preamble="import numpy as np"),
        set(),
    ),
    "none": (make_program("return None"), {"empty-output"}),
    "no elements": (make_program("return x[x > 100], []"), {"empty-output"}),
    "one leaf is empty": (make_program(f"return x[:0], {VALID_OUTPUT}"), set()),
    "shape depends on values": (make_program("return x[x > 0] * 3"), set()),
    "sorted": (make_program("return x.sort(dim=1)"), set()),
    "sparse": (make_program("return (x * 3).relu().to_sparse()"), set()),
    "bfloat16": (make_program(inputs="[torch.randn(64, 64, dtype=torch.bfloat16)]"), set()),
    "normalizes normal inputs": (
        make_program(
            "return self.norm(x)", init="self.norm = nn.BatchNorm1d(8)", inputs="[torch.randn(16, 8)]"
        ),
        {"input-passes"},
    ),
    "dropout": (make_program("return self.drop(x * 3)", init="self.drop = nn.Dropout()"), {"random-output"}),
    "dropout fixed in eval mode": (
        make_program("return self.drop(x * 3)", init="self.drop = nn.Dropout().eval()"),
        set(),
    ),
    "nested": (
        make_program("return x[0] * x[1]['a']", inputs="[[torch.randn(9, 9), {'a': torch.randn(9, 9)}]]"),
        set(),
    ),
    "mutates input list": (make_program("return x.pop() * 3", inputs="[[torch.randn(9, 9)]]"), set()),
    "branches": (make_program("return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 3"), set()),
    "string input": (
        make_program(
            "return torch.arange(9.0) * int(x)",
            inputs="[str(random.randint(2, 10**6))]",
            preamble="import random",
        ),
        set(),
    ),
    "mutates numpy input": (
        make_program(
            "x += 1\nreturn torch.tensor(x * 3)",
            inputs="[np.random.randn(99)]",
            preamble="import numpy as np",
        ),
        set(),
    ),
    "object in reused buffer": (
        make_program(
            "return Normal(torch.mul(x, 3, out=self.out), 1)",
            init="self.register_buffer('out', torch.zeros(64, 64))",
            preamble="from torch.distributions import Normal",
        ),
        set(),
    ),
    "scripted": (
        make_program("return f(x)", preamble="@torch.jit.script\ndef f(x):\n    return x * 3"),
        set(),
    ),
    "recurrent": (
        make_program("return self.rnn(x)", init="self.rnn = nn.LSTM(8, 16)", inputs="[torch.randn(5, 4, 8)]"),
        set(),
    ),
    "linear": (make_program("return self.fc(x)", init="self.fc = nn.Linear(64, 32)"), set()),
}

# Note code: the name of a case that has the note, and of a case that does not.
NOTE_CASES = {
    "mutates-inputs": ("mutates input data", "initializes empty tensor"),
    "nested-inputs": ("nested", "swaps inputs"),
    "multi-output": ("sorted", "nested"),
    "mode-dependent": ("normalizes normal inputs", "dropout fixed in eval mode"),
}

CASES_WITH_PASSING_MUTANT = {
    *("near-zero leaf and valid leaf", "near zero except last element", "near-zero complex output"),
    *("mean of large tensor", "python float", "matches only fill value", "range exceeds fill tolerance"),
    *("input leaf and constant leaf", "reshaped and cast input", "normalizes normal inputs"),
}
