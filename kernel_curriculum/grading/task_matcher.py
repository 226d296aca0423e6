"""Finds the task of each candidate, by its `task_id` or by its KernelBench level and problem number."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import KcurError, Problem, UsageError
from ..sources.reader import create_unknown_task_error
from ..sources.source import Source
from ..tasks.task import Task
from ..utils.text_format import format_count
from .candidate_reader import Candidate

_KERNELBENCH_PATH_PATTERN = re.compile(r"(?:^|/)level_?(\d+)/(\d+)_[^/]*$")
_MAX_DISPLAYED_PROBLEMS = 20

_TaskKey = str | tuple[int, int]


@dataclass(eq=False)
class GradingTask:
    """A distinct task of the source.

    Attributes:
        id: The task's id, or `CONFIG/ID` if another config has a different task with that id.
        level: The KernelBench level, such as "level1", or else the level of the task's `ops`, such as "L2".
    """

    id: str
    code: str
    code_sha256: str
    level: str | None


class TaskMatcher:
    """An index of a source's tasks. A task that several configs contain is one task.

    Attributes:
        tasks: The distinct tasks in the order of the source.
    """

    def __init__(self, source: Source) -> None:
        program_counts = Counter(task_id for task_id, _ in {(task.id, task.code) for task in source.tasks})
        tasks_by_identity: dict[tuple[str, str], GradingTask] = {}
        self._tasks_by_key: dict[_TaskKey, set[GradingTask]] = defaultdict(set)
        for config_name, config_tasks in source.configs.items():
            for task in config_tasks:
                qualified_id = f"{config_name}/{task.id}"
                problem = _get_kernelbench_problem(task, source)
                grading_task = GradingTask(
                    id=task.id if program_counts[task.id] == 1 else qualified_id,
                    code=task.code,
                    code_sha256=task.code_sha256,
                    level=f"level{problem[0]}" if problem else task.level,
                )
                grading_task = tasks_by_identity.setdefault((task.id, task.code), grading_task)
                keys: list[_TaskKey | None] = [task.id, qualified_id, problem]
                for key in filter(None, keys):
                    self._tasks_by_key[key].add(grading_task)
        self.tasks = list(tasks_by_identity.values())
        self._has_kernelbench_tasks = any(isinstance(key, tuple) for key in self._tasks_by_key)

    def select_task(self, task_id: str | None) -> GradingTask | None:
        """Return the task with `task_id`. For None, return the source's task if it has only one.

        Raises:
            UsageError: Several tasks have the id.
            KcurError: No task has the id.
        """
        if task_id is None:
            return self.tasks[0] if len(self.tasks) == 1 else None
        matching_tasks = self._tasks_by_key.get(task_id)
        if not matching_tasks:
            raise create_unknown_task_error(task_id, example_task_id=self.tasks[0].id)
        if len(matching_tasks) > 1:
            raise UsageError(
                f"The task {task_id} has different code in several configs. Select one with --config."
            )
        return next(iter(matching_tasks))

    def match_candidates(
        self, candidates: Sequence[Candidate], default_task: GradingTask | None
    ) -> list[GradingTask]:
        """Return the task of each candidate. A candidate that names no task gets `default_task`.

        Raises:
            UsageError: A candidate names no task, and `default_task` is None.
            KcurError: A candidate names a task that is unknown or ambiguous.
        """
        # The kernels for one KernelBench problem can be graded against a copy of it that has no number.
        use_problem_numbers = (
            self._has_kernelbench_tasks
            or default_task is None
            or len({candidate.kernelbench_problem for candidate in candidates} - {None}) > 1
        )
        tasks: list[GradingTask] = []
        problems = []
        for candidate in candidates:
            problem_key = candidate.kernelbench_problem if use_problem_numbers else None
            key = problem_key or candidate.task_id
            if key is None:
                tasks.append(default_task or self._reject_missing_id(candidate))
            elif len(matching_tasks := self._tasks_by_key.get(key, set())) == 1:
                tasks += matching_tasks
            else:
                message, remedy = self._describe_mismatch(key, matching_tasks)
                problems.append(Problem("unknown-task", message, remedy, candidate.file, candidate.line))
        if problems:
            raise KcurError(
                f"Cannot find the task of {format_count(len(problems), 'sample')}. Nothing was graded.",
                problems[:_MAX_DISPLAYED_PROBLEMS],
            )
        return tasks

    def _reject_missing_id(self, candidate: Candidate) -> GradingTask:
        location = f"{candidate.file}:{candidate.line}" if candidate.line else candidate.name
        raise UsageError(
            f"The source contains {len(self.tasks):,} tasks, and {location} has no `task_id`. "
            f"Add that field to each sample, or select a task, as in --task {self.tasks[0].id}."
        )

    def _describe_mismatch(self, key: _TaskKey, matching_tasks: set[GradingTask]) -> tuple[str, str]:
        """Return the message and the remedy for a key that matches no task, or several."""
        description = f"the id {key!r}" if isinstance(key, str) else f"level {key[0]} and problem {key[1]}"
        if matching_tasks:
            task_ids = " or ".join(sorted(task.id for task in matching_tasks))
            return (
                f"several different tasks have {description}",
                f"Select a config with --config, or use the id {task_ids}.",
            )
        remedy = (
            f"Check the source and --config. An example of an id in this source is {self.tasks[0].id!r}."
            if isinstance(key, str)
            else "Pass KernelBench's directory of levels, or a table with the columns level and problem_id."
        )
        return f"no task has {description}", remedy


def _get_kernelbench_problem(task: Task, source: Source) -> tuple[int, int] | None:
    """Return the level and the problem number from a task's columns, its file's path, or its id."""
    level, problem_id = str(task.row.get("level")), str(task.row.get("problem_id"))
    if level.isdecimal() and problem_id.isdecimal():
        return int(level), int(problem_id)
    path = source.files.get(f"{task.id}.py")
    match = _KERNELBENCH_PATH_PATTERN.search(path.absolute().as_posix() if path else task.id)
    return (int(match[1]), int(match[2])) if match else None
