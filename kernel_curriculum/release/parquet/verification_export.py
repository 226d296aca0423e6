"""The verification results in a release: the published records and the derived config `verification`."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from pyarrow import ArrowException

from ...curriculum.layout import VERIFICATION_CONFIG, get_parquet_path
from ...curriculum.manifest import read_manifest
from ...curriculum.rows.column_types import ColumnType
from ...curriculum.validate import find_hash_problems
from ...defaults import DEFAULT_TOLERANCE
from ...findings.record_store import RECORDS_FILE, RecordStore, read_records
from ...findings.records import Failure, Record
from ...findings.rules import TaskAssessment, evaluate_records, is_fully_checked
from ...findings.summary import (
    RunConditions,
    VerificationCounts,
    classify_assessment,
    count_assessments,
    count_mutants,
    count_run_conditions,
    get_checked_safe_range,
)
from ...utils.files import resolve_safe_path
from ...utils.text_format import redact_directories
from .config_export import ExportedConfig
from .table_writer import TableInfo, TableWriter, transpose_rows
from .task_index import INT_COLUMN, STRING_COLUMN, TASK_KEY_COLUMNS, iter_derived_rows

_STRING_LIST_COLUMN, _FLOAT_COLUMN = ColumnType("list", item=STRING_COLUMN), ColumnType("float")
_FINDING_TYPE = ColumnType(
    "struct", fields={"code": STRING_COLUMN, "detail": STRING_COLUMN, "modes": _STRING_LIST_COLUMN}
)
_ROW_TYPE = ColumnType(
    "struct",
    fields={
        **TASK_KEY_COLUMNS,
        "status": STRING_COLUMN,
        "failure": STRING_COLUMN,
        "defects": _STRING_LIST_COLUMN,
        "findings": ColumnType("list", item=_FINDING_TYPE),
        "tolerance": _FLOAT_COLUMN,
        "safe_tolerance_low": _FLOAT_COLUMN,
        "safe_tolerance_high": _FLOAT_COLUMN,
        "modes": _STRING_LIST_COLUMN,
        "hardware": STRING_COLUMN,
        "torch": STRING_COLUMN,
        "parameters": INT_COLUMN,
        "flops": INT_COLUMN,
        "peak_memory_bytes": INT_COLUMN,
        "eager_us": _FLOAT_COLUMN,
        "compiled_us": _FLOAT_COLUMN,
        "result": STRING_COLUMN,
        "fully_checked": ColumnType("bool"),
        "mutant_count": INT_COLUMN,
        "tested_mutant_count": INT_COLUMN,
    },
)
_BATCH_ROW_COUNT = 4096


class CheckCounts(Struct):
    """How many tasks had each check. A task that is in several configs counts once for each."""

    audited_task_count: int = 0
    fully_checked_task_count: int = 0
    """The number of tasks that had every check. The remaining fields count only these tasks."""
    mutant_count: int = 0
    tested_mutant_count: int = 0
    sampled_task_count: int = 0
    """The number of tasks of which only some mutants were tested."""
    exact_result_task_count: int = 0
    """The number of tasks that were compared with a more accurate result in every mode."""

    def add_record(self, record: Record | None) -> None:
        if record is None or record.audit is None:
            return
        self.audited_task_count += 1
        if is_fully_checked(record) and (mutant_counts := count_mutants(record)):
            self.fully_checked_task_count += 1
            self.mutant_count += mutant_counts.total
            self.tested_mutant_count += mutant_counts.tested
            self.sampled_task_count += mutant_counts.tested < mutant_counts.total
            self.exact_result_task_count += all(
                margins.variants and margins.variants.exact is not None
                for margins in record.audit.margins.values()
            )


class VerificationExport(Struct, frozen=True):
    """The `verification` table of a release, and the counts that its dataset card reports."""

    table: TableInfo
    counts_by_config: dict[str, VerificationCounts]
    run_counts: Counter[RunConditions]
    check_counts: CheckCounts


def read_curriculum_records(curriculum_directory: Path) -> RecordStore:
    """Read a curriculum's records, except those of dry runs, which verify no values."""
    all_records = read_records(resolve_safe_path(curriculum_directory, RECORDS_FILE))
    records = [record for record in all_records if record.environment.device != "meta"]
    return all_records if len(records) == len(all_records) else RecordStore(records)


