"""Drives the search with constructed records, to check which edits it tries and accepts."""

import pytest
from msgspec.structs import replace

from kernel_curriculum.curate.repair.obstacles import Obstacle
from kernel_curriculum.curate.repair.search import search_repair
from kernel_curriculum.findings.perturbations import InputPerturbation, Perturbation
from kernel_curriculum.findings.records import Ambiguity, Failure, Leaf
from tests.support import make_mutant, make_program, make_record

CODE = make_program()
WRONG_MUTANT = make_mutant(exposed_by=Perturbation(InputPerturbation(4, 1, "channel")))
DEFECTIVE = {"variants": {"mutants": [WRONG_MUTANT]}}


def run_search(original_fields, get_fields):
    """Return the outcome and the requested jobs. `get_fields(job)` gives the fields of each job's record."""
    search, jobs = search_repair(CODE, make_record("t", CODE, seed=5, **original_fields), 0.01), []
    try:
        jobs.append(next(search))
        while True:
            job = jobs[-1]
            record = make_record("t", job.code, seed=job.seed, **get_fields(job))
            if record.audit and record.audit.tolerance:
                record = replace(record, audit=replace(record.audit, tolerance=job.tolerance))
            jobs.append(search.send(record))
    except StopIteration as stop:
        return stop.value, jobs


def test_search_confirms_smallest_edit_with_unused_seed():
    outcome, (search_job, confirmation_job) = run_search(DEFECTIVE, lambda job: {})
    assert outcome.code == confirmation_job.code == CODE.replace("(64, 64)", "(64, 64) * 4")
    assert (
        len({5, search_job.seed, confirmation_job.seed}) == 3 and outcome.record.seed == confirmation_job.seed
    )
    assert confirmation_job.tolerance == 0.01 < search_job.tolerance


def test_search_tries_another_edit_and_seed_when_confirmation_fails():
    outcome, jobs = run_search(DEFECTIVE, lambda job: DEFECTIVE if job.seed == 7 else {})
    assert [job.seed for job in jobs] == [6, 7, 6, 8, 9] and outcome.code == jobs[3].code != jobs[1].code


def test_search_prefers_edit_with_headroom():
    narrow = {"variants": {"mutants": [replace(WRONG_MUTANT, margin=0.012)]}}
    outcome, jobs = run_search(DEFECTIVE, lambda job: narrow if "(64, 64) * 4]" in job.code else {})
    assert outcome.code == jobs[1].code != jobs[0].code


def test_search_confirms_twice_when_no_edit_has_headroom():
    narrow = {"variants": {"mutants": [replace(WRONG_MUTANT, margin=0.012)]}}
    outcome, jobs = run_search(DEFECTIVE, lambda job: narrow)
    assert [job.seed for job in jobs if job.code == outcome.code] == [6, 7, 8]


@pytest.mark.parametrize(
    ("fields", "expected_code"),
    [
        pytest.param(DEFECTIVE, "defect-remains", id="still-exposed"),
        pytest.param(
            {"variants": {"mutants": [make_mutant(exposed_by=None)]}}, "defect-remains", id="hidden"
        ),
        pytest.param(
            {"variants": {"mutants": [make_mutant(operator="relu", exposed_by=None)]}},
            "defect-remains",
            id="new",
        ),
        pytest.param({"variants": {"exact": 0.05}}, "ill-conditioned", id="ill-conditioned"),
        pytest.param(
            {"variants": {"exact": 1.0}, "profile": {"operators": ["gt"]}}, "discontinuous", id="jump"
        ),
        pytest.param({"variants": None}, "unverified", id="partly-checked"),
        pytest.param({"profile": {"inputs": [Leaf("float64", (64, 64))]}}, "not-editable", id="other-dtype"),
        pytest.param({"status": "error", "failure": Failure("init", "no")}, "not-editable", id="raises"),
        pytest.param(
            {"status": "oom", "failure": Failure("forward", "no")}, "unverified", id="out-of-memory"
        ),
    ],
)
def test_search_accepts_no_edit_when_every_audit_shows_problem(fields, expected_code):
    outcome, jobs = run_search(DEFECTIVE, lambda job: fields)
    assert isinstance(outcome, Obstacle) and outcome.code == expected_code
    assert 0 < len({job.code for job in jobs}) == len(jobs) <= 8


def test_search_requires_headroom_when_output_is_scalar():
    scalar = {"profile": {"outputs": [Leaf("float32", ())]}}
    outcome, _ = run_search(DEFECTIVE | scalar, lambda job: {"margins": {"constant": 0.012}} | scalar)
    assert outcome.code == "defect-remains"


def test_search_accepts_mutant_that_was_already_redundant():
    redundant = make_mutant(operator="abs", exposed_by=None)
    outcome, _ = run_search(
        {"variants": {"mutants": [WRONG_MUTANT, redundant]}},
        lambda job: {"variants": {"mutants": [redundant]}},
    )
    assert outcome.kind == "inputs"


def test_search_shrinks_inputs_when_exact_answer_fails():
    outcome, _ = run_search({"variants": {"exact": 0.02}}, lambda job: {})
    assert "torch.randn(64, 64) * 0.25]" in outcome.code


@pytest.mark.parametrize(
    ("fields", "expected_code"),
    [
        ({"margins": {"randomness": 0.5}}, "nondeterministic"),
        ({"variants": {"ambiguity": Ambiguity("topk", 3, 1.0)}}, "ambiguous"),
        ({"variants": {"only_views": True}}, "no-compute"),
        ({"variants": {"exact": 1.0}, "profile": {"operators": ["gt"]}}, "discontinuous"),
        ({"margins": {"zeros": 0.0}}, "insensitive"),
        ({"status": "error", "failure": Failure("forward", "no")}, "broken"),
        ({"status": "timeout", "failure": Failure("forward", "no")}, "unverified"),
    ],
)
def test_search_runs_nothing_when_no_perturbation_can_help(fields, expected_code):
    outcome, jobs = run_search(fields, lambda job: {})
    assert (outcome.code, jobs) == (expected_code, [])
