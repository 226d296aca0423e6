"""Checks that each baseline script produces the same result as kcur, which a fair benchmark requires."""

import json
import subprocess
import sys

import pytest

import kernel_curriculum
from kernel_curriculum.sources.reader import read_source
from scripts.benchmark.inputs import SOURCE_FORMATS, BenchmarkInputs
from scripts.benchmark.jobs import LOCAL_JOBS
from tests.support import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return BenchmarkInputs(
        tmp_path_factory.mktemp("inputs"), 60, seed=1, source=None, source_records=None, include_floats=True
    )


@pytest.mark.parametrize("name", ["add", "build", "build-verified", "select", "select-exclude", "patch"])
def test_baseline_writes_same_rows_as_kcur(inputs, name, tmp_path, monkeypatch):
    job = LOCAL_JOBS[name](inputs)

    def run_and_read_manifest(directory, function):
        directory.mkdir()
        monkeypatch.chdir(directory)
        job.prepare_output(directory / "out")
        function()
        return json.loads((directory / "out/manifest.json").read_bytes())

    expected = run_and_read_manifest(tmp_path / "baseline", job.baseline)
    kcur_function = getattr(kernel_curriculum, job.function_name)
    manifest = run_and_read_manifest(tmp_path / "kcur", lambda: kcur_function(**job.arguments))
    actual = manifest["configs"]["tasks"]
    assert (actual["rows"], actual["rows_sha256"]) == (expected["rows"], expected["rows_sha256"])
    assert (actual["rows"] < inputs.task_count) == name.startswith("select")


@pytest.mark.parametrize("format_name", SOURCE_FORMATS)
def test_baseline_reads_same_programs_as_kcur(inputs, format_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = LOCAL_JOBS[f"read-{format_name}"](inputs)
    rows = job.baseline.func(str(job.arguments["source"]))
    programs = [row.get("code") or row["reward_model"]["ground_truth"] for row in rows]
    assert programs == [task.code for task in read_source(**job.arguments).tasks]
    assert len(programs) == inputs.task_count


def test_benchmark_prints_table_with_request_counts():
    arguments = ["validate", "download-config", "--sizes=5", "--repeats=1"]
    command = [sys.executable, "-m", "scripts.benchmark", *arguments]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True)
    lines = process.stdout.splitlines()
    assert lines[2].startswith("| validate | 5 |")
    *_, baseline_request_count, kcur_request_count, _ = lines[6].split("|")
    assert int(baseline_request_count) > 0
    assert int(kcur_request_count) == 7  # tests/hub/test_requests.py gives the reason for each request.
