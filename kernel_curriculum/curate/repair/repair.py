"""`repair`: edits each defective task of a curriculum until it is sound, and records the edits as patches."""

import dataclasses
import difflib
import importlib.util
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from ...curriculum.metadata.provenance import REPAIR_KIND_DESCRIPTIONS, Repair, RepairKind
from ...curriculum.reader import Curriculum, open_curriculum
from ...curriculum.writer import WrittenConfig
from ...defaults import DEFAULT_CURRICULUM_DIRECTORY, DEFAULT_SEED, DEFAULT_TIMEOUT, DEFAULT_TOLERANCE
from ...errors import UnavailableError, UsageError
from ...findings.record_store import RECORDS_FILE, read_records
from ...findings.record_writer import RecordWriter, open_record_writer
from ...findings.records import MODES, Environment, Record
from ...findings.rules import check_tolerance, find_defects
from ...pool.options import check_run_options
from ...pool.worker_pool import open_pools
from ...progress import ProgressCallback, ignore_progress
from ...sources.reader import create_unknown_task_error
from ...tasks.task import hash_code
from ...utils.arguments import ensure_list
from ...utils.files import resolve_safe_path
from ...verification.local_runner import LocalRunner
from ...verification.run import RunSettings, VerificationRun
from ..patch import PatchRequest, build_config_updates
from ..record_merge import write_configs_with_records
from .obstacles import OBSTACLE_DESCRIPTIONS, Obstacle, ObstacleCode

if TYPE_CHECKING:
    from .search import SearchOutcome

_DIFF_CONTEXT_LINE_COUNT = 2

_TaskKey = tuple[str, str]
"""A task's id and code. One id can refer to different programs in different configs."""


class RepairedTask(Struct, frozen=True, kw_only=True):
    """A task whose new code has no defect.

    Attributes:
        task_id: The task's id.
        defects: The codes of the defects that its old code has.
        kind: What the repair changes.
        diff: A unified diff from the old code to the new code.
        old_code_sha256: The hash of the old code.
        new_code_sha256: The hash of the new code.
    """

    task_id: str
    defects: list[str]
    kind: RepairKind
    diff: str
    old_code_sha256: str
    new_code_sha256: str


class UnrepairedTask(Struct, frozen=True, kw_only=True):
    """A task that is defective or does not run, and that was not repaired.

    Attributes:
        task_id: The task's id.
        defects: The codes of its defects. It is empty if the task does not run.
        code: A stable identifier for the kind of reason, such as `discontinuous`.
        reason: Why it was not repaired.
        dropped: Whether it was removed from the curriculum, or in a dry run would be.
    """

    task_id: str
    defects: list[str]
    code: ObstacleCode
    reason: str
    dropped: bool


class RepairResult(Struct, frozen=True, kw_only=True):
    """The result of `repair`. A task with the same id and code in several configs is counted once.

    Attributes:
        task_count: The number of tasks that were checked.
        repaired: The repaired tasks, in the order of the configs.
        unrepaired: The other tasks that are not sound.
        configs: The configs that were rewritten.
        dry_run: Whether nothing was written.
        tolerance: The tolerance at which the repaired tasks have no defect.
        environment: The hardware and library versions of the first device.
        seconds: The duration of the call.
    """

    task_count: int
    repaired: list[RepairedTask]
    unrepaired: list[UnrepairedTask]
    configs: list[WrittenConfig]
    dry_run: bool
    tolerance: float
    environment: Environment
    seconds: float


