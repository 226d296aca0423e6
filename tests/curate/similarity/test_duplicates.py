import pytest

from kernel_curriculum.curate.similarity.duplicates import compute_duplicate_keys
from kernel_curriculum.tasks.syntax import hash_syntax
from tests.support import make_program


def test_duplicate_keys_are_equal_only_for_equal_syntax_trees():
    original = make_program("return torch.tanh(x) * 1000  # it's scaled")
    duplicates = [
        original.replace("1000", "1_000"),
        original.replace("torch.tanh(x)", "(torch\n.tanh(x,))"),
        '"""About # this."""\n' + original.replace("pass", "r'''another\nstring'''"),
        original.replace("\n", "\r\n"),
    ]
    distinct_programs = [original.replace("1000", "1001"), original.replace("tanh", "sinh"), "broken ("]
    keys = compute_duplicate_keys([original, *duplicates, *distinct_programs])
    assert {keys[code] for code in duplicates} == {keys[original]}
    assert len(set(keys.values())) == 1 + len(distinct_programs)


@pytest.mark.parametrize(
    "programs",
    [
        ["n = 4096", "n=0x1000", "n = (  # big\n  4_096)", "n = \\\n0b1_0000_0000_0000", "n = 4096\n7"],
        ["n = 0.001", "n = 1e-3", "n = .001", "n = 1.E-03"],
        ["f(n=[1, 2])", "f(\n  n=[\n    (1),\n    2,\n  ],\n)"],
        ["n = 'a = 1'", 'n = """a = 1"""\n2', "n = 'a =' ' 1'  # m = 3"],
    ],
)
def test_duplicate_keys_ignore_literal_formatting(programs):
    assert len(set(map(hash_syntax, programs))) == len(set(compute_duplicate_keys(programs).values())) == 1


def test_duplicate_keys_find_every_duplicate_in_ops6k(ops6k_programs):
    key_count = len(set(compute_duplicate_keys(ops6k_programs).values()))
    assert key_count == len(set(map(hash_syntax, ops6k_programs))) < len(set(ops6k_programs))
