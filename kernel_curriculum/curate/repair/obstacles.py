"""The reasons why a task is not repaired, including those that its record shows before any search."""

import re
from typing import Literal

from msgspec import Struct

from ...findings.records import MAX_NONDETERMINISM_MARGIN, Record
from ...findings.rules import find_defects, get_defect_free_interval

ObstacleCode = Literal[
    "broken",
    "unverified",
    "nondeterministic",
    "ambiguous",
    "no-compute",
    "discontinuous",
    "insensitive",
    "not-editable",
    "ill-conditioned",
    "defect-remains",
]
OBSTACLE_DESCRIPTIONS: dict[ObstacleCode, str] = {
    "broken": "it fails to run",
    "unverified": "it could not be verified in this environment",
    "nondeterministic": "its output differs between runs with the same inputs and weights",
    "ambiguous": "it has several correct answers, such as the indices of tied values",
    "no-compute": "it computes nothing",
    "discontinuous": "a rounding error can flip a comparison, so a correct kernel can fail",
    "insensitive": "a trivial output passes under every perturbation",
    "not-editable": "its source has no random sample or weight that the repair could edit",
    "ill-conditioned": "the edits that were tried leave it non-finite or sensitive to rounding",
    "defect-remains": "a wrong answer passes after every edit that was tried",
}

_OBSTACLES_BY_DEFECT: dict[str, ObstacleCode] = {
    "random-output": "nondeterministic",
    "unstable-output": "nondeterministic",
    "ambiguous-output": "ambiguous",
    "no-compute": "no-compute",
    "empty-output": "no-compute",
}
# The ATen operators whose result jumps at some value of their operand.
_DISCONTINUOUS_OP_PATTERN = re.compile(
    r"[gl][te]|eq|ne|isin|isclose|sign|sgn|signbit|heaviside|threshold|hardshrink|round|floor.*|ceil|trunc|frac"
    r"|remainder|fmod|bucketize|searchsorted|hist.*|argm(ax|in)|sort|topk|.*unique.*"
)
# An error of at most this fraction of the output's magnitude is only rounding.
_MAX_RELATIVE_ROUNDING_ERROR = 1e-4


class Obstacle(Struct, frozen=True):
    """Why a task is not repaired.

    Attributes:
        code: A key of `OBSTACLE_DESCRIPTIONS`.
        detail: The failure or the defect that is specific to the task.
    """

    code: ObstacleCode
    detail: str = ""

    @property
    def reason(self) -> str:
        description = OBSTACLE_DESCRIPTIONS[self.code]
        return f"{description} ({self.detail})" if self.detail else description


def find_obstacle(record: Record, tolerance: float) -> Obstacle | None:
    """Return why no perturbation can make the program of `record` sound, or None if one may."""
    if record.audit is None:
        code: ObstacleCode = "broken" if record.status in ("invalid", "error") else "unverified"
        return Obstacle(code, f"{record.status} in {record.failure}" if record.failure else "")
    defects = {finding.code for finding in find_defects(record, tolerance)}
    for defect_code, code in _OBSTACLES_BY_DEFECT.items():
        if defect_code in defects:
            return Obstacle(code)
    if is_discontinuous(record, tolerance):
        return Obstacle("discontinuous")
    for mode, margins in record.audit.margins.items():
        if not (variants := margins.variants):
            continue
        is_trivial = margins.trivial_output_margin <= min(
            tolerance, _MAX_RELATIVE_ROUNDING_ERROR * margins.zeros
        )
        if is_trivial and not (variants.trivial_output_exposed_by or record.audit.fixed_inputs):
            return Obstacle("insensitive", next(iter(find_defects(record, tolerance, (mode,)))).detail)
    return None


def is_discontinuous(record: Record, tolerance: float) -> bool:
    """Return whether a correct answer fails because its rounding took a value across a jump."""
    if not (record.audit and record.profile):
        return False
    correct_margin, _ = get_defect_free_interval(record.audit)
    has_jumps = any(
        _DISCONTINUOUS_OP_PATTERN.fullmatch(name.rstrip("_")) for name in record.profile.operators
    )
    has_integer_output = any(re.search("int|bool", leaf.dtype) for leaf in record.profile.outputs)
    return correct_margin > max(tolerance, MAX_NONDETERMINISM_MARGIN) and (has_jumps or has_integer_output)