def repair(
    folder: str | Path = DEFAULT_CURRICULUM_DIRECTORY,
    *,
    device: Literal["cuda", "cpu"] = "cuda",
    tasks: Iterable[str] = (),
    tolerance: float = DEFAULT_TOLERANCE,
    drop_unrepaired: bool = False,
    dry_run: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    workers: int | None = None,
    sandbox: bool = True,
    progress: ProgressCallback = ignore_progress,
) -> RepairResult:
    """Change how each defective task samples its inputs or initializes its weights, so that it is sound.

    Tasks without a current record are verified first. A repair counts only if a full audit of the new code,
    with a seed that the search did not use, finds no defect. All patches and the new records are written in
    one transaction. Repeating an interrupted call resumes it.

    Args:
        folder: The curriculum directory.
        device: "cuda" for all visible GPUs, or "cpu".
        tasks: The ids of the tasks to repair. The default is all tasks.
        tolerance: The `atol` and `rtol` at which the tasks must have no defect.
        drop_unrepaired: Remove the tasks that stay defective, and those that raise an error.
        dry_run: Search and return the diffs, but write nothing.
        timeout: The time limit for one audit, in seconds.
        workers: The number of worker processes per device. The default depends on the CPUs and the memory.
        sandbox: Deny the programs access to the user's files and the network. Disable only for trusted code.
        progress: Called as `progress(stage, done, total)`.

    Returns:
        Each repaired task with its diff, and each other task that is not sound with the reason.

    Raises:
        UsageError: An argument is invalid.
        UnavailableError: A GPU, the sandbox or a required package is unavailable.
        KcurError: The curriculum is invalid or changed during the call, a requested task does not exist, or
            `drop_unrepaired` would leave a config empty.
    """
    start_time = monotonic()
    if device not in ("cuda", "cpu"):
        raise UsageError(f"device must be cuda or cpu, got {device!r}.")
    check_tolerance(tolerance)
    check_run_options(device, None, DEFAULT_SEED, timeout, workers)
    curriculum = open_curriculum(folder)
    task_keys = _read_task_keys(curriculum, ensure_list(tasks))
    if importlib.util.find_spec("libcst") is None:
        raise UnavailableError("repair needs the package libcst. Install kernel-curriculum[verify].")
    from .scheduler import Checkpoints, SearchScheduler

    task_ids_by_code: dict[str, list[str]] = defaultdict(list)
    for task_id, code in task_keys:
        task_ids_by_code[code].append(task_id)
    records_path = resolve_safe_path(curriculum.directory, RECORDS_FILE)
    checkpoints = Checkpoints(curriculum.directory, is_read_only=dry_run)
    settings = RunSettings(
        seed=DEFAULT_SEED, modes=MODES, tolerance=tolerance, timeout=timeout, isolate=False, rerun=False
    )
    outcomes: dict[str, SearchOutcome] = {}
    with open_pools(device, workers, sandbox) as pools:
        with open_record_writer(None if dry_run else records_path) as record_writer:
            if dry_run:
                record_writer.records = read_records(records_path)
            records = _verify_programs(
                task_ids_by_code, settings, LocalRunner(pools), record_writer, progress
            )
        unsound_records = {
            code: record
            for code, record in records.items()
            if record.audit is None or any(find_defects(record, tolerance))
        }
        progress("Repairing", 0, len(unsound_records))
        scheduler = SearchScheduler(pools, checkpoints, tolerance, timeout)
        for code, outcome in scheduler.run_searches(unsound_records):
            outcomes[code] = outcome
            progress("Repairing", len(outcomes), len(unsound_records))

    repaired, unrepaired, changes = _collect_outcomes(
        task_keys, outcomes, records, tolerance, drop_unrepaired
    )
    updates = build_config_updates(curriculum, changes)
    new_records = [
        replace(outcome.record, task_ids=sorted(task_ids_by_code[code]))
        for code, outcome in sorted(outcomes.items())
        if not isinstance(outcome, Obstacle)
    ]
    configs = (
        write_configs_with_records(curriculum.directory, updates, new_records)
        if updates and not dry_run
        else []
    )
    checkpoints.delete_records(outcomes)
    return RepairResult(
        task_count=len(task_keys),
        repaired=repaired,
        unrepaired=unrepaired,
        configs=configs,
        dry_run=dry_run,
        tolerance=tolerance,
        environment=pools[0].environment,
        seconds=round(monotonic() - start_time, 1),
    )


