import pytest

from kernel_curriculum.grading.prompts import BACKENDS
from tests.fake_hub import hub  # noqa: F401

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A tiny language model with random weights, and a tokenizer with one token per byte."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokens = ["<eos>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    directory = tmp_path_factory.mktemp("model")
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    token_ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 1}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokens), max_position_embeddings=8192, **sizes, **token_ids)
    LlamaForCausalLM(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def replies_by_outcome():
    """Replies to `EXAMPLE_REFERENCE` on a CPU."""
    kernel_code = BACKENDS["cpp"].example_candidate
    call = "extension.add_relu(a.contiguous(), b.contiguous())"
    programs = {
        "passed": kernel_code,
        "mismatch": kernel_code.replace("b.contiguous()", "-b"),
        "no-kernel": kernel_code.replace(call, "torch.relu(a + b)"),
        "runtime-error": kernel_code.replace("a.contiguous()", "a.cuda()"),
    }
    return {outcome: f"<answer>```python\n{code}```</answer>" for outcome, code in programs.items()}
