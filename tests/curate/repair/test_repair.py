"""Repairs one curriculum of small tasks with real workers, and checks the result from several sides."""

import json
import shutil
import subprocess
import sys

import pytest

from kernel_curriculum import KcurError, UsageError, add, build, repair, validate, verify
from kernel_curriculum.curate.repair.scheduler import CHECKPOINT_DIRECTORY
from kernel_curriculum.verification.local_runner import Attempt
from tests.curate.samples import (
    read_config_rows,
    read_manifest_entry,
    read_task_ids,
    write_complete_card,
    write_source,
)
from tests.curricula import read_directory_files
from tests.support import REPOSITORY_ROOT, make_program, run_kcur

pytest.importorskip("torch")

BATCH_NORM_CODE = make_program("return self.norm(x)", init="self.norm = nn.BatchNorm1d(64)")
REPAIRABLE_PROGRAMS = {
    "norm-weights": (BATCH_NORM_CODE, "weights"),
    "same-program": (BATCH_NORM_CODE, "weights"),
    "lazy": (make_program("return self.norm(x)", init="self.norm = nn.LazyBatchNorm1d()"), "weights"),
    "small-bias": (
        make_program(
            "return self.net(x)",
            init="self.net = nn.Sequential(nn.Linear(16384, 8))",
            inputs="[torch.randn(8, 16384)]",
        ),
        "weights",
    ),
    "normal-input": (
        make_program("return F.layer_norm(x, x.shape[1:])", inputs="[torch.randn(2, 2**19)]"),
        "inputs",
    ),
    "positive-input": (make_program("return x.relu().sin()", inputs="[torch.rand(64, 64)]"), "inputs"),
    "unused-clamp": (make_program("return x.clamp(-9, 9).sin()"), "inputs"),
    "stable-mean": (make_program("return x.square().mean()", inputs="[torch.randn(64, 4096)]"), "inputs"),
    "logarithm": (make_program("return x.log()"), "inputs"),
    "fixed": (make_program(inputs="[x]", preamble="x = torch.randn(64, 64)"), "inputs"),
}
UNREPAIRABLE_PROGRAMS = {
    "dropout": (make_program("return x + torch.randn_like(x)"), "nondeterministic"),
    "zeros": (make_program("return x * 0"), "insensitive"),
    "raises": (make_program("return x @ x[:3]"), "broken"),
    "missing-package": (make_program(preamble="import package_that_is_not_installed"), "unverified"),
}
ROWS = [
    {"_task_id": task_id, "ops": '["x"]', "code": code, "prompt": f"Optimize:\n{code}", "_traced_ops": 2}
    for task_id, (code, _) in {
        "sound": (make_program(), ""),
        **REPAIRABLE_PROGRAMS,
        **UNREPAIRABLE_PROGRAMS,
    }.items()
]


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    """A curriculum without records, whose config `part` has two of the tasks of `all`."""
    root = tmp_path_factory.mktemp("repair")
    add([write_source(root, ROWS, "all"), write_source(root, ROWS[1::-1], "part")], folder=root / "original")
    write_complete_card(root / "original")
    return root / "original"


@pytest.fixture(scope="module")
def repaired(original_directory, device):
    directory = shutil.copytree(original_directory, original_directory.with_name("repaired"))
    return directory, repair(directory, device=device)


@pytest.fixture
def directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "curriculum")


def test_repair_reports_kind_or_reason_for_each_unsound_task(repaired):
    _, result = repaired
    outcomes = [(x.task_id, x.kind) for x in result.repaired] + [
        (x.task_id, x.code) for x in result.unrepaired
    ]
    programs = REPAIRABLE_PROGRAMS | UNREPAIRABLE_PROGRAMS
    assert outcomes == [(task_id, expected) for task_id, (_, expected) in programs.items()]
    assert "+        nn.init.uniform_(self.net[0].bias, -0.5, 0.5)\n" in result.repaired[3].diff


def test_repair_changes_only_code_of_repaired_rows_in_every_config(repaired):
    directory, _ = repaired
    rows = read_config_rows(directory, "all")
    assert [old["_task_id"] for old, new in zip(ROWS, rows, strict=True) if old != new] == [
        *REPAIRABLE_PROGRAMS
    ]
    assert rows == [
        old | {"code": x["code"], "prompt": f"Optimize:\n{x['code']}"}
        for old, x in zip(ROWS, rows, strict=True)
    ]
    assert read_config_rows(directory, "part") == rows[1::-1]
    assert validate(directory).ok and not (directory / CHECKPOINT_DIRECTORY).exists()


