import random

import pytest
from msgspec.structs import replace

from kernel_curriculum.findings.record_store import RecordStore
from kernel_curriculum.findings.rules import SafeRange
from kernel_curriculum.html_report.program_view import round_safe_range, suggest_tolerance
from kernel_curriculum.html_report.view_model import build_view_model
from kernel_curriculum.sources.reader import read_source
from kernel_curriculum.sources.source import Source
from kernel_curriculum.tasks.task import Task
from tests.html_report.samples import RECORDS
from tests.support import make_mutant, make_record


def build_task_view_model(records=(), row=None, tolerance=0.01):
    source = Source(name="main", configs={"main": [Task("a", "x", row or {})]})
    return build_view_model(source, RecordStore(records), tolerance)


def test_view_model_includes_timings_of_one_gpu_only(curriculum):
    view_model = build_view_model(read_source(curriculum), RecordStore(RECORDS), 3e-3)
    assert view_model.timing_hardware == "H100"
    assert [program.eager_us for program in view_model.programs[:3]] == [2500, 40, None]


def test_view_model_omits_patch_of_other_code(curriculum):
    view_model = build_view_model(read_source(curriculum), RecordStore(RECORDS), 0.01)
    assert [task.id for task in view_model.tasks if task.patches] == ["repaired"]


@pytest.mark.parametrize(
    ("label", "expected_ops"), [("HieraStage_3", ["HieraStage_3"]), ("[]", []), ("", [])]
)
def test_view_model_lists_bare_label_as_one_op_unless_empty(label, expected_ops):
    assert build_task_view_model(row={"ops": label}).tasks[0].ops == expected_ops


@pytest.mark.parametrize(("tolerance", "expected_lines"), [(0.01, [1, 2]), (1e-3, [1])])
def test_view_model_annotates_only_wrong_mutants_that_pass(tolerance, expected_lines):
    mutants = [
        make_mutant(line=1),
        make_mutant(line=2, margin=0.005),
        make_mutant(line=3, exposed_by=None, perturbed_margin=0.0),
        make_mutant(line=4, exposed_by=None, margin=0.05),
    ]
    record = make_record("a", "x", variants={"mutants": mutants})
    [program] = build_task_view_model([record], tolerance=tolerance).programs
    assert [annotation.line for annotation in program.annotations] == expected_lines


def test_view_model_annotates_mutant_of_other_seed_with_its_mode():
    other_audit = make_record("a", "x", variants={"mutants": [make_mutant()]}).audit
    del other_audit.margins["train"]
    record = make_record("a", "x")
    record = replace(record, audit=replace(record.audit, other_seeds=[(1, other_audit)]))
    [annotation] = build_task_view_model([record]).programs[0].annotations
    assert annotation.title.endswith("tanh on line 12 is skipped (in eval mode)")


@pytest.mark.parametrize(
    ("low", "high", "expected_bounds"),
    [
        (1.234e-4, 1 / 3, (1.3e-4, 0.33)),
        (1e-4, 1.0432e-4, (1e-4, 1.04e-4)),
        (1e-4, 0.0100432, (1e-4, 0.01004)),
        (0.0, 0.00999, (0.0, 0.0099)),
    ],
)
def test_round_safe_range_uses_fewest_digits_that_stay_true(low, high, expected_bounds):
    assert round_safe_range(SafeRange(low, high), 0.01) == SafeRange(*expected_bounds)


def test_rounded_range_and_suggested_tolerance_are_inside_safe_range():
    generator = random.Random(0)
    for _ in range(2000):
        low = 10 ** generator.uniform(-6, -1)
        high = low * (1 + 10 ** generator.uniform(-8, 1))
        tolerance = generator.choice([low, high, 0.01, generator.uniform(low, high)])
        rounded = round_safe_range(SafeRange(low, high), tolerance)
        assert low <= rounded.low <= suggest_tolerance(rounded) < rounded.high <= high
        assert (rounded.low <= tolerance < rounded.high) == (low <= tolerance < high)
