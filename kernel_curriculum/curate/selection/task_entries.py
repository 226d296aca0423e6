"""The tasks that `select` chooses from, each with its source and measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...findings.record_store import RecordStore
from ...findings.records import Profile, Record
from ...findings.rules import is_fully_checked
from ...sources.source import Source
from ...tasks.task import Task


@dataclass(slots=True, eq=False)
class TaskEntry:
    """A task under selection. Entries are compared and hashed by identity.

    Attributes:
        task: The task as its source stores it.
        source: The source that contains the task.
        source_name: The source's name, with a numeric suffix if another source has the same name.
        config: The config of the source that contains the task.
        record: The best verification record of the task's program, if it has been run.
        profile: The program's sizes. Unlike `record`, this can come from a dry run.
        pass_rate: The mean pass rate from the `difficulty` file, if the file lists the task.
    """

    task: Task
    source: Source
    source_name: str
    config: str
    record: Record | None = None
    profile: Profile | None = None
    pass_rate: float | None = None

    @property
    def has_explicit_id(self) -> bool:
        return self.task.row.get("_task_id") is not None

    @property
    def is_partly_checked(self) -> bool:
        """Whether the task ran, but mutants and other correct answers were not tested."""
        return self.record is not None and self.record.audit is not None and not is_fully_checked(self.record)


def collect_entries(sources: Sequence[Source], records: RecordStore) -> list[TaskEntry]:
    """Return an entry for each task of `sources`, in order.

    A task that has the same id and code in several configs of one source gets one entry.
    """
    entries, has_records = [], len(records) > 0
    for source, source_name in zip(sources, get_unique_source_names(sources), strict=True):
        seen_tasks = set()
        for config, tasks in source.configs.items():
            for task in tasks:
                if (task.id, task.code) in seen_tasks:
                    continue
                seen_tasks.add((task.id, task.code))
                entry = TaskEntry(task, source, source_name, config)
                if has_records:
                    code_sha256 = task.code_sha256
                    profiles = (each.profile for each in records.get_records(code_sha256) if each.profile)
                    # Only the profile of a GPU run has the peak memory.
                    entry.profile = min(
                        profiles, key=lambda each: each.peak_memory_bytes is None, default=None
                    )
                    entry.record = records.get_best_record(code_sha256)
                entries.append(entry)
    return entries


def get_unique_source_names(sources: Sequence[Source]) -> list[str]:
    """Return each source's name, suffixed with its position (from 1) if the name is not unique."""
    names = [source.name for source in sources]
    return [
        name if names.count(name) == 1 else f"{name}-{position}" for position, name in enumerate(names, 1)
    ]
