import pytest
from msgspec.structs import replace

from kernel_curriculum.findings.record_store import RecordStore
from kernel_curriculum.findings.rules import evaluate_records
from kernel_curriculum.findings.summary import (
    count_assessments,
    count_categories,
    count_mutants,
    count_run_conditions,
    format_coverage_warnings,
)
from kernel_curriculum.tasks.task import Task
from tests.support import make_record

RECORD_FIELDS = {
    "valid": {},
    "fixable": {"margins": {"zeros": 0.005}},
    "unfixable": {"margins": {"zeros": 0.0}, "profile": {"mutates_inputs": True}},
    "crashed": {"status": "crash"},
    "skipped": {"status": "skipped"},
    "unaudited": {"audit": None},
    "outdated": {"variants": None},
    "outdated_fixable": {"variants": None, "margins": {"zeros": 0.005}},
}


def evaluate_tasks(*task_ids):
    """Return the assessments of the given tasks. Only the ids in `RECORD_FIELDS` have a record."""
    records = RecordStore(make_record(name, name, **fields) for name, fields in RECORD_FIELDS.items())
    return evaluate_records([Task(task_id, task_id) for task_id in task_ids], records)


def test_count_categories_counts_task_without_every_check_as_unverified():
    counts = count_categories(evaluate_tasks(*RECORD_FIELDS, "unknown"))
    assert counts == {"sound": 1, "defective": 3, "broken": 1, "unverified": 4}


def test_count_assessments_counts_statuses_and_findings():
    counts = count_assessments(evaluate_tasks("valid", "fixable", "unfixable", "crashed", "unknown"))
    assert counts.statuses == {"ok": 3, "crash": 1, "missing": 1}
    assert (counts.sound, counts.defective, counts.curable, counts.broken_count) == (1, 2, 1, 1)
    assert (counts.defect_counts, counts.note_counts) == ({"zeros-pass": 2}, {"mutates-inputs": 1})


def test_count_assessments_counts_partly_checked_task_as_neither_sound_nor_curable():
    counts = count_assessments(evaluate_tasks("outdated", "outdated_fixable"))
    assert (counts.sound, counts.partly_checked_count, counts.defective, counts.curable) == (0, 1, 1, 0)


def test_count_mutants_returns_counts_of_mode_with_most_mutants():
    record = make_record("a", "a", variants={"mutant_count": 90, "tested_mutant_count": 64})
    record.audit.margins["eval"] = make_record("a", "a").audit.margins["eval"]
    assert count_mutants(record) == (64, 90)
    assert count_mutants(make_record("a", "a", variants=None)) is None


@pytest.mark.parametrize(("tolerance", "is_undersampled"), [(None, False), (0.01, False), (0.05, True)])
def test_format_coverage_warnings_counts_partly_checked_and_undersampled_tasks(tolerance, is_undersampled):
    record = make_record("a", "a")
    records = [
        replace(record, audit=replace(record.audit, undersampled=[(0.02, 1.0)])),
        make_record("b", "b", variants=None),
        make_record("c", "c", variants=None, modes=("eval",)),
        make_record("d", "d", status="crash"),
    ]
    text = " ".join(format_coverage_warnings(count_run_conditions(records, tolerance), "the tasks"))
    assert "4 of the tasks were verified on a CPU" in text
    assert "2 of the tasks were not tested with mutants" in text
    assert ("1 of the tasks were verified for another tolerance" in text) == is_undersampled
