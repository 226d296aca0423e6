"""`diff`: compare the tasks of two sources."""

import difflib
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from ..errors import KcurError
from ..progress import ProgressCallback, ignore_progress
from ..sources.inputs import SourceInput
from ..sources.reader import check_code_column, open_source
from ..sources.source import ParseCache, Source
from ..tasks.task import Task

# `select` computes these from the other columns, so they are not compared.
_DERIVED_COLUMNS = frozenset({"_task_id", "_n_ops", "_traced_ops"})


class TaskChange(Struct, frozen=True):
    """A task that is in both sources with different values.

    Attributes:
        task_id: The task's id in `b`.
        columns: The columns whose values differ, which can include `code`.
        diff: A unified diff of the code. It is empty if only other columns differ.
    """

    task_id: str
    columns: list[str]
    diff: str


class ConfigDiff(Struct, frozen=True, kw_only=True):
    """The differences in one config.

    Attributes:
        added: The ids of the tasks that are only in `b`.
        removed: The ids of the tasks that are only in `a`.
        changed: The tasks that are in both sources with different values.
        reordered: The ids of a smallest set of tasks that must be moved to turn the old order into the new.
        unchanged: The number of tasks that are in both sources with equal values.
        only_in: `a` or `b` if only that source has the config, and None otherwise.
        bytes_differ: Whether both sources have a manifest, with different hashes for the config's JSONL file.
            A trainer that checks the hash sees a change even if the tasks are equal.
    """

    added: list[str]
    removed: list[str]
    changed: list[TaskChange]
    reordered: list[str]
    unchanged: int
    only_in: str | None = None
    bytes_differ: bool = False

    @property
    def differs(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.reordered or self.bytes_differ)


class DiffResult(Struct, frozen=True):
    """The result of `diff`.

    Attributes:
        differs: Whether any config differs.
        configs: The differences by config name, including configs that have none.
    """

    differs: bool
    configs: dict[str, ConfigDiff]