def test_repaired_tasks_are_sound_under_another_seed(repaired, device, tmp_path):
    result = verify(
        repaired[0],
        device=device,
        tasks=REPAIRABLE_PROGRAMS,
        seed=77,
        strict=True,
        output=tmp_path / "new.jsonl",
    )
    assert result.ok, [(task.task_id, task.defects) for task in result.tasks]


@pytest.mark.parametrize(
    ("flags", "expected_outcome"), [([], "confirmed"), (["--old", "--sample=2"], "refuted")]
)
def test_plain_script_confirms_only_repaired_code(repaired, flags, expected_outcome):
    command = [sys.executable, "-m", "scripts.confirm_repairs", repaired[0], "--workers=1", *flags]
    output = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True).stdout
    assert list(json.loads(output.splitlines()[-1])) == [expected_outcome], output


def test_build_uses_new_records_and_credits_repairs_once(repaired, tmp_path):
    result = build(repaired[0], output=tmp_path / "release")
    assert result.verification["part"].statuses == {"ok": 2} and result.verification["part"].sound == 2
    assert (result.output / "README.md").read_text().count("Modified the code of 10 tasks") == 1


def test_repair_changes_no_file_on_second_run(repaired, device):
    files = read_directory_files(repaired[0])
    result = repair(repaired[0], device=device)
    assert (result.repaired, result.configs) == ([], []) and read_directory_files(repaired[0]) == files


def test_repair_resumes_to_same_bytes_after_interruption(directory, repaired, device, monkeypatch):
    shutil.copy(repaired[0] / "verification.jsonl", directory)

    def interrupt(stage, done, total):
        if stage == "Repairing" and done == total - 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        repair(directory, device=device, progress=interrupt)
    assert read_config_rows(directory, "all") == ROWS

    # All searches but one have ended, so none of their versions may run again.
    audited_codes, run_job = [], Attempt.run_job
    monkeypatch.setattr(
        Attempt, "run_job", lambda self, pool: audited_codes.append(self.job.code) or run_job(self, pool)
    )
    repair(directory, device=device)
    repaired_codes = {row["code"] for row in read_config_rows(directory, "all")} - {
        row["code"] for row in ROWS
    }
    assert len(repaired_codes & set(audited_codes)) <= 1
    for path in ("manifest.json", "original/all.jsonl", "original/part.jsonl"):
        assert (directory / path).read_bytes() == (repaired[0] / path).read_bytes()


def test_dry_run_prints_diff_and_writes_nothing_without_records(directory, device):
    files = read_directory_files(directory)
    flags = ["--gpu" if device == "cuda" else "--cpu", "--dry-run", "--drop-unrepaired"]
    process = run_kcur("repair", directory, *flags, "--task", "norm-weights", "--task", "zeros")
    assert "\n+        nn.init.uniform_(self.norm.weight, 0.5, 1.5)\n" in process.stdout
    assert "Would drop zeros." in process.stdout and "same-program" not in process.stdout
    assert process.returncode == 0 and read_directory_files(directory) == files


def test_drop_unrepaired_keeps_task_that_could_not_be_verified(directory, device):
    repair(directory, device=device, tasks=UNREPAIRABLE_PROGRAMS, drop_unrepaired=True)
    assert read_task_ids(directory, "all") == ["sound", *REPAIRABLE_PROGRAMS, "missing-package"]
    patches = read_manifest_entry(directory, "all")["patches"]
    assert [(x["task_id"], x["action"]) for x in patches] == [
        (x, "drop") for x in ("dropout", "zeros", "raises")
    ]


def test_repair_rejects_invalid_arguments(directory):
    with pytest.raises(KcurError, match="nonexistent"):
        repair(directory, device="cpu", tasks=["nonexistent"])
    with pytest.raises(UsageError, match="cuda or cpu"):
        repair(directory, device="meta")
    process = run_kcur("repair", directory)
    assert process.returncode == 2 and "--gpu or --cpu" in process.stderr
