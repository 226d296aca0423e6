"""Proposes the edits to try after an audit, most promising first.

The audit names the perturbation that exposes each wrong answer. An edit starts from the smallest form of that
perturbation, and grows by what the next audit still finds.
"""

import re
from collections.abc import Iterator
from typing import get_args

from msgspec.structs import replace

from ...findings.perturbations import Group, InputPerturbation, UniformDomain
from ...findings.records import Mutant
from .diagnosis import Diagnosis
from .edits import Edit, InputEdit, WeightEdit, WeightInit

_MAX_NAMED_WEIGHT_COUNT = 8
_MAX_WEIGHT_BOUND = 8
_MAX_MATRIX_SCALE = 64
_GROWTH_FACTOR = 4
_DEFAULT_SCALE = 4
_MAX_SCALE_STEP = 20
_ROUND_NUMBERS = (100, 50, 30, 20, 10, 8, 5, 4, 3, 2, 1.5, 1, 0.5, 0.25, 0.1, 0.05, 0.02, 0.01)
# A norm does nothing but a fixed `a * x + b` unless the statistics that it computes vary.
_GROUPS_BY_NORM: dict[str, Group] = {
    "batch_norm": "channel",
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "instance_norm", "normalize"), "sample"),
}
_GROUPS: tuple[Group, ...] = ("draw", "sample", "channel", "feature")
_AVERAGING_OPERATOR_PATTERN = re.compile(r"mean|sum|norm|avg|var|std|loss")
# The inputs become positive for `log` and `sqrt`, small for `exp` and `asin`, or fractions for `logit`.
_FINITE_INPUT_EDITS = (
    InputEdit(scale=0.25, offset=2),
    InputEdit(scale=0.1, uniform_domain="positive"),
    InputEdit(scale=0.05, offset=0.5),
)


def propose_edits(edit: Edit, diagnosis: Diagnosis, tolerance: float) -> Iterator[Edit]:
    """Yield the edits that may remove the problems which `diagnosis` found in the result of `edit`."""
    if diagnosis.is_nonfinite:
        yield from (replace(edit, inputs=inputs) for inputs in _propose_finite_inputs(edit.inputs))
        return
    edit = replace(edit, weights=_grow_weights(edit.weights, diagnosis))
    if diagnosis.has_fixed_inputs:
        yield replace(edit, resamples_inputs=True)
        return
    # An audit tries the inputs first for a trivial output, so one that names weights may need only those.
    exposures = [mutant.exposed_by for mutant in diagnosis.mutants]
    exposures += [each for each in diagnosis.trivial_outputs if not (each and each.weights)]
    perturbations = [each.inputs for each in exposures if each and each.inputs]
    if diagnosis.correct_margin:
        # Rounding errors are proportional to the inputs, except near a pole, where they fall much faster.
        factor = min(max(0.6 * tolerance / diagnosis.correct_margin, 1 / _GROWTH_FACTOR), 0.75)
        for inputs in _propose_smaller_inputs(edit.inputs or InputEdit(), factor):
            yield replace(edit, inputs=inputs)
    elif not perturbations and all(each.exposed_by or each.weights for each in diagnosis.mutants):
        yield edit
    if diagnosis.mutants or diagnosis.trivial_outputs:
        for inputs in _propose_wider_inputs(edit.inputs or InputEdit(), perturbations, diagnosis):
            yield replace(edit, inputs=inputs)
    yield edit


