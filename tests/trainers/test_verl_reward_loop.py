"""Composes verl's Hydra config from the manual's arguments, and scores rollouts in verl's reward worker."""

import asyncio
import re
import shlex

import numpy as np
import pytest

from kernel_curriculum.grading import verl as reward_module
from kernel_curriculum.grading.prompts import EXAMPLE_REFERENCE
from tests.docs.page_runner import DOCS_DIRECTORY
from tests.serving.servers import TOKEN, run_server_process

pytestmark = pytest.mark.trainers

DOCUMENTED_URL = "http://grader:10907"
OPTION_PREFIX = "+reward.custom_reward_function.reward_kwargs"


def compose_config(*overrides):
    from hydra import compose, initialize_config_module

    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))


def read_documented_arguments():
    """Return the arguments of each `text` block in the manual's section on verl."""
    section = (DOCS_DIRECTORY / "training.md").read_text().partition("\n## verl")[2].partition("\n## ")[0]
    return [shlex.split(block) for block in re.findall(r"```text\n(.*?)```", section, re.DOTALL)]


def score_in_reward_worker(config, replies, reference_code, entry_point):
    from verl import DataProto
    from verl.experimental.reward_loop import RewardLoopWorker

    async def score_replies():
        worker = RewardLoopWorker(config)
        tokens = worker.input_tokenizer(replies, padding=True, padding_side="right", return_tensors="pt")
        row = {
            "data_source": "kernel-tasks",
            "reward_model": {"style": "rule", "ground_truth": reference_code},
            "extra_info": {"entry_point": entry_point},
        }
        batch = DataProto.from_dict(
            {"responses": tokens.input_ids, "attention_mask": tokens.attention_mask},
            {name: np.array([value] * len(replies), dtype=object) for name, value in row.items()},
        )
        return await worker.compute_score_batch(batch)

    return asyncio.run(score_replies())


def assert_expected_results(results, replies_by_outcome):
    from verl.trainer.ppo.metric_utils import process_validation_metrics

    columns = {
        name: [row["reward_extra_info"][name] for row in results] for name in results[0]["reward_extra_info"]
    }
    assert columns["outcome"] == list(replies_by_outcome)
    assert [result["reward_score"] > 0 for result in results] == [True, False, False, False]
    metrics = process_validation_metrics(["kernel-tasks"] * 4, ["task"] * 4, columns)
    assert metrics["kernel-tasks"]["passed"]["mean@4"] == 0.25


@pytest.mark.parametrize("module_path", ["pkg://kernel_curriculum.grading.verl", reward_module.__file__])
def test_reward_worker_scores_on_server_with_documented_arguments(
    model_directory, replies_by_outcome, monkeypatch, module_path
):
    monkeypatch.setenv("KCUR_TOKEN", TOKEN)
    arguments = read_documented_arguments()[0]
    assert f"{OPTION_PREFIX}.url={DOCUMENTED_URL}" in arguments
    with run_server_process("cpu") as process:
        url = "http://" + process.url.rpartition("@")[2]
        arguments = [argument.replace(DOCUMENTED_URL, url) for argument in arguments]
        arguments = [re.sub("pkg://.*", module_path, argument) for argument in arguments]
        config = compose_config(*arguments, f"actor_rollout_ref.model.path={model_directory}")
        replies = [reply.replace("ModelNew", "AddReluNew") for reply in replies_by_outcome.values()]
        reference_code = EXAMPLE_REFERENCE.replace("class Model", "class AddRelu")
        results = score_in_reward_worker(config, replies, reference_code, "AddRelu")
    assert config.data.shuffle is False
    assert_expected_results(results, replies_by_outcome)


def test_reward_worker_scores_locally_with_documented_arguments(model_directory, replies_by_outcome):
    server_arguments, local_arguments = read_documented_arguments()
    arguments = [argument for argument in server_arguments if ".url=" not in argument] + local_arguments
    model_argument = f"actor_rollout_ref.model.path={model_directory}"
    config = compose_config(*arguments, model_argument, f"{OPTION_PREFIX}.device=cpu")

    results = score_in_reward_worker(config, list(replies_by_outcome.values()), EXAMPLE_REFERENCE, "Model")

    assert (config.reward.num_workers, config.reward.custom_reward_function.reward_kwargs.gpus) == (1, "6,7")
    assert_expected_results(results, replies_by_outcome)