def read_stale_task_ids(directory: Path) -> set[str]:
    """Return the ids that `directory` lists as stale, if it is a release.

    A release does not contain the records of old code, so a rebuild cannot derive these ids from its records.
    """
    entry = read_manifest(directory).derived_configs.get(VERIFICATION_CONFIG)
    if entry is None or any(find_hash_problems(directory, {entry.parquet_path: entry.parquet_sha256}, "")):
        return set()
    try:
        rows = iter_derived_rows(directory, VERIFICATION_CONFIG, ["_task_id", "status"])
        return {task_id for task_id, status in rows if status == "stale"}
    except (ArrowException, KeyError):  # `build` did not write this table.
        return set()


def select_release_records(records: RecordStore, code_hashes: Container[str]) -> RecordStore:
    """Return the records of the programs in `code_hashes`, with directories redacted from their messages."""
    selected_records = [
        replace(
            record,
            failure=_redact_failure(record.failure),
            compile_failure=_redact_failure(record.compile_failure),
        )
        if record.failure or record.compile_failure
        else record
        for record in records
        if record.code_sha256 in code_hashes
    ]
    return records if selected_records == list(records) else RecordStore(selected_records)


def export_verification(
    release_directory: Path,
    configs: Mapping[str, ExportedConfig],
    release_records: RecordStore,
    was_ever_verified: Callable[[str], bool],
) -> VerificationExport:
    """Write the derived config `verification`, with the findings at the default tolerance.

    Args:
        release_directory: The staged release.
        configs: The exported configs, with their tasks.
        release_records: The result of `select_release_records`.
        was_ever_verified: Called with the id of a task that has no record. The task is `stale` if this
            returns True, and `missing` otherwise.
    """
    counts_by_config, check_counts = {}, CheckCounts()
    run_counts: Counter[RunConditions] = Counter()
    with TableWriter(release_directory / get_parquet_path(VERIFICATION_CONFIG), _ROW_TYPE) as writer:
        for config_name, config in configs.items():
            assessments = [
                replace(assessment, status="stale")
                if not assessment.record and was_ever_verified(assessment.task_id)
                else assessment
                for assessment in evaluate_records(config.tasks, release_records)
            ]
            for start in range(0, len(assessments), _BATCH_ROW_COUNT):
                batch = enumerate(assessments[start : start + _BATCH_ROW_COUNT], start)
                rows = [_build_row(config_name, position, assessment) for position, assessment in batch]
                writer.write_batch(transpose_rows(_ROW_TYPE, rows))
            counts_by_config[config_name] = count_assessments(assessments)
            config_records = [assessment.record for assessment in assessments]
            run_counts += count_run_conditions(config_records, DEFAULT_TOLERANCE)
            for record in config_records:
                check_counts.add_record(record)
        return VerificationExport(writer.finish_table(), counts_by_config, run_counts, check_counts)


def _redact_failure(failure: Failure | None) -> Failure | None:
    return failure and replace(failure, message=redact_directories(failure.message))


def _build_row(config_name: str, position: int, assessment: TaskAssessment) -> dict[str, Any]:
    row: dict[str, Any] = {
        "config": config_name,
        "position": position,
        "_task_id": assessment.task_id,
        "code_sha256": assessment.code_sha256,
        "status": assessment.status,
        "result": classify_assessment(assessment),
        "fully_checked": assessment.record is not None and is_fully_checked(assessment.record),
    }
    record = assessment.record
    if record is None:
        return row
    profile, safe_range = record.profile, get_checked_safe_range(assessment)
    mutant_counts = count_mutants(record)
    return row | {
        "failure": record.failure and str(record.failure),
        # Null without an audit, because an empty list would claim that checks ran and found nothing.
        "defects": record.audit and [finding.code for finding in assessment.defects],
        "findings": [
            {"code": finding.code, "detail": finding.detail, "modes": list(finding.modes)}
            for finding in assessment.findings
        ],
        "tolerance": DEFAULT_TOLERANCE,
        "safe_tolerance_low": safe_range and safe_range.low,
        "safe_tolerance_high": safe_range and safe_range.high,
        "modes": list(record.modes),
        "hardware": record.environment.hardware,
        "torch": record.environment.torch,
        "parameters": profile and profile.parameters,
        "flops": profile and profile.flops,
        "peak_memory_bytes": profile and profile.peak_memory_bytes,
        "eager_us": record.eager and record.eager.median_us,
        "compiled_us": record.compiled and record.compiled.median_us,
        "mutant_count": mutant_counts and mutant_counts.total,
        "tested_mutant_count": mutant_counts and mutant_counts.tested,
    }