def diff(
    a: SourceInput,
    b: SourceInput,
    *,
    config: str | None = None,
    code_column: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> DiffResult:
    """Compare two sources, config by config. No task's code is run.

    Args:
        a: The old source: a curriculum, a table, a `.py` file, a directory of such files,
            `hf://datasets/OWNER/NAME@COMMIT[/PATH]`, or rows in memory (a `datasets.Dataset` or a list of
            dicts).
        b: The new source.
        config: The only config to compare. By default, all are compared.
        code_column: The table column that contains the programs. By default, it is detected.
        progress: A callback that receives `(stage, done, total)`.

    Returns:
        The tasks that were added, removed, changed or reordered from `a` to `b`, by config.

    Raises:
        KcurError: A source cannot be read, or the configs of the two sources cannot be paired.
        UnavailableError: The Hub cannot be reached.
    """
    requested_configs, parse_cache = [config] if config else [], ParseCache()
    old_source, new_source = (
        open_source(source, requested_configs, code_column, progress, parse_cache) for source in (a, b)
    )
    check_code_column([old_source, new_source], code_column)
    if config and not (old_source.has_named_configs or new_source.has_named_configs):
        raise KcurError(f"--config {config} was passed, but neither source has configs. Omit --config.")
    config_diffs = {}
    for old_name, new_name in _iter_config_pairs(old_source, new_source):
        hashes = _get_jsonl_sha256(old_source, old_name), _get_jsonl_sha256(new_source, new_name)
        name = new_name if (new_name and new_source.has_named_configs) or not old_name else old_name
        config_diffs[name] = _compare_configs(
            old_source.configs.get(old_name, []),
            new_source.configs.get(new_name, []),
            only_in="a" if not new_name else "b" if not old_name else None,
            bytes_differ=None not in hashes and hashes[0] != hashes[1],
        )
    return DiffResult(any(config_diff.differs for config_diff in config_diffs.values()), config_diffs)


def _iter_config_pairs(old_source: Source, new_source: Source) -> Iterator[tuple[str, str]]:
    """Yield the (old, new) config names to compare, with "" for a config that a source does not have.

    Configs are paired by name. A source without named configs is paired with the other's only config, or
    with the config that has the source's name.
    """
    old_configs, new_configs = old_source.configs, new_source.configs
    if old_source.has_named_configs and new_source.has_named_configs:
        for name in {**old_configs, **new_configs}:
            yield name if name in old_configs else "", name if name in new_configs else ""
    elif len(old_configs) == len(new_configs) == 1:
        yield next(iter(old_configs)), next(iter(new_configs))
    elif common_names := old_configs.keys() & new_configs.keys():
        yield from ((name, name) for name in common_names)
    else:
        source = old_source if old_source.has_named_configs else new_source
        raise KcurError(
            f"{source.name} has several configs, and the other source is a single list of tasks. "
            f"Choose one with --config: {', '.join(source.configs)}."
        )


def _get_jsonl_sha256(source: Source, config: str) -> str | None:
    return source.manifest.configs[config].jsonl_sha256 if source.manifest and config else None


def _compare_configs(
    old_tasks: Sequence[Task], new_tasks: Sequence[Task], *, only_in: str | None, bytes_differ: bool
) -> ConfigDiff:
    old_indices = _match_tasks(old_tasks, new_tasks)
    # Rows that the parse cache shares between the sources are identical objects.
    changes = [
        change
        for old_index, task in zip(old_indices, new_tasks, strict=True)
        if old_index is not None
        and old_tasks[old_index].row is not task.row
        and (change := _compare_tasks(old_tasks[old_index], task))
    ]
    matched_indices = [old_index for old_index in old_indices if old_index is not None]
    removed_indices = set(range(len(old_tasks))).difference(matched_indices)
    moved_indices = _find_moved_indices(matched_indices)
    return ConfigDiff(
        added=[task.id for index, task in zip(old_indices, new_tasks, strict=True) if index is None],
        removed=[old_tasks[index].id for index in sorted(removed_indices)],
        changed=changes,
        reordered=[
            task.id for index, task in zip(old_indices, new_tasks, strict=True) if index in moved_indices
        ],
        unchanged=len(matched_indices) - len(changes),
        only_in=only_in,
        bytes_differ=bytes_differ,
    )


def _match_tasks(old_tasks: Sequence[Task], new_tasks: Sequence[Task]) -> list[int | None]:
    """Return the index in `old_tasks` of each new task, or None for an added task."""
    if None in [task.row.get("_task_id") for task in (*old_tasks, *new_tasks)]:
        return _match_tasks_by_code(old_tasks, new_tasks)
    old_index_by_id = {task.id: index for index, task in enumerate(old_tasks)}
    return [old_index_by_id.get(task.id) for task in new_tasks]


def _match_tasks_by_code(old_tasks: Sequence[Task], new_tasks: Sequence[Task]) -> list[int | None]:
    """Match tasks that have no explicit ids.

    Row numbers cannot be used, because one inserted row shifts all later rows. Tasks are matched by code.
    A task with new code is matched to the unmatched old task that has the same predecessor, if there is one.
    """
    old_index_by_new_index: dict[int, int] = {}
    # Unlike a dict, an OrderedDict finds its first key in constant time after many deletions.
    unmatched_by_code: dict[str, OrderedDict[int, None]] = defaultdict(OrderedDict)
    for old_index, task in enumerate(old_tasks):
        unmatched_by_code[task.code][old_index] = None
    for new_index, task in enumerate(new_tasks):
        if available := unmatched_by_code.get(task.code):
            preferred = (old_index_by_new_index.get(new_index - 1, -1) + 1, new_index, next(iter(available)))
            old_index = next(index for index in preferred if index in available)
            old_index_by_new_index[new_index] = old_index
            del available[old_index]
    unmatched_indices = set(range(len(old_tasks))) - set(old_index_by_new_index.values())
    for new_index in range(len(new_tasks)):
        # If the predecessor is unmatched, this is -1, which is never a valid index.
        old_index = old_index_by_new_index.get(new_index - 1, -2) + 1 if new_index else 0
        if new_index not in old_index_by_new_index and old_index in unmatched_indices:
            unmatched_indices.remove(old_index)
            old_index_by_new_index[new_index] = old_index
    return list(map(old_index_by_new_index.get, range(len(new_tasks))))


def _compare_tasks(old_task: Task, new_task: Task) -> TaskChange | None:
    """Return the differences between two rows. A missing column equals null, as it does in Parquet."""
    old_row, new_row = old_task.row, new_task.row
    changed_columns = [
        column
        for column in {**old_row, **new_row}
        if column not in _DERIVED_COLUMNS and not _is_equal(old_row.get(column), new_row.get(column))
    ]
    if not changed_columns:
        return None
    old_lines, new_lines = old_task.code.split("\n"), new_task.code.split("\n")
    # A newline in an id would start a line of the diff.
    labels = [label.replace("\n", r"\n") for label in (f"a/{old_task.id}", f"b/{new_task.id}")]
    diff_lines = difflib.unified_diff(old_lines, new_lines, labels[0], labels[1], lineterm="")
    return TaskChange(new_task.id, changed_columns, "\n".join(diff_lines))


def _is_equal(old_value: Any, new_value: Any) -> bool:
    """Compare JSON values. Unlike in Python, `true` differs from `1`; `1.0` does not, as in Parquet."""
    if old_value != new_value:
        return False
    if isinstance(old_value, dict):
        return all(_is_equal(item, new_value[key]) for key, item in old_value.items())
    if isinstance(old_value, list):
        return all(map(_is_equal, old_value, new_value))
    return isinstance(old_value, bool) == isinstance(new_value, bool)


def _find_moved_indices(indices: list[int]) -> set[int]:
    """Return the distinct `indices` that are not part of a longest increasing subsequence."""
    if indices == sorted(indices):
        return set()
    # tails[n] is the smallest last element of an increasing subsequence of length n + 1.
    tails: list[int] = []
    predecessors: dict[int, int | None] = {}
    for index in indices:
        length = bisect_left(tails, index)
        predecessors[index] = tails[length - 1] if length else None
        tails[length : length + 1] = [index]
    current: int | None = tails[-1]
    while current is not None:
        current = predecessors.pop(current)
    return set(predecessors)
