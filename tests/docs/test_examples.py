"""Runs the examples in the README and the manual. Hub commands use the fake Hub."""

import io
import json
import re
import shlex
import shutil

import pyarrow.parquet
import pytest
import yaml

from kernel_curriculum import build, publish, select
from kernel_curriculum.sources.reader import read_source
from tests.curate.samples import (
    encode_parquet,
    make_rows,
    read_config_rows,
    read_manifest_entry,
    read_task_ids,
    write_complete_card,
    write_source,
)
from tests.curricula import copy_starter_curriculum, create_curriculum, make_task_rows
from tests.docs.page_runner import DOCS_DIRECTORY, run_page
from tests.support import REPOSITORY_ROOT, make_program, run_kcur

REPO_ID = "ada/kernel-tasks"
KERNEL_RLM_REPO_ID = "ada/kernel-rlm-curriculum"
RAW_TASKS_DIRECTORY = REPOSITORY_ROOT / "examples/raw_tasks"


@pytest.fixture
def device_flag(device):
    pytest.importorskip("torch")
    return "--gpu" if device == "cuda" else "--cpu"


def publish_curriculum(curriculum_directory):
    """Build a curriculum, publish it to `REPO_ID`, and return the commit id."""
    write_complete_card(curriculum_directory)
    return publish(build(curriculum_directory).output, repo_id=REPO_ID).commit


def parse_jsonl(data):
    return [json.loads(line) for line in data.splitlines()]


def test_readme_workflows_publish_verified_releases(tmp_path, hub, device_flag):
    clone_directory = copy_starter_curriculum(tmp_path)
    shutil.copytree(RAW_TASKS_DIRECTORY, clone_directory / "examples/raw_tasks")
    select([clone_directory], name="lvl1_seed42", count=3, folder=tmp_path / "upstream")
    initial_commit = hub.create_commit(KERNEL_RLM_REPO_ID, build(tmp_path / "upstream").output, private=False)

    session = run_page(
        REPOSITORY_ROOT / "README.md",
        clone_directory,
        replacements={
            "COMMIT_ID": lambda: hub.repos[REPO_ID].head.id,
            "jucamohedano/kernel-rlm-curriculum": KERNEL_RLM_REPO_ID,
            "c5bfb92c4f4dfb5aa865fca035e2b3113a6824f3": initial_commit,
            "verify --gpu": f"verify {device_flag}",
        },
    )

    # The first workflow: a raw task set becomes a pinned release.
    release_files = hub.get_files(REPO_ID)
    train_rows = parse_jsonl(release_files["original/train.jsonl"])
    assert session.namespace["train_tasks"].to_list() == train_rows
    verification = pyarrow.parquet.read_table(io.BytesIO(release_files["data/verification/train.parquet"]))
    assert verification["status"].to_pylist() == ["ok"] * len(train_rows)
    assert len(train_rows) >= 3 and not any(verification["defects"].to_pylist())

    # The second workflow: the Kernel RLM release gains records and keeps its tasks.
    original_jsonl = hub.get_files(KERNEL_RLM_REPO_ID, initial_commit)["original/lvl1_seed42.jsonl"]
    updated_files = hub.get_files(KERNEL_RLM_REPO_ID)
    assert updated_files["original/lvl1_seed42.jsonl"] == original_jsonl
    assert [record["status"] for record in parse_jsonl(updated_files["verification.jsonl"])] == ["ok"] * 3
    assert session.namespace["tasks"].to_list() == parse_jsonl(original_jsonl)


@pytest.mark.parametrize(
    ("page_name", "expected_output"),
    [
        ("verifying", "No defects at tolerance 0.001"),
        ("grading", "Fastest:"),
        ("evaluating", "frontier"),
        ("library", " ok []"),
        ("formats", "starter_l1"),
        ("reporting", "Wrote report.html"),
        ("sources", "report.html"),
        ("sandbox", "sandbox"),
        ("support", "sandbox"),
    ],
)
def test_page_runs_in_starter_curriculum(tmp_path, page_name, expected_output):
    session = run_page(DOCS_DIRECTORY / f"{page_name}.md", copy_starter_curriculum(tmp_path))
    assert expected_output in "".join(session.outputs)


