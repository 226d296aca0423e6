"""The reward that verl, TRL and custom training loops share: from a model's reply to a score and feedback."""

import inspect
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct

from ..errors import UnavailableError, UsageError
from .grader import Grader
from .prompts import format_feedback
from .remote_grader import RemoteGrader
from .replies import extract_code
from .results import Grade, Outcome

# The timeout is short because a rollout that hangs delays the timing of all other rollouts.
_DEFAULT_TIMEOUT = 30.0
_MIN_BATCH_THREAD_COUNT = 64
# A candidate earns its whole score if it replaces this fraction of the reference's time.
_FULL_CREDIT_COVERAGE = 0.5
_MIN_COVERAGE_CREDIT = 0.1


class Rollout(NamedTuple):
    """A model's reply to a task.

    Attributes:
        reference_code: The task's program.
        reply: The model's whole reply.
        entry_point: The name of the reference's class.
    """

    reference_code: str
    reply: str
    entry_point: str = "Model"


class RolloutScore(Struct, frozen=True, kw_only=True):
    """The reward of one rollout.

    Attributes:
        score: The reward, from 0 to 1.
        passed: 1.0 if the rollout passed, and otherwise 0.0. It is a number so that trainers can average it.
        speedup: The speedup if the rollout passed, and otherwise 0.0.
        outcome: The grade's outcome.
        feedback: A message for the model's next turn.
    """

    score: float
    passed: float
    speedup: float
    outcome: Outcome
    feedback: str


class Reward:
    """Scores a model's replies. It is thread-safe. Call `close`, or use it in a `with` statement.

    A rollout that does not pass scores 0. A rollout that passes scores
    `credit * (1 - speed_weight + speed_weight * min(speedup / speedup_cap, 1))`.

    Args:
        url: The address of a `kcur serve` server. By default, the reward starts its own `Grader`.
        speed_weight: The part of the score that depends on the speedup.
        speedup_cap: The speedup that earns the maximum score.
        require_kernel: With "auto", a rollout needs a kernel of its own to pass, and `credit` is from 0.1 to
            1, depending on how much of the reference's time its kernels replace. Any other value is passed
            to the grader, and `credit` is 1.
        timeout: The time limit for one candidate, in seconds.
        **options: Other arguments of `Grader`, or of `RemoteGrader` if `url` is given.

    Raises:
        UsageError: An argument is invalid.
        UnavailableError: The grader cannot start, or the server is unreachable.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        speed_weight: float = 0.5,
        speedup_cap: float = 3.0,
        require_kernel: float | Literal["auto"] | None = "auto",
        timeout: float = _DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        if not 0 <= speed_weight <= 1:
            raise UsageError(f"speed_weight must be from 0 to 1, got {speed_weight}.")
        if not speedup_cap > 0:
            raise UsageError(f"speedup_cap must be above 0, got {speedup_cap}.")
        if isinstance(require_kernel, str) and require_kernel != "auto":
            raise UsageError(f'require_kernel must be "auto", a fraction or None, got {require_kernel!r}.')
        grader_class = Grader if url is None else RemoteGrader
        if unknown_names := sorted(options.keys() - inspect.signature(grader_class).parameters.keys()):
            remedy = "Check the spelling." if url is None else "With url, `kcur serve` configures the grader."
            raise UsageError(f"The reward has no option {unknown_names[0]!r}. {remedy}")
        self._speed_weight = speed_weight
        self._speedup_cap = speedup_cap
        self._scale_by_coverage = require_kernel == "auto"
        options |= {"require_kernel": 0.0 if self._scale_by_coverage else require_kernel, "timeout": timeout}
        self._grader = Grader(**options) if url is None else RemoteGrader(url, **options)

    def score_reply(self, reference_code: str, reply: str, entry_point: str = "Model") -> RolloutScore:
        """Extract the candidate from a reply, grade it, and return its score.

        Args:
            reference_code: The task's program.
            reply: The model's whole reply.
            entry_point: The name of the reference's class.

        Returns:
            The score and the feedback.

        Raises:
            UnavailableError: The environment failed in two consecutive gradings.
        """
        candidate_code = extract_code(reply, entry_point)
        grade = self._grader.grade(reference_code, candidate_code, entry_point=entry_point)
        if grade.outcome == "infra-error":
            grade = self._grader.grade(reference_code, candidate_code, entry_point=entry_point)
        if grade.outcome == "infra-error":
            # Any score would be a false training signal.
            raise UnavailableError(f"A rollout could not be graded: {grade.error}")
        return self.score_grade(grade)

    def score_rollouts(self, rollouts: Iterable[Rollout]) -> list[RolloutScore]:
        """Call `score_reply` concurrently, and return the scores in order.

        If a task is unjudgeable for one of its rollouts, it is for all of them, so that they rank equally.
        """
        rollouts = list(rollouts)
        with ThreadPoolExecutor(max(_MIN_BATCH_THREAD_COUNT, self._grader.capacity)) as executor:
            scores = list(executor.map(lambda rollout: self.score_reply(*rollout), rollouts))
        tasks = [(rollout.reference_code, rollout.entry_point) for rollout in rollouts]
        pairs = list(zip(tasks, scores, strict=True))
        unjudgeable_scores = {task: score for task, score in pairs if score.outcome == "unjudgeable"}
        return [unjudgeable_scores.get(task, score) for task, score in pairs]

    def score_grade(self, grade: Grade) -> RolloutScore:
        """Return the score and the feedback for a grade."""
        speedup = (grade.speedup or 0.0) if grade.passed else 0.0
        score = 0.0
        if grade.passed:
            score = 1 - self._speed_weight + self._speed_weight * min(speedup / self._speedup_cap, 1)
            if self._scale_by_coverage:
                score *= _compute_coverage_credit(grade.own_kernel_time_share or 0.0, speedup)
        return RolloutScore(
            score=score,
            passed=float(grade.passed),
            speedup=speedup,
            outcome=grade.outcome,
            feedback=format_feedback(grade),
        )

    def close(self) -> None:
        """Terminate the grader's workers."""
        self._grader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _compute_coverage_credit(custom_kernel_fraction: float, speedup: float) -> float:
    """Return the factor that keeps a trivial kernel next to library calls from scoring like a real one.

    Coverage is the fraction of the reference's time that the candidate no longer spends in library kernels.
    Unlike `custom_kernel_fraction`, it does not increase when the candidate's own kernels get slower.
    """
    coverage = 1 - (1 - custom_kernel_fraction) / speedup if speedup else 0.0
    progress = min(max(coverage / _FULL_CREDIT_COVERAGE, 0), 1)
    return _MIN_COVERAGE_CREDIT + (1 - _MIN_COVERAGE_CREDIT) * progress
