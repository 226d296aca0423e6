"""Derives from an audit what is still wrong with an edited program, compared with the original."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...findings.perturbations import Perturbation
from ...findings.records import MARGIN_CAP, Audit, Margins, Mode, Mutant, Record
from ...findings.rules import describe_mutant, find_defects, get_defect_free_interval, is_fully_checked
from .obstacles import Obstacle

# With headroom, a correct answer's margin is at most this fraction of the tolerance.
_MAX_CORRECT_MARGIN_FRACTION = 0.8
_WRONG_MARGIN_FACTOR = 1.5
_NEGLIGIBLE_MARGIN = 1e-5
_MAX_UNSTABLE_VALUE_COUNT = 16
_CONDITIONING_DEFECTS = {"exact-answer-fails", "nonfinite-output", "unstable-output", "ambiguous-output"}


def get_search_tolerance(tolerance: float) -> float:
    """Return the tolerance at which wrong answers must still fail, so that they fail under any seed."""
    return min(_WRONG_MARGIN_FACTOR * tolerance, (1 + tolerance) / 2)


@dataclass
class Diagnosis:
    """The problems of one version of a program, including those that only reduce its headroom.

    Attributes:
        obstacle: Why this version is not a repair, or None if it is sound.
        mutants: The wrong mutants that pass.
        trivial_outputs: For each mode in which a trivial output passes, the perturbation that exposes it.
        is_constant: A constant passes, although zeros do not.
        has_fixed_inputs: Every call of `get_inputs` returns the same values.
        is_nonfinite: The output is not finite.
        correct_margin: The largest margin of a correct answer, if it is too large, and otherwise 0.
        wrong_margin: The smallest margin of a wrong answer that passes.
        operators: The ATen operators that the program runs.
    """

    obstacle: Obstacle | None
    mutants: list[Mutant] = field(default_factory=list)
    trivial_outputs: list[Perturbation | None] = field(default_factory=list)
    is_constant: bool = False
    has_fixed_inputs: bool = False
    is_nonfinite: bool = False
    correct_margin: float = 0.0
    wrong_margin: float = MARGIN_CAP
    operators: list[str] = field(default_factory=list)

    @property
    def problem_count(self) -> int:
        """The weighted number of problems. NaN and fixed inputs hide all others, so they count most."""
        calls = {(mutant.operator, mutant.occurrence, bool(mutant.weights)) for mutant in self.mutants}
        return (
            len(calls)
            + 2 * len(self.trivial_outputs)
            + bool(self.correct_margin)
            + 100 * (self.is_nonfinite or self.has_fixed_inputs)
        )

    @property
    def rank(self) -> tuple[int, int]:
        """A sort key that is lower for a better version. A margin must double to count as progress."""
        return self.problem_count, -math.floor(math.log2(max(self.wrong_margin, _NEGLIGIBLE_MARGIN)))


class Diagnoser:
    """Diagnoses the versions of one program.

    An audit calls a mutant wrong only if a perturbation exposes it. An edit can move the inputs so far that
    none does, as a large offset does to ReLU. So a mutant that was wrong in any version stays wrong.
    """

    def __init__(self, original: Record, tolerance: float) -> None:
        self._original, self._tolerance = original, tolerance
        self._exposures: dict[object, Perturbation] = {}
        self._original_passing_keys = {
            _get_mutant_key(mode, mutant)
            for mode, margins in _iter_margins(original)
            for mutant in (margins.variants.mutants if margins.variants else ())
            if mutant.margin <= get_search_tolerance(tolerance)
        }
        self._has_tested_all_mutants = all(
            margins.variants.tested_mutant_count == margins.variants.mutant_count
            for _, margins in _iter_margins(original)
            if margins.variants
        )

    def diagnose_record(self, record: Record) -> Diagnosis | None:
        """Return the problems in `record`, or None if its program fails or has another interface."""
        if not (record.audit and record.profile and _get_interface(record) == _get_interface(self._original)):
            return None
        tolerance, search_tolerance = self._tolerance, get_search_tolerance(self._tolerance)
        # The margins of a few values vary so much between samples that they must have the headroom.
        value_count = sum(math.prod(leaf.shape or ()) for leaf in record.profile.outputs)
        is_strict = value_count <= _MAX_UNSTABLE_VALUE_COUNT and record.audit.tolerance == search_tolerance
        required_margin = search_tolerance if is_strict else tolerance
        defects = [*find_defects(record, tolerance)] or [*find_defects(record, required_margin)]
        diagnosis = Diagnosis(
            None, has_fixed_inputs=record.audit.fixed_inputs, operators=record.profile.operators
        )
        for mode, margins in _iter_margins(record):
            diagnosis.mutants += self._iter_wrong_mutants(mode, margins, search_tolerance)
            if not margins.nan and margins.trivial_output_margin <= search_tolerance:
                variants = margins.variants
                diagnosis.trivial_outputs.append(variants.trivial_output_exposed_by if variants else None)
                diagnosis.wrong_margin = min(diagnosis.wrong_margin, margins.trivial_output_margin)
                diagnosis.is_constant |= margins.best_constant_margin <= search_tolerance < margins.zeros
        diagnosis.wrong_margin = min([diagnosis.wrong_margin, *(each.margin for each in diagnosis.mutants)])
        diagnosis.is_nonfinite = any(defect.code == "nonfinite-output" for defect in defects)
        correct_margin, _ = get_defect_free_interval(record.audit)
        if correct_margin > _MAX_CORRECT_MARGIN_FRACTION * tolerance:
            diagnosis.correct_margin = correct_margin

        passing_mutants = [mutant for mutant in diagnosis.mutants if mutant.margin <= required_margin]
        if defects:
            is_conditioning = all(defect.code in _CONDITIONING_DEFECTS for defect in defects)
            diagnosis.obstacle = Obstacle(
                "ill-conditioned" if is_conditioning else "defect-remains", defects[0].detail
            )
        elif passing_mutants:
            diagnosis.obstacle = Obstacle(
                "defect-remains", f"it passes if {describe_mutant(passing_mutants[0])}"
            )
        elif not is_fully_checked(record):
            diagnosis.obstacle = Obstacle("unverified", "the mutants of the edited code could not run")
        return diagnosis

    def _iter_wrong_mutants(self, mode: Mode, margins: Margins, max_margin: float) -> Iterator[Mutant]:
        for mutant in margins.variants.mutants if margins.variants else ():
            key = _get_mutant_key(mode, mutant)
            if mutant.exposed_by:
                self._exposures[key] = mutant.exposed_by
            # An edit splits a group of neutral weights into mutants that the original did not have.
            failed_originally = (
                self._has_tested_all_mutants and not mutant.weights and key not in self._original_passing_keys
            )
            is_wrong = key in self._exposures or failed_originally or mutant.margin > self._tolerance
            if is_wrong and mutant.margin <= max_margin:
                yield replace(mutant, exposed_by=self._exposures.get(key))


def _iter_margins(record: Record) -> Iterator[tuple[Mode, Margins]]:
    audits: list[Audit] = [record.audit, *(x for _, x in record.audit.other_seeds)] if record.audit else []
    for audit in audits:
        yield from audit.margins.items()


def _get_mutant_key(mode: Mode, mutant: Mutant) -> object:
    """Return what identifies a mutant in every version of a program. Its line number does not."""
    call = mutant.operator, mutant.occurrence, mutant.result_index, mutant.operand_index, mutant.dimension
    return mode, mutant.mutation, call, tuple(mutant.weights)


def _get_interface(record: Record) -> object:
    """Return what an edit must keep. The shape of an output can depend on the values of the inputs."""
    profile = record.profile
    return profile and (profile.inputs, [leaf.dtype for leaf in profile.outputs], profile.parameters)
