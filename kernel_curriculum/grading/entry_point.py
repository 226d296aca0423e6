"""Converts a reference and a candidate whose classes are not named `Model` and `ModelNew`."""

import re

from ..sources.kernelbook import convert_to_standard_form

_INIT_INPUTS_PATTERN = re.compile(r"^def get_init_inputs\(.*\n(?:[ \t].*\n|\r?\n)*", re.MULTILINE)


def apply_entry_point(reference_code: str, candidate_code: str, entry_point: str) -> tuple[str, str]:
    """Return the reference and the candidate in the form that `Grader.grade` accepts.

    Args:
        reference_code: A program that defines the class `entry_point`.
        candidate_code: A program that defines `entry_point` followed by `New`, or `ModelNew`.
        entry_point: The name of the reference's class.
    """
    if entry_point == "Model" or not entry_point.isidentifier():
        return reference_code, candidate_code
    class_name = f"{entry_point}New"
    definition_pattern = re.compile(rf"^(?:[ \t]*class +{class_name}\b|{class_name} *=)", re.MULTILINE)
    if not definition_pattern.search(candidate_code):
        candidate_code = re.sub(r"\bModelNew\b", class_name, candidate_code)
    if definition_pattern.search(candidate_code):
        # With the reference's `get_init_inputs`, the conversion gives both classes the same constructor.
        init_inputs_code = "".join(_INIT_INPUTS_PATTERN.findall(reference_code + "\n"))
        candidate_code = convert_to_standard_form(f"{candidate_code}\n\n{init_inputs_code}", class_name)
        candidate_code += "\nModelNew = Model\n"
    return convert_to_standard_form(reference_code, entry_point), candidate_code
