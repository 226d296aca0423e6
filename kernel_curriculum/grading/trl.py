"""A reward function for TRL's `GRPOTrainer`. This module does not import TRL."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ..errors import UsageError
from .replies import get_reply_text
from .reward import Reward, Rollout


class RewardFunction(Reward):
    """A `Reward` that `GRPOTrainer` can call."""

    __name__ = "kernel_reward"
    """The name under which TRL logs the reward."""

    def __call__(
        self, completions: Sequence[str | Sequence[Mapping[str, Any]]], **columns: Any
    ) -> list[float]:
        """Score a batch of completions concurrently.

        Args:
            completions: Each reply, as text or as chat messages.
            **columns: The dataset's columns, with one value for each completion, and TRL's other arguments.
                `code` is the reference program. The optional `entry_point` is the name of its class.

        Returns:
            The score of each completion.

        Raises:
            UsageError: The column `code` is missing.
            UnavailableError: The environment failed twice for one completion.
        """
        if "code" not in columns:
            raise UsageError(
                "The reward needs each task's program in the dataset's column `code`. Add that column, and "
                "leave remove_unused_columns=False in GRPOConfig."
            )
        entry_points = columns.get("entry_point", [None] * len(completions))
        rows = zip(columns["code"], completions, entry_points, strict=True)
        scores = self.score_rollouts(
            Rollout(code, get_reply_text(completion), entry_point or "Model")
            for code, completion, entry_point in rows
        )
        if log_extra := columns.get("log_extra"):
            log_extra("outcome", [score.outcome for score in scores])
            log_extra("feedback", [score.feedback for score in scores])
        if log_metric := columns.get("log_metric"):
            log_metric("pass_rate", fmean(score.passed for score in scores))
        return [score.score for score in scores]


def create_reward_function(**options: Any) -> RewardFunction:
    """Return a function for the `reward_funcs` of `GRPOTrainer`, which reads the dataset's column `code`.

    Args:
        **options: Arguments of `Reward`, such as `url`, `device` and `speed_weight`.

    Returns:
        The reward function. Its `close` method terminates the grader's workers.

    Raises:
        UsageError: An option is invalid.
        UnavailableError: The grader cannot start, or the server is unreachable.
    """
    return RewardFunction(**options)
