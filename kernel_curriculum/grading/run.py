"""One run of `grade`: reuses the stored rows, grades the other variants, and stores their rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import msgspec

from ..progress import ProgressCallback
from ..utils.files import hash_bytes
from .grader_factory import AnyGrader
from .report import VariantGrade
from .result_store import ResultStore
from .results import Grade
from .sweeps import Variant


def grade_variants(
    variants: Sequence[Variant],
    grader: AnyGrader,
    settings: Mapping[str, Any],
    store: ResultStore | None,
    *,
    rerun: bool,
    progress: ProgressCallback,
) -> tuple[list[VariantGrade], int]:
    """Return the row of each variant, and the number of rows that were reused.

    Args:
        variants: The variants to grade.
        grader: The grader. It is closed if the run fails or is interrupted.
        settings: The grader's options that affect a result.
        store: The store for the rows, if there is an output file.
        rerun: Grade every variant, even if it has a stored row.
        progress: Receives the number of variants that have a row.
    """
    hashes = _compute_grading_hashes(variants, [settings, grader.environment])
    stored_rows = store.resume_rows(() if rerun else hashes) if store else {}
    rows = {
        index: _build_row(variants[index], stored_rows[grading_hash], grading_hash)
        for index, grading_hash in enumerate(hashes)
        if grading_hash in stored_rows
    }
    reused_count = len(rows)
    progress("Grading", reused_count, len(variants))
    pending_references = {
        index: variant.reference_code for index, variant in enumerate(variants) if index not in rows
    }
    with ThreadPoolExecutor(grader.capacity) as executor:
        try:
            indices_by_future = {
                executor.submit(_grade_with_retry, grader.grade, variants[index]): index
                for index in order_gradings(pending_references, grader.capacity)
            }
            for future in as_completed(indices_by_future):
                index = indices_by_future[future]
                rows[index] = _build_row(variants[index], future.result(), hashes[index])
                if store:
                    store.append_row(rows[index])
                progress("Grading", len(rows), len(variants))
        except BaseException:
            executor.shutdown(wait=False, cancel_futures=True)
            grader.close()  # This aborts the running calls, for which the executor would wait.
            raise
    return [rows[index] for index in range(len(variants))], reused_count


def order_gradings(reference_by_index: Mapping[int, str], lookahead_count: int) -> list[int]:
    """Return the indices grouped by reference, with each reference's first `lookahead_count` groups early.

    The first grading of a reference measures it, and its other gradings would block their threads until then.
    """
    group_by_reference: dict[str, int] = {}
    position_by_index = {}
    for index, reference_code in reference_by_index.items():
        is_first = reference_code not in group_by_reference
        group_index = group_by_reference.setdefault(reference_code, len(group_by_reference))
        position_by_index[index] = group_index - lookahead_count * is_first
    return sorted(position_by_index, key=position_by_index.__getitem__)


def _grade_with_retry(grade_candidate: Callable[[str, str], Grade], variant: Variant) -> Grade:
    grade = grade_candidate(variant.reference_code, variant.candidate_code)
    if grade.outcome == "infra-error":
        return grade_candidate(variant.reference_code, variant.candidate_code)
    return grade


def _compute_grading_hashes(variants: Sequence[Variant], conditions: object) -> list[str]:
    """Return a unique hash for each variant. Identical samples differ in their number of occurrences."""
    occurrence_counts: Counter[tuple[str, str]] = Counter()
    hashes = []
    for variant in variants:
        programs = _hash_text(variant.reference_code), _hash_text(variant.candidate_code)
        occurrence_counts[programs] += 1
        key = [conditions, programs, occurrence_counts[programs]]
        hashes.append(hash_bytes(msgspec.json.encode(key, order="sorted")))
    return hashes


def _build_row(variant: Variant, grade: Grade, grading_hash: str) -> VariantGrade:
    return VariantGrade(
        **{name: getattr(grade, name) for name in Grade.__struct_fields__},
        task_id=variant.task.id,
        task_sha256=variant.task.code_sha256,
        candidate=variant.candidate.name,
        variant=variant.name,
        size=variant.size_label,
        constants=variant.constants,
        candidate_sha256=_hash_text(variant.candidate.code),
        grading_sha256=grading_hash,
    )


def _hash_text(text: str) -> str:
    """Return the SHA-256 of `text`. Unlike `hash_code`, this accepts the lone surrogates of a bad sample."""
    return hash_bytes(text.encode(errors="backslashreplace"))
