import ast

from kernel_curriculum.grading.sweeps import parse_sweeps, replace_constants


def test_replace_constants_changes_only_top_level_values():
    code = "é = 'ü'; a, b = 1, (2,\n  3)\r\nc: int = 4  # comment\nd = tl.constexpr(5)\ndef f():\n    a = 6\n"
    values_by_name = parse_sweeps(["a=(7, 8),9", "b=0", "c=it's", "d=10"])
    actual = replace_constants(code, {name: values[0] for name, values in values_by_name.items()})
    expected = "é = 'ü'\na, b = (7, 8), 0\nc: int = \"it's\"\nd = tl.constexpr(10)\ndef f():\n    a = 6"
    assert ast.dump(ast.parse(actual)) == ast.dump(ast.parse(expected))
    assert actual.splitlines()[2].endswith("# comment")
