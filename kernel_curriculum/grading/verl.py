"""A reward function for verl: `reward.custom_reward_function.path=pkg://kernel_curriculum.grading.verl`."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

# These imports are absolute because verl can also load this file by its path, outside the package.
from kernel_curriculum.grading.reward import Reward, Rollout

# verl passes these when a reward model is enabled.
_IGNORED_OPTIONS = ("reward_router_address", "reward_model_tokenizer")

_rewards_by_options: dict[str, Reward] = {}
_rewards_lock = threading.Lock()


def compute_score(
    data_source: object, solution_str: str, ground_truth: str, extra_info: object = None, **options: Any
) -> dict[str, Any]:
    """Score one rollout against a reference program.

    Args:
        data_source: Passed by verl, and ignored.
        solution_str: The model's reply.
        ground_truth: The code of the reference program.
        extra_info: The row's `extra_info`. Its `entry_point` names the reference's class.
        **options: Arguments of `Reward`, from verl's `reward_kwargs`.

    Returns:
        A dict with the fields of `RolloutScore`: `score`, `passed`, `speedup`, `outcome` and `feedback`.

    Raises:
        UsageError: An option is invalid.
        UnavailableError: The grader cannot start, or the environment failed in two consecutive gradings.
    """
    return asdict(_get_reward(options).score_reply(*_create_rollout(solution_str, ground_truth, extra_info)))


def compute_score_batch(
    data_sources: Sequence[object],
    solution_strs: Sequence[str],
    ground_truths: Sequence[str],
    extra_infos: Sequence[object] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Score rollouts concurrently, for the `batch` reward manager of older versions of verl.

    Args:
        data_sources: Passed by verl, and ignored.
        solution_strs: The model's replies.
        ground_truths: The code of each reply's reference program.
        extra_infos: Each row's `extra_info`.
        **options: Arguments of `Reward`.

    Returns:
        The result of `compute_score` for each rollout, in order.

    Raises:
        UsageError: An option is invalid.
        UnavailableError: The grader cannot start, or the environment failed twice for one rollout.
    """
    extra_infos = [None] * len(solution_strs) if extra_infos is None else extra_infos
    rollouts = [_create_rollout(*row) for row in zip(solution_strs, ground_truths, extra_infos, strict=True)]
    return [asdict(score) for score in _get_reward(options).score_rollouts(rollouts)]


def _create_rollout(reply: str, reference_code: str, extra_info: object) -> Rollout:
    fields = extra_info if isinstance(extra_info, Mapping) else {}
    return Rollout(reference_code, reply, fields.get("entry_point") or "Model")


def _get_reward(options: dict[str, Any]) -> Reward:
    """Return this process's reward for `options`, and create it on first use."""
    options = {name: options[name] for name in sorted(options) if name not in _IGNORED_OPTIONS}
    with _rewards_lock:
        if repr(options) not in _rewards_by_options:
            _rewards_by_options[repr(options)] = Reward(**options)
        return _rewards_by_options[repr(options)]