def test_curating_page_publishes_filtered_curriculum(tmp_path, hub, device_flag):
    rows = make_rows(7, prefix=None)
    defective_code = make_program("return x * 0")
    broken_code = make_program("return x @ x[:3]")
    duplicate_code = rows[1]["code"] + "# duplicate"
    rows += [rows[0] | {"code": code} for code in (defective_code, broken_code, duplicate_code)]
    source_commit = hub.create_commit(
        "eve/ops", {"ops.parquet": encode_parquet(rows), "README.md": b"---\nlicense: mit\n---"}
    )
    evaluation_path = tmp_path / "evaluation.py"
    evaluation_path.write_text(make_program("return 2 * x.tanh().sin()"))  # Matches rows[0].
    directory = tmp_path / "curriculum"
    directory.mkdir()

    run_page(
        DOCS_DIRECTORY / "curating.md",
        directory,
        env={"SOURCE": f"hf://datasets/eve/ops@{source_commit}", "EVALUATION": str(evaluation_path)},
        replacements={"--gpu": device_flag, "--count 500 --holdout 50": "--count 4 --holdout 2"},
    )

    selected_rows = read_config_rows(directory, "level2") + read_config_rows(directory, "level2_holdout")
    assert {row["code"] for row in selected_rows} == {row["code"] for row in rows[1:7]}
    release_files = hub.get_files(REPO_ID, "v1")
    assert release_files["original/level2.jsonl"] == (directory / "original/level2.jsonl").read_bytes()
    assert json.loads(release_files["manifest.json"])["derived_configs"]["verification"]["rows"] == 6
    assert source_commit.encode() in release_files["README.md"]
    assert "level2-0003" in (directory / "report.html").read_text()
    assert len(read_task_ids(directory, "light")) == 4
    assert read_task_ids(directory, "frontier") == ["level2-0002", "level2-0000"]


def test_repairing_page_publishes_repaired_version(tmp_path, hub):
    pytest.importorskip("torch")
    raw_directory = shutil.copytree(RAW_TASKS_DIRECTORY, tmp_path / "clone/examples/raw_tasks")
    select(raw_directory, "train", folder=tmp_path / "v1")
    v1_commit = publish_curriculum(tmp_path / "v1")

    session = run_page(DOCS_DIRECTORY / "repairing.md", tmp_path / "clone", env={"V1": v1_commit})

    local_rows = read_config_rows(tmp_path / "kernel-tasks", "train")
    assert ["3 * torch" in row["code"] for row in local_rows] == [False, False, True]
    v2_files = hub.get_files(REPO_ID, "v2")
    assert parse_jsonl(v2_files["original/train.jsonl"])[:2] == local_rows[:2]
    assert b"Modified the code of 2 tasks" in v2_files["README.md"]
    first_patch = read_manifest_entry(session.working_directory, "train")["patches"][0]
    assert first_patch["old_jsonl_sha256"] == read_manifest_entry(tmp_path / "v1", "train")["jsonl_sha256"]
    v1_jsonl = (tmp_path / "v1/original/train.jsonl").read_bytes()
    assert hub.get_files(REPO_ID, v1_commit)["original/train.jsonl"] == v1_jsonl


def test_publishing_page_downloads_published_bytes(tmp_path, hub):
    rows = make_task_rows()
    directory = create_curriculum(tmp_path, level1=rows)

    session = run_page(DOCS_DIRECTORY / "publishing.md", directory)

    assert session.namespace["tasks"].to_list() == rows
    assert (directory / "level1.jsonl").read_bytes() == hub.get_files(REPO_ID, "v1.0")[
        "original/level1.jsonl"
    ]


def test_training_page_preserves_task_order(tmp_path, hub):
    directory = tmp_path / "curriculum"
    select(write_source(tmp_path, make_rows(20)), "level2", count=8, folder=directory)
    expected = [(row["_task_id"], row["code"]) for row in read_config_rows(directory, "level2")]

    session = run_page(
        DOCS_DIRECTORY / "training.md", tmp_path, env={"COMMIT": publish_curriculum(directory)}
    )

    verl_rows = pyarrow.parquet.read_table(tmp_path / "train.parquet").to_pylist()
    assert [(row["extra_info"]["uuid"], row["reward_model"]["ground_truth"]) for row in verl_rows] == expected
    assert [(task.id, task.code) for task in read_source(tmp_path / "train.parquet").tasks] == expected
    trl_rows = list(session.namespace["train_dataset"])
    assert [(row["_task_id"], row["code"]) for row in trl_rows] == expected
    for row, (_, code) in zip(verl_rows + trl_rows, expected * 2, strict=True):
        assert code in row["prompt"][0]["content"]


def test_ci_job_fails_only_after_task_is_edited(tmp_path):
    page_text = (DOCS_DIRECTORY / "install.md").read_text(encoding="utf-8")
    (workflow,) = re.findall(r"```yaml\n(.*?)```", page_text, re.DOTALL)
    steps = yaml.safe_load(workflow)["jobs"]["validate"]["steps"]
    commands = [shlex.split(step.get("run", "")) for step in steps]
    directory = copy_starter_curriculum(tmp_path)

    def collect_exit_codes():
        return {run_kcur(*argv[1:], cwd=directory).returncode for argv in commands if argv[:1] == ["kcur"]}

    assert collect_exit_codes() == {0}
    config_path = directory / "original/starter_l1.jsonl"
    config_path.write_bytes(config_path.read_bytes().replace(b"randn", b"rand", 1))
    assert collect_exit_codes() == {1}
