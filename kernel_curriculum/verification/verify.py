"""`verify`: runs every reference program, and finds the tasks on which an incorrect output passes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from ..defaults import DEFAULT_SEED, DEFAULT_TIMEOUT, DEFAULT_TOLERANCE, DEFAULT_VERIFY_DEVICE
from ..errors import UsageError
from ..findings.record_store import RECORDS_FILE, RecordStore
from ..findings.record_writer import open_record_writer
from ..findings.records import MODES, Device, Mode
from ..findings.rules import TaskAssessment, check_tolerance, evaluate_records
from ..findings.summary import classify_assessment, count_assessments
from ..pool.options import check_run_options
from ..pool.worker_pool import open_pools
from ..progress import ProgressCallback, ignore_progress
from ..sources.inputs import SourceInput
from ..sources.reader import create_unknown_task_error, read_source
from ..tasks.task import Task
from ..utils.arguments import ensure_list
from ..utils.files import resolve_safe_path
from .local_runner import LocalRunner, Runner
from .results import VerifyResult, build_summary, build_task_result
from .run import RunSettings, VerificationRun


def verify(
    source: SourceInput = ".",
    *,
    device: Device = DEFAULT_VERIFY_DEVICE,
    output: str | Path | None = None,
    configs: Iterable[str] = (),
    tasks: Iterable[str] = (),
    limit: int | None = None,
    code_column: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    mode: Mode | None = None,
    seed: int = DEFAULT_SEED,
    time: bool = False,
    compile: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    workers: int | None = None,
    isolate: bool = False,
    sandbox: bool = True,
    rerun: bool = False,
    strict: bool = False,
    ray: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> VerifyResult:
    """Run the reference programs of a source, and report their failures, defects and notes.

    Records in `output` that match the environment and the settings are reused. Repeating a call therefore
    resumes an interrupted run, or evaluates the records at another tolerance without running any program.

    Args:
        source: A curriculum, a release, a table or a Python file, a directory of such files, an `hf://`
            address, or rows in memory (a `datasets.Dataset` or a list of dicts).
        device: "cuda" for all visible GPUs, "cpu", or "meta" for a dry run that computes only shapes.
        output: The records file. For a curriculum, the default is its `verification.jsonl`, except in a dry
            run. For other sources, records are not saved by default.
        configs: The names of the configs to verify. The default is all configs.
        tasks: The ids of the tasks to verify. The default is all tasks.
        limit: Verify only the first `limit` task ids.
        code_column: The column that contains the programs. By default, it is detected.
        tolerance: The `atol` and `rtol` at which the findings are evaluated.
        mode: "train" or "eval". The default is both modes.
        seed: The seed of the weights and inputs.
        time: Also time each task in eager mode.
        compile: Also time each task in eager mode and under `torch.compile`.
        timeout: The time limit for one task, in seconds.
        workers: The number of worker processes per device. The default depends on the CPUs and the memory.
        isolate: Run each task in a new process, and generate its inputs on the host.
        sandbox: Deny the programs access to the user's files and the network. Disable only for trusted code.
        rerun: Run every task, even if it has a reusable record.
        strict: Set `ok` to True only if every task had every check and has no defect. A dry run fails it.
        ray: The address of a Ray cluster to run on, such as "auto" or "HOST:6379".
        progress: Called as `progress(stage, done, total)`.

    Returns:
        The summary and each task's result. A failing task is reported there and raises no exception.

    Raises:
        UsageError: An argument is invalid.
        UnavailableError: A GPU, the sandbox, a required package, the Hub or the Ray cluster is unavailable.
        KcurError: The source or the records file is invalid, or a requested config or task does not exist.
    """
    start_time = monotonic()
    is_dry_run = device == "meta"
    check_tolerance(tolerance)
    check_run_options(device, mode, seed, timeout, workers)
    if is_dry_run and (time or compile):
        raise UsageError("--time and --compile do not work in a dry run. Add --gpu or --cpu.")
    if limit is not None and limit < 1:
        raise UsageError(f"--limit must be at least 1, got {limit}.")
    loaded_source = read_source(source, config=configs, code_column=code_column, progress=progress)
    tasks_by_config = _select_tasks(loaded_source.configs, ensure_list(tasks), limit)
    task_ids_by_code = _group_task_ids_by_code(tasks_by_config)
    records_path = Path(output) if output else None
    if records_path is None and loaded_source.curriculum_directory and not is_dry_run:
        records_path = resolve_safe_path(loaded_source.curriculum_directory, RECORDS_FILE)

    modes = (mode,) if mode else MODES
    settings = RunSettings(
        seed=seed, modes=modes, tolerance=tolerance, timeout=timeout, isolate=isolate, rerun=rerun
    )
    with (
        open_record_writer(records_path) as record_writer,
        _open_runner(ray, device, workers, sandbox) as runner,
    ):
        run = VerificationRun(task_ids_by_code, settings, runner, record_writer, progress)
        run.audit_programs()
        if time or compile:
            run.time_programs(compiled=False)
        if compile:
            run.time_programs(compiled=True)

    records = RecordStore(run.records_by_code.values(), include_dry_runs=True)
    assessed_tasks = _assess_tasks(tasks_by_config, records, settings)
    counts = count_assessments(assessment for assessment, _ in assessed_tasks)
    categories = {classify_assessment(assessment) for assessment, _ in assessed_tasks}
    return VerifyResult(
        ok=categories <= {"sound"} if strict else "broken" not in categories,
        summary=build_summary(
            counts,
            program_count=len({assessment.code_sha256 for assessment, _ in assessed_tasks}),
            reused_count=run.reused_count,
            tolerance=tolerance,
            is_dry_run=is_dry_run,
            elapsed_seconds=monotonic() - start_time,
        ),
        environment=runner.environments[0],
        output=records_path,
        untimed=run.timing_failures,
        tasks=[build_task_result(assessment, config_names) for assessment, config_names in assessed_tasks],
    )


@contextmanager
def _open_runner(
    ray_address: str | None, device: Device, worker_count: int | None, sandbox: bool
) -> Iterator[Runner]:
    if ray_address is None:
        with open_pools(device, worker_count, sandbox) as pools:
            yield LocalRunner(pools)
        return
    from .ray_runner import open_ray_runner

    with open_ray_runner(ray_address, device, worker_count, sandbox) as runner:
        yield runner


def _select_tasks(
    tasks_by_config: Mapping[str, list[Task]], requested_ids: list[str], limit: int | None
) -> dict[str, list[Task]]:
    """Filter each config to `requested_ids`, if there are any, and then to the source's first `limit` ids."""
    source_ids = dict.fromkeys(task.id for tasks in tasks_by_config.values() for task in tasks)
    if unknown_ids := [task_id for task_id in requested_ids if task_id not in source_ids]:
        raise create_unknown_task_error(unknown_ids[0], example_task_id=next(iter(source_ids)))
    eligible_ids = set(requested_ids or source_ids)
    selected_ids = set([task_id for task_id in source_ids if task_id in eligible_ids][:limit])
    return {
        config_name: [task for task in tasks if task.id in selected_ids]
        for config_name, tasks in tasks_by_config.items()
    }


def _group_task_ids_by_code(tasks_by_config: Mapping[str, list[Task]]) -> dict[str, list[str]]:
    task_ids_by_code: dict[str, list[str]] = defaultdict(list)
    distinct_tasks = dict.fromkeys(
        (task.id, task.code) for tasks in tasks_by_config.values() for task in tasks
    )
    for task_id, code in distinct_tasks:
        task_ids_by_code[code].append(task_id)
    return task_ids_by_code


def _assess_tasks(
    tasks_by_config: Mapping[str, list[Task]], records: RecordStore, settings: RunSettings
) -> list[tuple[TaskAssessment, list[str]]]:
    """Return each distinct task's assessment, with the names of the configs that contain the task."""
    assessed_tasks: dict[tuple[str, str], tuple[TaskAssessment, list[str]]] = {}
    for config_name, tasks in tasks_by_config.items():
        for assessment in evaluate_records(tasks, records, settings.tolerance, settings.modes):
            key = assessment.task_id, assessment.code_sha256
            _, config_names = assessed_tasks.setdefault(key, (assessment, []))
            config_names.append(config_name)
    return list(assessed_tasks.values())
