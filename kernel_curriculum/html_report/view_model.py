"""The JSON that the page's JavaScript renders. All findings are computed here, not in the browser.

Field names are encoded in camelCase, and are shared with `assets/*.js`.
"""

from collections import Counter

from msgspec import Struct

from ..curriculum.metadata.provenance import (
    REPAIR_KIND_DESCRIPTIONS,
    Patch,
    get_current_patches,
    parse_patches,
)
from ..defaults import DEFAULT_TOLERANCE
from ..findings.record_store import RecordStore, select_timing_hardware
from ..findings.rules import (
    DEFECT_DESCRIPTIONS,
    NOTE_DESCRIPTIONS,
    Finding,
    TaskAssessment,
    evaluate_records,
)
from ..findings.summary import (
    Category,
    classify_assessment,
    count_categories,
    count_run_conditions,
    format_coverage_warnings,
)
from ..sources.source import Source
from ..tasks.task import Task, get_level
from .program_view import ProgramView, build_program_view


class PatchView(Struct, gc=False, omit_defaults=True):
    """A recorded change that led to a task's current code."""

    description: str
    diff: str | None = None
    """A unified diff, if `kcur repair` made the change."""


class TaskView(Struct, gc=False, omit_defaults=True, rename="camel"):
    """One task of one config."""

    id: str
    config_index: int
    position: int
    program_index: int
    status: str
    category: Category
    level: str | None = None
    ops: list[str] = []
    defects: list[Finding] = []
    notes: list[Finding] = []
    patches: list[PatchView] = []
    is_in_previous_config: bool = False
    """Whether an earlier config has a task with the same id and code."""


class ViewModel(Struct, kw_only=True, rename="camel"):
    """All data of the page. The counts include a task that is in several configs once."""

    configs: list[str]
    is_curriculum: bool
    """Whether the source is a local curriculum, which is the only kind that `repair` and `patch` edit."""
    tolerance: float
    default_tolerance: float
    finding_descriptions: dict[str, str]
    task_counts_by_category: dict[Category, int]
    task_counts_by_hardware: dict[str, int]
    coverage_warnings: list[str]
    timing_hardware: str | None
    """The hardware that all displayed timings come from."""
    programs: list[ProgramView]
    tasks: list[TaskView]


def build_view_model(source: Source, records: RecordStore, tolerance: float) -> ViewModel:
    assessments_by_config = {
        name: evaluate_records(tasks, records, tolerance) for name, tasks in source.configs.items()
    }
    programs: list[ProgramView] = []
    program_indices: dict[str, int] = {}
    task_views = []
    unique_assessments: dict[tuple[str, str], TaskAssessment] = {}
    for config_index, (config_name, tasks) in enumerate(source.configs.items()):
        patches_by_task_id = _get_config_patches(source, config_name)
        for position, (task, assessment) in enumerate(
            zip(tasks, assessments_by_config[config_name], strict=True)
        ):
            code_sha256 = assessment.code_sha256
            program_index = program_indices.setdefault(code_sha256, len(programs))
            if program_index == len(programs):
                programs.append(build_program_view(task.code, assessment, tolerance))
            task_view = _build_task_view(task, assessment, config_index, position, program_index)
            if (patches := patches_by_task_id.get(task.id)) and patches[-1].new_code_sha256 == code_sha256:
                task_view.patches = list(map(_build_patch_view, patches))
            task_view.is_in_previous_config = (task.id, code_sha256) in unique_assessments
            task_views.append(task_view)
            unique_assessments[task.id, code_sha256] = assessment
    timing_hardware = select_timing_hardware(
        record for record in records if record.code_sha256 in program_indices
    )
    for program in programs if timing_hardware else ():
        program.eager_us = records.get_median_time_us(program.code_sha256, timing_hardware, "eager")
        program.compiled_us = records.get_median_time_us(program.code_sha256, timing_hardware, "compiled")
    task_records = [assessment.record for assessment in unique_assessments.values()]
    hardware_counts = Counter(record.environment.hardware for record in task_records if record)
    return ViewModel(
        configs=list(source.configs),
        is_curriculum=source.curriculum_directory is not None,
        tolerance=tolerance,
        default_tolerance=DEFAULT_TOLERANCE,
        finding_descriptions=DEFECT_DESCRIPTIONS | NOTE_DESCRIPTIONS,
        task_counts_by_category=count_categories(unique_assessments.values()),
        task_counts_by_hardware=dict(hardware_counts.most_common()),
        coverage_warnings=format_coverage_warnings(
            count_run_conditions(task_records, tolerance), f"the {len(task_records):,} tasks"
        ),
        timing_hardware=timing_hardware,
        programs=programs,
        tasks=task_views,
    )


def _get_config_patches(source: Source, config_name: str) -> dict[str, list[Patch]]:
    if source.manifest is None:
        return {}
    return get_current_patches(parse_patches(source.manifest.configs[config_name].extra.get("patches")))


def _build_task_view(
    task: Task, assessment: TaskAssessment, config_index: int, position: int, program_index: int
) -> TaskView:
    category = classify_assessment(assessment)
    view = TaskView(task.id, config_index, position, program_index, assessment.status, category)
    if (ops := task.ops) is not None:
        view.ops, view.level = ops, get_level(len(ops))
    elif (label := task.row.get("ops")) and isinstance(label, str):
        view.ops = [label]
    if assessment.findings:
        view.defects, view.notes = assessment.defects, assessment.notes
    return view


def _build_patch_view(patch: Patch) -> PatchView:
    if not (repair := patch.repair):
        return PatchView(f"kcur patch replaced the code: {patch.reason}")
    change = REPAIR_KIND_DESCRIPTIONS[repair.kind]
    return PatchView(f"kcur repair changed {change}, to remove {' and '.join(repair.defects)}.", repair.diff)
