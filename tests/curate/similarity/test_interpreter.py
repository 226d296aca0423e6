"""The syntax that the abstract interpreter follows, and the failures that it reports."""

import ast

import pytest

from kernel_curriculum.curate.similarity import expression_evaluator, interpreter
from kernel_curriculum.curate.similarity.fingerprint import compute_fingerprint
from kernel_curriculum.curate.similarity.matching import find_matches
from tests.support import make_program

PREAMBLE = """
import asyncio, contextlib, dataclasses, functools, operator, typing
from torch.utils.checkpoint import checkpoint

@dataclasses.dataclass
class Options:
    mode: str
    size: int = 3

class Pair(typing.NamedTuple):
    first: object
    second: object

def add_cos(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x).cos()
    return wrapper
"""
INIT = "self.mode = 'Sin'\nself.steps = [torch.sin, torch.clone, torch.cos]"
# Each computes `x.sin().cos()`.
FORWARD_BODIES = [
    "match self.mode.lower():\n case 'exp' | 'log': x = x.exp()\n case 'sin': x = x.sin()\n"
    " case _: x = x.tan()\nreturn x.cos()",
    "match x.dim():\n case 2: return x.sin().cos()\n case _: raise ValueError",
    "match x.shape:\n case [_]: return x\n case [_, _]: return x.sin().cos()\n case _: return x.exp()",
    "match [x, x.sin(), None]:\n case [y]: return y\n case [*_, y, None]: return y.cos()",
    "match {'a': x.sin(), 'b': x}:\n case {'c': y}: return y\n"
    " case {'b': _, **others}: return others['a'].cos()",
    "match Options('sin'):\n case Pair(): return x\n case Options('exp'): return x\n"
    " case Options(mode='sin'): return x.sin().cos()",
    "match x.sin():\n case None: return x\n case torch.Tensor() as y if self.mode: return y.cos()",
    "if self.mode in ('Exp', 'Log'):\n return x\nreturn x.sin().cos()",
    "def generate():\n yield x.sin()\n yield from [x]\ny, _ = generate()\nreturn y.cos()",
    "async def sin(x):\n return x.sin()\nasync def run():\n return (await sin(x)).cos()\n"
    "return asyncio.run(run())",
    "try:\n x = x.sin()\nexcept* ValueError:\n x = x.exp()\nreturn x.cos()",
    "try:\n raise ValueError\nexcept ValueError:\n x = x.sin()\nfinally:\n x = x.cos()\nreturn x",
    "def step():\n nonlocal x\n x = x.sin()\nstep()\nreturn x.cos()",
    "def step():\n global y\n y = x.sin()\nstep()\nreturn y.cos()",
    "while True:\n x = x.sin()\n break\nelse:\n x = x.exp()\nreturn x.cos()",
    "for name in ['exp', 'sin']:\n if name == 'exp':\n  continue\n x = getattr(x, name)()\n"
    "else:\n return x.cos()",
    "for _ in range(1):\n x = x.sin()\nreturn x.cos()",
    "for index in range(len(self.steps)):\n x = self.steps[index](x)\nreturn x",
    "*_, y, _ = x, x, x.sin(), x\nreturn y.cos()",
    "with contextlib.nullcontext(x.sin()) as y:\n return y.cos()",
    "return functools.reduce(lambda y, step: step(y), self.steps, x)",
    "[y] = map(torch.sin, [x])\nreturn y.cos()",
    "return checkpoint(torch.vmap(lambda y: y.sin()), x, use_reentrant=False).cos()",
    "@add_cos\n@torch.no_grad()\ndef step(y):\n return y.sin()\nreturn step(x)",
    "return Pair(x, x.sin()).second.cos()",
    "name = 'in'\nreturn getattr(torch, f's{name}')(x).cos()",
    "return eval('x.sin()').cos()",
]


@pytest.mark.parametrize("forward", FORWARD_BODIES, ids=range(len(FORWARD_BODIES)))
def test_fingerprint_matches_plain_program_for_any_syntax(forward):
    torch = pytest.importorskip("torch")
    code, namespace = make_program(forward, init=INIT, preamble=PREAMBLE), {"__name__": __name__}
    exec(code, namespace)
    x = torch.randn(4, 4)
    assert torch.equal(namespace["Model"]()(x), x.sin().cos())

    plain_bodies = ["return x.sin()", "return x.cos()", "return x.tan().cos()", "return x.sin().cos()"]
    plain_fingerprints = [compute_fingerprint(make_program(body)) for body in plain_bodies]
    fingerprint = compute_fingerprint(code)
    assert fingerprint.failure is None
    assert find_matches(plain_fingerprints, [fingerprint]) == [None, None, None, 0]


def test_interpreter_has_handler_for_every_statement_and_expression():
    handled_types = {*interpreter._STATEMENT_HANDLERS, *expression_evaluator._EXPRESSION_HANDLERS}
    unhandled_names = {
        node_type.__name__
        for node_type in {*ast.stmt.__subclasses__(), *ast.expr.__subclasses__()} - handled_types
    }
    # These are evaluated without a handler, or only as part of another node.
    assert unhandled_names <= {"Name", "Constant", "Starred", "FormattedValue", "Interpolation"}


@pytest.mark.parametrize(
    ("code", "expected_failure"),
    [
        (make_program("return eval(rest[0])"), "line 12: `eval` runs code that is computed at run time"),
        (
            make_program("return globals()['f'](x)"),
            "line 12: a tensor is passed to a callable that is chosen",
        ),
        (make_program("return getattr(torch, input())(x)"), "line 12: a tensor is passed to a callable"),
        (make_program("return torch.cond(x, lambda: 1)"), "line 12: `torch.cond` receives a function"),
        (make_program(init="self.register_forward_hook(print)"), "line 9: a forward hook"),
        (make_program("return self.forward(x)"), "line 12: calls or expressions are nested too deeply"),
        (make_program("break"), "line 12: a call is invalid"),
        (make_program("return 1"), "`forward` returns no tensor"),
        ("from library import Model", "line 1: `Model` is imported from `library.Model`"),
        ("x = 1", "there is no `Model`"),
        ("x = 1\nx = (", "line 2: syntax error"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_compute_fingerprint_reports_failure_for_program_that_cannot_be_interpreted(code, expected_failure):
    assert compute_fingerprint(code).failure.startswith(expected_failure)
