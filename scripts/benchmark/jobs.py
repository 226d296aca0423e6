"""The benchmark jobs. Each has three implementations: a baseline, a `kcur` command and a library call.

All three run in an empty directory and write to `out`.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tests.fake_hub import FakeHub

from . import baselines
from .inputs import CONFIG_NAME, SOURCE_FORMATS, BenchmarkInputs, format_task_id

REPO_ID = "ada/tasks"
_PARQUET_IMPORTS = ("pyarrow.parquet",)
_SCHEMA_IMPORTS = ("jsonschema_rs",)
_HUB_IMPORTS = ("huggingface_hub.hf_api", "huggingface_hub._snapshot_download")


@dataclass(frozen=True, kw_only=True)
class BenchmarkJob:
    baseline: partial[None]
    baseline_imports: tuple[str, ...] = ()
    """Modules that the baseline imports lazily. They are imported before its call is timed."""
    command: list[object] | None
    """The arguments of `kcur`, or None if the function has no command."""
    expected_exit_code: int = 0
    function_name: str
    function_module: str = "kernel_curriculum"
    arguments: dict[str, Any]
    function_imports: tuple[str, ...] = ()
    """Modules that the library function imports lazily. They are imported before its call is timed."""
    prepare_output: Callable[[Path], object] = lambda output_path: None
    """Called with the path of `out` before each run."""
    time_second_run: bool = False
    """Run twice and time the second run, which has the output and the cache of the first."""


def create_add_job(inputs: BenchmarkInputs) -> BenchmarkJob:
    return BenchmarkJob(
        baseline=partial(baselines.add_config, jsonl_path=inputs.jsonl_path, directory="out"),
        baseline_imports=("jsonschema",),
        command=["add", inputs.jsonl_path, "--dir", "out"],
        function_name="add",
        arguments={"files": inputs.jsonl_path, "folder": "out"},
        function_imports=_SCHEMA_IMPORTS,
    )


def create_validate_job(inputs: BenchmarkInputs) -> BenchmarkJob:
    directory = inputs.curriculum_directory
    return BenchmarkJob(
        baseline=partial(baselines.validate_curriculum, directory=directory),
        baseline_imports=("jsonschema",),
        command=["validate", directory],
        function_name="validate",
        arguments={"folder": directory},
        function_imports=_SCHEMA_IMPORTS,
    )


def create_build_job(inputs: BenchmarkInputs, *, verified: bool = False) -> BenchmarkJob:
    directory = inputs.verified_curriculum_directory if verified else inputs.curriculum_directory
    return BenchmarkJob(
        baseline=partial(baselines.build_release, directory=directory, output_directory="out"),
        baseline_imports=("datasets", "datasets.io.parquet"),
        command=["build", directory, "-o", "out"],
        function_name="build",
        arguments={"folder": directory, "output": "out"},
        function_imports=_SCHEMA_IMPORTS,
    )


def create_select_job(inputs: BenchmarkInputs, *, exclude: bool = False) -> BenchmarkJob:
    source, records_path = inputs.parquet_path, inputs.records_path
    exclude_argument = {"exclude": inputs.evaluation_path} if exclude else {}
    exclude_option = ["--exclude", inputs.evaluation_path] if exclude else []
    return BenchmarkJob(
        baseline=partial(
            baselines.select_tasks,
            source=source,
            records_path=records_path,
            directory="out",
            **exclude_argument,
        ),
        baseline_imports=(*_PARQUET_IMPORTS, "pyarrow.dataset"),
        command=[
            "select",
            source,
            "--name",
            CONFIG_NAME,
            "--verified",
            records_path,
            "--dir",
            "out",
            *exclude_option,
        ],
        function_name="select",
        arguments={"sources": source, "name": CONFIG_NAME, "verified": records_path, "folder": "out"}
        | exclude_argument,
        function_imports=(
            *_PARQUET_IMPORTS,
            *_SCHEMA_IMPORTS,
            "kernel_curriculum.curate.similarity.fingerprint",
        ),
    )


def create_patch_job(inputs: BenchmarkInputs) -> BenchmarkJob:
    task_id, code_path = format_task_id(inputs.task_count // 2), inputs.patch_path
    return BenchmarkJob(
        baseline=partial(baselines.patch_task, directory="out", task_id=task_id, code_path=code_path),
        baseline_imports=("jsonschema",),
        command=["patch", code_path, "--task", task_id, "--reason", "Timed.", "--dir", "out"],
        function_name="patch",
        arguments={"task": task_id, "file": code_path, "folder": "out", "reason": "Timed."},
        function_imports=_SCHEMA_IMPORTS,
        prepare_output=partial(shutil.copytree, inputs.curriculum_directory),
    )


def create_diff_job(inputs: BenchmarkInputs, *, parquet: bool = False) -> BenchmarkJob:
    old_path = inputs.parquet_path if parquet else inputs.jsonl_path
    new_path = inputs.edited_parquet_path if parquet else inputs.edited_jsonl_path
    baseline = baselines.diff_parquet if parquet else baselines.diff_jsonl
    return BenchmarkJob(
        baseline=partial(baseline, old_path=old_path, new_path=new_path),
        baseline_imports=(*_PARQUET_IMPORTS, "pyarrow.dataset") if parquet else (),
        command=["diff", old_path, new_path, "--all"],
        expected_exit_code=1,
        function_name="diff",
        arguments={"a": old_path, "b": new_path},
        function_imports=_PARQUET_IMPORTS if parquet else (),
    )


def create_report_job(inputs: BenchmarkInputs) -> BenchmarkJob:
    source, records_path = inputs.parquet_path, inputs.records_path
    return BenchmarkJob(
        baseline=partial(
            baselines.write_report, source=source, records_path=records_path, output_path="out.html"
        ),
        baseline_imports=("pandas", *_PARQUET_IMPORTS, "pyarrow.dataset"),
        command=["report", source, "--verified", records_path, "-o", "out.html"],
        function_name="report",
        arguments={"source": source, "verified": records_path, "output": "out.html"},
        function_imports=_PARQUET_IMPORTS,
    )


def create_read_job(inputs: BenchmarkInputs, *, format_name: str) -> BenchmarkJob:
    source = inputs.export_tasks(format_name)
    return BenchmarkJob(
        baseline=partial(baselines.read_rows, source=source),
        baseline_imports=("datasets",),
        command=None,
        function_module="kernel_curriculum.sources.reader",
        function_name="read_source",
        arguments={"source": source},
        function_imports=() if "json" in format_name else (*_PARQUET_IMPORTS, "pyarrow.csv"),
    )


def create_memory_job(inputs: BenchmarkInputs, *, is_dataset: bool) -> BenchmarkJob:
    source = inputs.export_tasks("saved") if is_dataset else inputs.jsonl_path
    return BenchmarkJob(
        baseline=partial(baselines.read_rows if is_dataset else baselines.convert_rows, source=source),
        baseline_imports=("datasets",),
        command=None,
        function_module="scripts.benchmark.memory_sources",
        function_name="read_dataset" if is_dataset else "read_list",
        arguments={"source": source},
        function_imports=("datasets",) if is_dataset else (),
    )


def create_local_load_job(inputs: BenchmarkInputs) -> BenchmarkJob:
    arguments = {"repo_id": inputs.release_directory, "name": CONFIG_NAME}
    return BenchmarkJob(
        baseline=partial(baselines.load_local_config, **arguments),
        baseline_imports=("datasets",),
        command=None,
        function_name="load",
        arguments=arguments,
    )


def create_publish_job(
    inputs: BenchmarkInputs, hub: FakeHub, *, time_second_run: bool = False
) -> BenchmarkJob:
    directory = inputs.release_directory
    return BenchmarkJob(
        baseline=partial(baselines.publish_release, release_directory=directory, repo_id=REPO_ID),
        baseline_imports=_HUB_IMPORTS,
        command=["publish", directory, "--repo-id", REPO_ID],
        function_name="publish",
        arguments={"release": directory, "repo_id": REPO_ID},
        function_imports=("huggingface_hub.hf_api",),
        prepare_output=lambda output_path: (hub.repos.clear(), hub.lfs_objects.clear()),
        time_second_run=time_second_run,
    )


def create_download_job(
    inputs: BenchmarkInputs, hub: FakeHub, *, config: str | None = None, time_second_run: bool = False
) -> BenchmarkJob:
    commit = hub.create_commit(REPO_ID, inputs.release_directory)
    arguments = {"repo_id": REPO_ID, "revision": commit, "output": "out", "config": config}
    config_option = ["--config", config] if config else []
    return BenchmarkJob(
        baseline=partial(baselines.download_release, **arguments),
        baseline_imports=_HUB_IMPORTS,
        command=["download", "--repo-id", REPO_ID, "--revision", commit, "-o", "out", *config_option],
        function_name="download",
        arguments=arguments,
        time_second_run=time_second_run,
    )


def create_load_job(inputs: BenchmarkInputs, hub: FakeHub, *, time_second_run: bool = False) -> BenchmarkJob:
    commit = hub.create_commit(REPO_ID, inputs.release_directory)
    arguments = {"repo_id": REPO_ID, "name": CONFIG_NAME, "revision": commit}
    return BenchmarkJob(
        baseline=partial(baselines.load_config, **arguments),
        baseline_imports=("datasets",),
        command=None,
        function_name="load",
        arguments=arguments,
        time_second_run=time_second_run,
    )


LOCAL_JOBS: dict[str, Callable[[BenchmarkInputs], BenchmarkJob]] = {
    "add": create_add_job,
    "validate": create_validate_job,
    "build": create_build_job,
    "build-verified": partial(create_build_job, verified=True),
    "select": create_select_job,
    "select-exclude": partial(create_select_job, exclude=True),
    "patch": create_patch_job,
    "diff-jsonl": create_diff_job,
    "diff-parquet": partial(create_diff_job, parquet=True),
    "report": create_report_job,
    **{f"read-{name}": partial(create_read_job, format_name=name) for name in SOURCE_FORMATS},
    "read-dataset": partial(create_memory_job, is_dataset=True),
    "read-list": partial(create_memory_job, is_dataset=False),
    "load-local": create_local_load_job,
}
HUB_JOBS: dict[str, Callable[[BenchmarkInputs, FakeHub], BenchmarkJob]] = {
    "publish": create_publish_job,
    "publish-again": partial(create_publish_job, time_second_run=True),
    "download": create_download_job,
    "download-again": partial(create_download_job, time_second_run=True),
    "download-config": partial(create_download_job, config=CONFIG_NAME),
    "load": create_load_job,
    "load-again": partial(create_load_job, time_second_run=True),
}
