"""Warns about the tasks that cannot grade candidates, without repeating a warning for each candidate."""

import logging
import threading

from ..tasks.task import hash_code
from .results import Grade

_logger = logging.getLogger(__name__)


class UnjudgeableTaskLog:
    """Logs one warning for each unjudgeable task. It is thread-safe."""

    def __init__(self) -> None:
        self._code_hashes: set[str] = set()
        self._lock = threading.Lock()

    def record_grade(self, reference_code: str, grade: Grade) -> None:
        """Log a warning if `grade` is the task's first with the outcome `unjudgeable`."""
        if grade.outcome != "unjudgeable":
            return
        code_sha256 = hash_code(reference_code.encode(errors="replace").decode())
        with self._lock:
            if code_sha256 in self._code_hashes:
                return
            self._code_hashes.add(code_sha256)
        _logger.warning(
            "The task with code_sha256 %s is unjudgeable, so none of its candidates can pass: %r. "
            "Run `kcur verify` on your tasks, and repair or remove this one.",
            code_sha256,
            grade.error,
        )
