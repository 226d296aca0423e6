"""The filters of `select`, which record how many tasks remain and why each task was excluded."""

import random
from collections.abc import Callable, Sequence

from msgspec import Struct

from ...findings.record_store import RecordStore
from ...findings.records import BROKEN_STATUSES, Record
from ...findings.rules import find_defects
from ...progress import ProgressCallback
from ...sources.source import Source
from ...tasks.syntax import hash_syntax
from ..similarity.duplicates import compute_duplicate_keys
from ..similarity.matching import Fingerprint, find_matches, group_matches
from .task_entries import TaskEntry

_PROGRAMS_PER_PROGRESS_UPDATE = 200


class Exclusion(Struct, frozen=True):
    """A task that a filter removed.

    Attributes:
        task_id: The task's id in its source.
        source: The name of that source.
        kind: One of `broken`, `skipped`, `defective`, `unanalyzed`, `duplicate`, `evaluation-match` and
            `holdout-match`.
        reason: The cause, as text for display.
        match: For the last three kinds, the id of the task that this task matches.
        match_source: The name of the source that contains `match`.
    """

    task_id: str
    source: str
    kind: str
    reason: str
    match: str | None = None
    match_source: str | None = None


class UnanalyzedTask(Struct, frozen=True):
    """A task whose program `exclude` or `holdout` could not compare reliably with other programs.

    Attributes:
        task_id: The task's id in its source.
        source: The name of that source.
        is_evaluation_task: Whether the source was passed to `exclude`.
        reason: The line and the construct that could not be analyzed.
    """

    task_id: str
    source: str
    is_evaluation_task: bool
    reason: str


class FilterStep(Struct, frozen=True):
    """One applied filter.

    Attributes:
        filter: The filter's name, or the option that requested it.
        left: The number of tasks that remained after it.
    """

    filter: str
    left: int


