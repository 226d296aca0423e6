"""Runs `examples/train_grpo.py` with TRL's real trainer, on a release from the fake Hub."""

import runpy

import pytest

from kernel_curriculum import add, build, publish
from kernel_curriculum.grading.prompts import EXAMPLE_REFERENCE
from tests.curate.samples import write_complete_card
from tests.support import REPOSITORY_ROOT, write_tasks

pytestmark = pytest.mark.trainers


@pytest.fixture
def run_example(tmp_path, hub, model_directory):
    programs = {f"task-{index}": f"{EXAMPLE_REFERENCE}# Task {index}\n" for index in range(4)}
    directory = tmp_path / "curriculum"
    add([write_tasks(tmp_path / "tasks.jsonl", programs)], folder=directory)
    write_complete_card(directory)
    commit = publish(build(directory).output, repo_id="ada/tasks").commit
    release_arguments = ["--repo-id", "ada/tasks", "--config", "tasks", "--revision", commit]
    run_arguments = ["--model", str(model_directory), "--output", str(tmp_path / "run"), "--steps", "2"]
    main = runpy.run_path(str(REPOSITORY_ROOT / "examples/train_grpo.py"))["main"]
    return lambda *arguments: main([*release_arguments, *run_arguments, *arguments])


def get_metric(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def test_example_trains_random_model_with_zero_rewards(run_example, tmp_path):
    trainer = run_example("--max-tokens", "16")
    assert get_metric(trainer, "rewards/kernel_reward/mean") == get_metric(trainer, "pass_rate") == [0, 0]
    assert (tmp_path / "run/model.safetensors").exists()


def test_example_reinforces_correct_kernel_with_scripted_completions(
    run_example, model_directory, replies_by_outcome, monkeypatch
):
    import torch
    from transformers import AutoTokenizer, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    replies = [reply + tokenizer.eos_token for reply in replies_by_outcome.values()]
    reply_ids = tokenizer(replies, padding=True, padding_side="right", return_tensors="pt").input_ids
    prompts = []

    def generate_scripted_replies(self, input_ids, **options):
        prompts.append(tokenizer.decode(input_ids[0]))
        return torch.cat([input_ids, reply_ids], dim=1)

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate_scripted_replies)

    trainer = run_example("--max-tokens", "2048")

    assert [f"# Task {index}\n" in prompt for index, prompt in enumerate(prompts)] == [True, True]
    assert get_metric(trainer, "pass_rate") == [0.25, 0.25]
    assert list(trainer._logs["extra"]["outcome"]) == list(replies_by_outcome)
    passed_advantage, *other_advantages = trainer._logs["advantages"]
    assert passed_advantage > 0 > max(other_advantages) == min(other_advantages)
    initial_model = LlamaForCausalLM.from_pretrained(model_directory)
    assert not torch.equal(trainer.model.lm_head.weight, initial_model.lm_head.weight)