def _grow_weights(edit: WeightEdit, diagnosis: Diagnosis) -> WeightEdit:
    """Initialize each weight that can be ignored, or widen its range if it is already initialized."""
    inits = {init.name: init for init in edit.inits}
    new_inits = {}
    for mutant in diagnosis.mutants:
        # A weight that only other inputs expose is not small itself.
        for name, value in mutant.weights.items() if _is_exposed_by_weights(mutant) else ():
            if init := inits.get(name):
                new_inits[name] = replace(init, bound=min(_GROWTH_FACTOR * init.bound, _MAX_WEIGHT_BOUND))
            else:
                new_inits[name] = WeightInit(
                    name, value, operator=mutant.operator, input_shape=mutant.input_shape
                )
    exposures = [mutant.exposed_by for mutant in diagnosis.mutants if not mutant.weights]
    selections = {each.weights for each in exposures + diagnosis.trivial_outputs if each}
    if "all" in selections:
        edit = replace(edit, matrix_scale=min(_GROWTH_FACTOR * edit.matrix_scale, _MAX_MATRIX_SCALE))
    inits |= new_inits
    needs_unnamed_vectors = "vectors" in selections and not new_inits
    if not edit.perturbs_vectors and (len(inits) > _MAX_NAMED_WEIGHT_COUNT or needs_unnamed_vectors):
        has_statistics = any("running_" in name for name in inits)
        return replace(edit, inits=(), perturbs_vectors=True, perturbs_statistics=has_statistics)
    return replace(edit, inits=_sort_inits(list(inits.values())))


def _is_exposed_by_weights(mutant: Mutant) -> bool:
    return mutant.exposed_by is None or mutant.exposed_by.weights is not None


def _sort_inits(inits: list[WeightInit]) -> tuple[WeightInit, ...]:
    """List each module's weights together, in the order weight, bias, running mean, running variance."""
    modules = [init.name.rpartition(".")[0] for init in inits]

    def get_key(init: WeightInit) -> tuple[int, bool, bool]:
        module, _, attribute = init.name.rpartition(".")
        is_statistic = "running_" in attribute
        return modules.index(module), is_statistic, bool(init.neutral_value) == is_statistic

    return tuple(sorted(inits, key=get_key))


def _propose_finite_inputs(edit: InputEdit | None) -> Iterator[InputEdit]:
    if edit is None:
        yield from _FINITE_INPUT_EDITS
        yield from (replace(each, includes_unbatched=True) for each in _FINITE_INPUT_EDITS)
    elif edit.scale > 1:
        yield replace(edit, uniform_domain="unit" if edit.uniform_domain == "positive" else "positive")
        yield from _propose_smaller_inputs(edit, 0.5)


def _propose_smaller_inputs(edit: InputEdit, factor: float) -> Iterator[InputEdit]:
    if scale := _round_down(factor * edit.scale):
        offset = _round_down(factor * abs(edit.offset)) if edit.offset_group else edit.offset
        domain = "positive" if edit == InputEdit() else edit.uniform_domain
        yield replace(edit, scale=scale, offset=offset, uniform_domain=domain)


def _propose_wider_inputs(
    edit: InputEdit, perturbations: list[InputPerturbation], diagnosis: Diagnosis
) -> Iterator[InputEdit]:
    """Yield versions of `edit` that vary more: first as the audit suggests, then in the remaining ways."""
    is_first_edit = edit == InputEdit()
    if (
        is_first_edit
    ):  # A later audit would take the edit's own arithmetic for structure that limits the domain.
        edit = replace(edit, uniform_domain=_select_uniform_domain(perturbations, diagnosis))
    # A perturbation multiplies the samples that `edit` has already scaled.
    fixed = max((each for each in perturbations if not each.group), key=lambda each: each.scale, default=None)
    scale = (
        _round_down(edit.scale * min(fixed.scale, _MAX_SCALE_STEP))
        if fixed
        else max(edit.scale, min(4 * edit.scale, _DEFAULT_SCALE))
    )
    base = replace(edit, scale=scale)
    if fixed and fixed.scale == 1:
        base = replace(base, offset=fixed.offset, offset_group=None)

    old_groups = edit.groups
    new_groups = list(_iter_suggested_groups(diagnosis, old_groups))
    if not new_groups or not (old_groups or _needs_varying_statistics(diagnosis)):
        if is_first_edit and edit.uniform_domain == "real":
            yield edit  # This only replaces `rand` by `randn`.
        yield base
    if new_groups:
        yield _set_groups(base, [*old_groups, *new_groups])
    larger = replace(base, scale=_round_down(_GROWTH_FACTOR * edit.scale) if edit.scale >= 2 else base.scale)
    if edit.offset_group:
        larger = replace(larger, offset=_round_down(_GROWTH_FACTOR * edit.offset))
    if set(new_groups) <= set(old_groups):
        yield larger
    yield from (_set_groups(base, [group]) for group in new_groups)
    yield replace(base if is_first_edit else edit, includes_unbatched=True)
    if fixed and fixed.offset:
        yield replace(base, offset=fixed.offset, offset_group=None)
    yield larger
    yield from (_set_groups(base, [group]) for group in _GROUPS)


