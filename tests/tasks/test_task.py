import pytest

from kernel_curriculum.tasks.task import parse_ops


@pytest.mark.parametrize(
    "value",
    [["a.b", "*"], '["a.b", "*"]', "['a.b', '*']", "('a.b', '*',)", "['a.b' '*']", "['a.b'\n \"*\"] "],
)
def test_parse_ops_returns_names_for_list_or_its_text(value):
    assert parse_ops(value) == ["a.b", "*"]


@pytest.mark.parametrize(
    "value", [None, "HieraStage_3", "[1]", "['a', 1]", "['a' ... 'z']", "['a'", ["a", 1]]
)
def test_parse_ops_returns_none_for_other_value(value):
    assert parse_ops(value) is None
