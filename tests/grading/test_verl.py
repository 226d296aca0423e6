import importlib.util
import textwrap

from kernel_curriculum.grading import verl
from kernel_curriculum.grading.prompts import BACKENDS, EXAMPLE_REFERENCE
from tests.serving.servers import encode_grade, make_correct_grade, run_scripted_server
from tests.support import make_program


def make_reply(code):
    reasoning = "<think>\n```python\nclass ModelNew: draft\n```\n</think>"
    code_block = textwrap.indent(f"```python\n{code}```", "   ")
    return f"{reasoning}\n```cpp\nint x;\n```\n1. The kernel:\n\n{code_block}"


def replace_forward(candidate_code, body):
    return f"{candidate_code}\n    def forward(self, a, b):\n        {body}\n"


def test_compute_score_batch_scores_only_correct_custom_kernels(device, caplog):
    kernel_code = BACKENDS["triton" if device == "cuda" else "cpp"].example_candidate
    kernel_code += "\n    launch = forward\n"
    convolution = "torch.nn.functional.conv2d(a, b, padding=3)"
    convolution_task = make_program(
        f"a, b = x, rest[0]\nreturn torch.relu({convolution} + a)",
        inputs="[torch.randn(2, 16, 32, 32), torch.randn(16, 16, 7, 7) / 28]",
    )
    renamed_task = EXAMPLE_REFERENCE.replace("class Model", "class Net")
    zero_task = make_program("return x * 0")
    cases = [
        (renamed_task, kernel_code.replace("ModelNew", "NetNew"), "passed"),
        (convolution_task, replace_forward(kernel_code, f"return self.launch({convolution}, a)"), "passed"),
        (
            convolution_task,
            replace_forward(kernel_code, f"return self.launch({convolution}, -a)"),
            "mismatch",
        ),
        (EXAMPLE_REFERENCE, replace_forward(kernel_code, "return (a + b).relu()"), "no-kernel"),
        (
            EXAMPLE_REFERENCE,
            replace_forward(kernel_code, "self.launch(a, b); return (a + b).relu()"),
            "no-kernel",
        ),
        (EXAMPLE_REFERENCE, replace_forward(kernel_code, "return a.cuda() @ b"), "runtime-error"),
        (EXAMPLE_REFERENCE, "print('no class')\n", "compile-error"),
        (EXAMPLE_REFERENCE, "class ModelNew: '\ud800'\n", "compile-error"),
        (zero_task, zero_task.replace("class Model", "class ModelNew"), "unjudgeable"),
        (zero_task, "print('no class')\n", "unjudgeable"),
    ]
    references, candidates, expected_outcomes = zip(*cases, strict=True)
    extra_infos = [{"entry_point": "Net" if code is renamed_task else None} for code in references]

    results = verl.compute_score_batch(
        ["kcur"] * len(cases), list(map(make_reply, candidates)), references, extra_infos, device=device
    )

    assert [result["outcome"] for result in results] == list(expected_outcomes), results
    assert [result["score"] > 0 for result in results] == [
        outcome == "passed" for outcome in expected_outcomes
    ]
    assert "defines no ModelNew" in results[6]["feedback"]
    assert caplog.text.count("is unjudgeable") == 1


def test_compute_score_works_when_module_is_loaded_by_path():
    spec = importlib.util.spec_from_file_location("custom_module", verl.__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with run_scripted_server() as server:
        result = module.compute_score(
            data_source="kcur",
            solution_str=encode_grade(make_correct_grade()),
            ground_truth="reference",
            extra_info={"entry_point": "Net"},
            reward_router_address=None,
            reward_model_tokenizer=object(),
            url=server.url,
        )
    assert result.items() >= {"score": 0.75, "passed": 1.0, "speedup": 1.5, "outcome": "passed"}.items()
    assert (server.requests[0].entry_point, server.requests[0].timeout) == ("Net", 30)
