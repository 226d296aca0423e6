"""Train a small model with TRL's GRPOTrainer on a CPU, with kcur's grader as the reward.

    pip install ".[verify]" trl
    python examples/train_grpo.py --repo-id OWNER/NAME --config level2 --revision COMMIT

Without --repo-id, it trains on a config of the starter curriculum in this repository. The default model is
too small to write a correct kernel, so expect rewards of 0: the example shows the setup, not learning.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kernel_curriculum import build_prompt, load
from kernel_curriculum.grading.trl import create_reward_function

STARTER_DIRECTORY = Path(__file__).parent.parent / "original"


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repo-id", help="The Hub dataset that contains the release.")
    parser.add_argument("--revision", help="The full commit id that `kcur publish` printed.")
    parser.add_argument("--config", default="starter_l2", help="The config to train on.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hub id or a path.")
    parser.add_argument("--url", help="The address of `kcur serve`. By default, grade on this machine's CPU.")
    parser.add_argument("--backend", default="cpp", help="cpp, or triton or cuda if the server has a GPU.")
    parser.add_argument("--steps", type=int, default=3, help="The number of optimizer steps.")
    parser.add_argument("--generations", type=int, default=4, help="The number of rollouts per task.")
    parser.add_argument("--max-tokens", type=int, default=128, help="The maximum length of a reply.")
    parser.add_argument("--output", default="grpo-run", help="The directory for the trained model.")
    arguments = parser.parse_args(argv)
    if bool(arguments.repo_id) != bool(arguments.revision):
        parser.error("pass --repo-id and --revision together")
    return arguments


def load_tasks(arguments):
    if arguments.repo_id is None:
        return Dataset.from_json(str(STARTER_DIRECTORY / f"{arguments.config}.jsonl"), keep_in_memory=True)
    return load(arguments.repo_id, arguments.config, revision=arguments.revision)


def main(argv=None):
    arguments = parse_arguments(argv)
    dataset = load_tasks(arguments).map(
        lambda task: {"prompt": build_prompt(task["code"], arguments.backend)}
    )
    config = GRPOConfig(
        output_dir=arguments.output,
        use_cpu=True,
        bf16=False,
        max_steps=arguments.steps,
        num_generations=arguments.generations,
        per_device_train_batch_size=arguments.generations,
        max_completion_length=arguments.max_tokens,
        shuffle_dataset=False,  # Keep the curriculum's order.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    grader_options = {"url": arguments.url} if arguments.url else {"device": "cpu"}
    with create_reward_function(**grader_options) as reward_function:
        trainer = GRPOTrainer(arguments.model, reward_function, config, train_dataset=dataset)
        trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