def _read_task_keys(curriculum: Curriculum, requested_ids: list[str]) -> list[_TaskKey]:
    """Return the distinct tasks of all configs, or those among them that have one of `requested_ids`."""
    task_keys = dict.fromkeys(
        (row.values["_task_id"], row.values["code"])
        for config_name in curriculum.manifest.configs
        for row in curriculum.iter_rows(config_name)
    )
    known_ids = dict.fromkeys(task_id for task_id, _ in task_keys)
    if unknown_ids := [task_id for task_id in requested_ids if task_id not in known_ids]:
        raise create_unknown_task_error(unknown_ids[0], example_task_id=next(iter(known_ids), ""))
    selected_ids = set(requested_ids or known_ids)
    return [key for key in task_keys if key[0] in selected_ids]


def _verify_programs(
    task_ids_by_code: Mapping[str, list[str]],
    settings: RunSettings,
    runner: LocalRunner,
    record_writer: RecordWriter,
    progress: ProgressCallback,
) -> dict[str, Record]:
    """Return a current record of each program. Unlike `verify`, this reuses a record with any seed."""
    groups: dict[RunSettings, dict[str, list[str]]] = defaultdict(dict)
    for code, task_ids in task_ids_by_code.items():
        existing_records = record_writer.records.get_records(hash_code(code))
        record = next((each for each in existing_records if each.environment in runner.environments), None)
        group_settings = (
            dataclasses.replace(settings, seed=record.seed, isolate=record.isolated) if record else settings
        )
        groups[group_settings][code] = task_ids
    records: dict[str, Record] = {}

    def report_progress(stage: str, done: int, _: int) -> None:
        progress(stage, len(records) + done, len(task_ids_by_code))

    for group_settings, group in groups.items():
        run = VerificationRun(group, group_settings, runner, record_writer, report_progress)
        run.audit_programs()
        records |= run.records_by_code
    return {code: records[code] for code in task_ids_by_code}


def _collect_outcomes(
    task_keys: Sequence[_TaskKey],
    outcomes: Mapping[str, "SearchOutcome"],
    records: Mapping[str, Record],
    tolerance: float,
    drop_unrepaired: bool,
) -> tuple[list[RepairedTask], list[UnrepairedTask], list[PatchRequest]]:
    """Convert the outcome of each program to a result, and possibly a change, for each of its tasks."""
    repaired, unrepaired, changes = [], [], []
    for task_id, code in task_keys:
        if (outcome := outcomes.get(code)) is None:
            continue
        defects = [finding.code for finding in find_defects(records[code], tolerance)]
        if isinstance(outcome, Obstacle):
            # A task that this machine could not run may be sound on another.
            is_dropped = drop_unrepaired and (bool(defects) or outcome.code == "broken")
            unrepaired.append(
                UnrepairedTask(
                    task_id=task_id,
                    defects=defects,
                    code=outcome.code,
                    reason=outcome.reason,
                    dropped=is_dropped,
                )
            )
            if is_dropped:
                reason = f"kcur repair could not repair the task: {OBSTACLE_DESCRIPTIONS[outcome.code]}."
                changes.append(PatchRequest(task_id, code, None, reason))
            continue
        diff = _format_diff(task_id, code, outcome.code)
        repaired.append(
            RepairedTask(
                task_id=task_id,
                defects=defects,
                kind=outcome.kind,
                diff=diff,
                old_code_sha256=hash_code(code),
                new_code_sha256=hash_code(outcome.code),
            )
        )
        reason = (
            f"kcur repair changed {REPAIR_KIND_DESCRIPTIONS[outcome.kind]} to remove {', '.join(defects)}."
        )
        details = Repair(kind=outcome.kind, defects=defects, diff=diff)
        changes.append(PatchRequest(task_id, code, outcome.code, reason, details))
    return repaired, unrepaired, changes


def _format_diff(task_id: str, old_code: str, new_code: str) -> str:
    old_lines, new_lines = old_code.split("\n"), new_code.split("\n")
    return "\n".join(
        difflib.unified_diff(
            old_lines, new_lines, f"a/{task_id}", f"b/{task_id}", n=_DIFF_CONTEXT_LINE_COUNT, lineterm=""
        )
    )