class FilterPipeline:
    """Applies filters to a list of entries, one after another.

    Attributes:
        entries: The entries that passed every filter so far, in source order.
        steps: The filters that were applied.
        exclusions: The tasks that were removed for an individual reason.
        unanalyzed_tasks: The tasks for which only a weaker fingerprint could be computed.
    """

    def __init__(self, entries: list[TaskEntry], progress: ProgressCallback) -> None:
        self.entries = entries
        self.steps = [FilterStep("read", len(entries))]
        self.exclusions: list[Exclusion] = []
        self.unanalyzed_tasks: list[UnanalyzedTask] = []
        self._progress = progress
        self._fingerprint_cache: dict[str, Fingerprint] = {}

    def retain_entries(self, step_name: str, entries: list[TaskEntry]) -> None:
        """Record a step after which only `entries` remain."""
        self.entries = entries
        self.steps.append(FilterStep(step_name, len(entries)))

    def drop_empty_programs(self) -> None:
        """Drop tasks that come from an empty file or cell, since a config cannot contain them."""
        exclusions = {
            entry: _create_exclusion(entry, "broken", "broken (no code)")
            for entry in self.entries
            if not entry.task.code
        }
        if exclusions:
            self._apply_filter("has code", exclusions.get)

    def drop_invalid_tasks(self, records: RecordStore, tolerance: float, *, keep_defective: bool) -> None:
        """Drop tasks whose record is broken, skipped or, unless `keep_defective`, defective at `tolerance`.

        A task without a record is dropped if a program with the same syntax tree has such a record.
        """
        invalid_records_by_syntax = {}
        if any(entry.record is None for entry in self.entries):
            invalid_records_by_syntax = {
                record.syntax_sha256: record
                for record in records
                if record is records.get_best_record(record.code_sha256)
                and _get_exclusion_reason(record, tolerance)
            }

        def find_exclusion(entry: TaskEntry) -> Exclusion | None:
            record = entry.record
            if record is None and invalid_records_by_syntax:
                record = invalid_records_by_syntax.get(hash_syntax(entry.task.code))
            kind_and_reason = _get_exclusion_reason(record, tolerance) if record else None
            if not kind_and_reason or (keep_defective and kind_and_reason[0] == "defective"):
                return None
            return _create_exclusion(entry, *kind_and_reason)

        is_fully_verified = not any(entry.is_partly_checked for entry in self.entries)
        step_name = "runs" if keep_defective else "sound" if is_fully_verified else "no known defect"
        self._apply_filter(step_name, find_exclusion)

    def drop_duplicates(self) -> None:
        """Keep only the first of the tasks that have the same syntax tree."""
        duplicate_keys = compute_duplicate_keys(entry.task.code for entry in self.entries)
        first_entry_by_key: dict[str, TaskEntry] = {}

        def find_exclusion(entry: TaskEntry) -> Exclusion | None:
            first = first_entry_by_key.setdefault(duplicate_keys[entry.task.code], entry)
            if first is entry:
                return None
            reason = f"duplicate of {first.task.id}"
            return _create_exclusion(entry, "duplicate", reason, first.task.id, first.source_name)

        self._apply_filter("distinct", find_exclusion)

    def drop_evaluation_matches(self, evaluation_sources: Sequence[Source]) -> None:
        """Drop tasks that match a task of `evaluation_sources`, or that cannot be analyzed."""
        evaluation_tasks = [(task, source.name) for source in evaluation_sources for task in source.tasks]
        evaluation_fingerprints = self._compute_fingerprints(
            [task.code for task, _ in evaluation_tasks], "Reading the evaluation set"
        )
        self.unanalyzed_tasks += dict.fromkeys(
            UnanalyzedTask(task.id, source_name, True, fingerprint.failure)
            for (task, source_name), fingerprint in zip(
                evaluation_tasks, evaluation_fingerprints, strict=True
            )
            if fingerprint.failure
        )
        match_indices = find_matches(self._compute_entry_fingerprints(), evaluation_fingerprints)
        match_index_by_entry = dict(zip(self.entries, match_indices, strict=True))

        def find_exclusion(entry: TaskEntry) -> Exclusion | None:
            if (match_index := match_index_by_entry[entry]) is not None:
                match, match_source = evaluation_tasks[match_index]
                reason = f"computes the same as {match.id} of {match_source}"
                return _create_exclusion(entry, "evaluation-match", reason, match.id, match_source)
            if failure := self._fingerprint_cache[entry.task.code].failure:
                return _create_exclusion(entry, "unanalyzed", f"may be an evaluation task ({failure})")
            return None

        self._apply_filter("--exclude", find_exclusion)

    def split_holdout(self, count: int, seed: int) -> list[TaskEntry]:
        """Remove and return up to `count` random entries, none of which matches a remaining entry.

        Entries that match each other are held out as a group. If no remaining group fits, the smallest
        one is split to reach `count`, and the rest of that group is excluded.
        """
        groups = [
            [self.entries[index] for index in indices]
            for indices in group_matches(self._compute_entry_fingerprints())
        ]
        holdout_entries: list[TaskEntry] = []
        oversized_groups = []
        # Changing the seed string would change the holdout of every published recipe.
        for group in random.Random(f"holdout {seed}").sample(groups, len(groups)):
            if len(holdout_entries) + len(group) <= count:
                holdout_entries += group
            else:
                oversized_groups.append(group)
        removed_entries = set(holdout_entries)
        if (missing_count := count - len(holdout_entries)) and oversized_groups:
            group = min(oversized_groups, key=len)
            holdout_entries += group[:missing_count]
            removed_entries.update(group)
            match = group[0]
            reason = f"computes the same as the held-out {match.task.id}"
            self.exclusions += [
                _create_exclusion(entry, "holdout-match", reason, match.task.id, match.source_name)
                for entry in group[missing_count:]
            ]
        remaining_entries = [entry for entry in self.entries if entry not in removed_entries]
        self.retain_entries(f"--holdout {count}", remaining_entries)
        return holdout_entries

    def _apply_filter(self, step_name: str, find_exclusion: Callable[[TaskEntry], Exclusion | None]) -> None:
        retained_entries = []
        for entry in self.entries:
            if exclusion := find_exclusion(entry):
                self.exclusions.append(exclusion)
            else:
                retained_entries.append(entry)
        self.retain_entries(step_name, retained_entries)

    def _compute_entry_fingerprints(self) -> list[Fingerprint]:
        fingerprints = self._compute_fingerprints(
            [entry.task.code for entry in self.entries], "Comparing programs"
        )
        self.unanalyzed_tasks += [
            UnanalyzedTask(entry.task.id, entry.source_name, False, fingerprint.failure)
            for entry, fingerprint in zip(self.entries, fingerprints, strict=True)
            if fingerprint.failure
        ]
        return fingerprints

    def _compute_fingerprints(self, programs: Sequence[str], stage: str) -> list[Fingerprint]:
        # The import is slow, and most selections need no fingerprints.
        from ..similarity.fingerprint import iter_fingerprints

        uncached_programs = [code for code in dict.fromkeys(programs) if code not in self._fingerprint_cache]
        results = zip(uncached_programs, iter_fingerprints(uncached_programs), strict=True)
        for done_count, (code, fingerprint) in enumerate(results, 1):
            self._fingerprint_cache[code] = fingerprint
            if done_count % _PROGRAMS_PER_PROGRESS_UPDATE == 0 or done_count == len(uncached_programs):
                self._progress(stage, done_count, len(uncached_programs))
        return [self._fingerprint_cache[code] for code in programs]


def _get_exclusion_reason(record: Record, tolerance: float) -> tuple[str, str] | None:
    """Return the `kind` and `reason` of the exclusion that `record` causes, or None if it causes none."""
    cause = f"{record.status}: {record.failure}" if record.failure else record.status
    if record.status in BROKEN_STATUSES:
        return "broken", f"broken ({cause})"
    if record.status == "skipped":
        return "skipped", cause
    defect_codes = [finding.code for finding in find_defects(record, tolerance)]
    return ("defective", f"defective: {', '.join(defect_codes)}") if defect_codes else None


def _create_exclusion(
    entry: TaskEntry, kind: str, reason: str, match_id: str | None = None, match_source: str | None = None
) -> Exclusion:
    return Exclusion(entry.task.id, entry.source_name, kind, reason, match_id, match_source)
