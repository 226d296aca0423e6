"""Releases built by earlier versions must always open. If a test fails, fix the code, never the fixture."""

import datasets
import pyarrow.parquet as pq
import pytest

from kernel_curriculum import build, validate
from kernel_curriculum.curriculum.manifest import read_manifest
from kernel_curriculum.release.release_checks import validate_release
from kernel_curriculum.sources.reader import read_source
from tests.curricula import read_directory_files
from tests.support import REPOSITORY_ROOT

VERSIONS_WITHOUT_MUTANTS = ["0.1.0", "0.2.0"]


@pytest.fixture(params=[*VERSIONS_WITHOUT_MUTANTS, "0.3.0"])
def frozen_release(request):
    return REPOSITORY_ROOT / "tests/fixtures/releases" / request.param


def test_frozen_release_passes_validation(frozen_release):
    assert validate(frozen_release).problems == []
    assert validate_release(frozen_release).files.keys() == read_directory_files(frozen_release).keys()


def test_frozen_release_loads_with_datasets(frozen_release, tmp_path):
    for config_name, tasks in read_source(frozen_release).configs.items():
        rows = datasets.load_dataset(str(frozen_release), config_name, split="train", cache_dir=tmp_path)
        assert [(row["_task_id"], row["code"]) for row in rows] == [(task.id, task.code) for task in tasks]


def test_frozen_release_rebuilds_with_same_hashes_provenance_and_findings(frozen_release, tmp_path):
    rebuilt_release = build(frozen_release, tmp_path / "release").output
    expected_manifest = read_manifest(frozen_release).strip_build_outputs()
    assert read_manifest(rebuilt_release).strip_build_outputs() == expected_manifest
    readme = (rebuilt_release / "README.md").read_text()
    for expected_text in ("Faulty examples", "kernel-curriculum starter tasks", "seed 1", "It returned x."):
        assert expected_text in readme
    rows = pq.read_table(rebuilt_release / "data/verification/train.parquet").to_pylist()
    mutant_defects = [] if frozen_release.name in VERSIONS_WITHOUT_MUTANTS else ["mutant-passes"]
    assert [(row["status"], row["defects"]) for row in rows] == [
        ("ok", []),
        ("ok", []),
        ("ok", ["zeros-pass", "constant-passes", *mutant_defects]),
        ("error", None),
        ("ok", []),
    ]


@pytest.mark.parametrize("frozen_release", VERSIONS_WITHOUT_MUTANTS, indirect=True)
def test_rebuilt_release_does_not_claim_checks_that_its_records_lack(frozen_release, tmp_path):
    result = build(frozen_release, tmp_path / "release")
    columns = pq.read_table(result.output / "data/verification/train.parquet").to_pydict()
    assert columns["result"] == ["unverified", "unverified", "defective", "broken", "unverified"]
    assert set(columns["fully_checked"]) == {False}
    assert {*columns["safe_tolerance_low"], *columns["tested_mutant_count"]} == {None}
    assert [(counts.sound, counts.curable) for counts in result.verification.values()] == [(0, 0), (0, 0)]
    assert any(note.startswith("4 of the 5 tasks were not tested with mutants") for note in result.notes)
    readme = (result.output / "README.md").read_text()
    assert "| `drawn` | 0 | 0 | 0 | 2 | 0 | 0 | 0 |" in readme
    assert "Mutants and other correct answers were not tested on 4 tasks" in readme
    assert "Mutants, on" not in readme
