import pytest

from kernel_curriculum.grading.entry_point import apply_entry_point

CLASS_TEMPLATE = """class {name}:
    def __init__(self, width, bias=True, scale=1):
        super({name}, self).__init__()
        self.state = ({label!r}, width, bias, scale)
"""


def execute_program(code):
    namespace = {}
    exec(code, namespace)
    return namespace


@pytest.mark.parametrize("class_name", ["NetNew", "ModelNew"])
@pytest.mark.parametrize(
    ("init_inputs", "expected_arguments"),
    [
        ("[4, False]", (4, False, 1)),
        ("[[4], {'scale': 3}]", (4, True, 3)),
        ("[[WIDTH], dict(scale=3)]", (8, True, 3)),
    ],
)
def test_apply_entry_point_passes_same_arguments_to_both_classes(class_name, init_inputs, expected_arguments):
    reference_code = CLASS_TEMPLATE.format(name="Net", label="reference")
    reference_code += f"WIDTH = 8\ndef get_init_inputs():\n    return {init_inputs}"
    candidate_code = CLASS_TEMPLATE.format(name=class_name, label="candidate")

    reference, candidate = map(execute_program, apply_entry_point(reference_code, candidate_code, "Net"))

    arguments = reference["get_init_inputs"]()
    assert reference["Model"](*arguments).state == ("reference", *expected_arguments)
    assert candidate["ModelNew"](*arguments).state == ("candidate", *expected_arguments)


def test_apply_entry_point_does_not_define_missing_candidate_class():
    assert apply_entry_point("class Net: pass", "class Net: pass", "Net")[1] == "class Net: pass"