def _select_uniform_domain(
    perturbations: list[InputPerturbation], diagnosis: Diagnosis
) -> UniformDomain | None:
    # On a GPU, an invalid probability would end the worker instead of raising an error.
    if "binary_cross_entropy" in diagnosis.operators:
        return "unit"
    domains = [each.uniform_domain for each in perturbations]
    return max(domains, key=get_args(UniformDomain).index) if domains else None


def _needs_varying_statistics(diagnosis: Diagnosis) -> bool:
    """Return whether a fixed scale is not worth an audit, because a wrong answer assumes some statistic."""
    mutants = [x for x in diagnosis.mutants if not x.weights and (not x.exposed_by or x.exposed_by.inputs)]
    # An activation that can be skipped or linearized only lacks a wide enough range of values.
    has_only_activations = bool(mutants) and all(
        x.mutation in ("skip", "affine") and x.operator not in _GROUPS_BY_NORM for x in mutants
    )
    has_averages = any(map(_AVERAGING_OPERATOR_PATTERN.search, diagnosis.operators))
    return diagnosis.is_constant or (has_averages and not has_only_activations)


def _iter_suggested_groups(diagnosis: Diagnosis, old_groups: list[Group]) -> Iterator[Group]:
    """Yield the groups whose statistics must vary, so that the wrong answers fail."""
    # What varies for each sample averages out over the batch, but it defeats a mean of only some samples.
    prefers_draw = diagnosis.is_constant and "draw" not in old_groups
    if prefers_draw:
        yield from ("draw", "sample")
    for mutant in diagnosis.mutants:
        inputs = mutant.exposed_by and mutant.exposed_by.inputs
        if mutant.exposed_by and not (inputs and inputs.group):
            continue
        if mutant.mutation == "subsample" and mutant.dimension == 0:
            yield "sample"
        elif mutant.operator in _GROUPS_BY_NORM and not mutant.weights:
            yield _GROUPS_BY_NORM[mutant.operator]
        elif inputs and inputs.group and (mutant.mutation == "subsample" or not prefers_draw):
            yield inputs.group
    for exposure in diagnosis.trivial_outputs:
        has_norm = any(mutant.operator in _GROUPS_BY_NORM for mutant in diagnosis.mutants)
        if exposure and exposure.inputs and exposure.inputs.group and not (prefers_draw or has_norm):
            yield exposure.inputs.group


def _set_groups(edit: InputEdit, groups: list[Group]) -> InputEdit:
    """Give `edit` a random scale for the coarsest of `groups`, and a random offset for the last other one."""
    indexed_groups = [group for group in groups if group != "draw"]
    scale_group = min(indexed_groups or groups, key=_GROUPS.index)
    offset_group = next((group for group in reversed(indexed_groups) if group != scale_group), scale_group)
    edit = replace(edit, has_draw_factor="draw" in groups and bool(indexed_groups))
    offset = edit.offset if edit.offset_group else _round_down(edit.scale / _DEFAULT_SCALE)
    return replace(edit, scale_group=scale_group, offset_group=offset_group, offset=offset)


def _round_down(value: float) -> float:
    """Return the largest number that a person would write and that does not exceed `value`, or else 0."""
    return next((number for number in _ROUND_NUMBERS if number <= value), 0)
