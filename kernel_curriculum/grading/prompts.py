"""The text that a model reads: the prompt for a task, and the feedback on its candidate."""

import re
from typing import Literal, NamedTuple

from ..defaults import DEFAULT_GRADING_MODE
from ..errors import UsageError
from ..findings.records import MODES, Mode
from .results import Grade, Outcome

_MAX_FEEDBACK_KERNELS = 5
_MAX_KERNEL_NAME_LENGTH = 100


class Backend(NamedTuple):
    """How to write kernels for one backend. `example_candidate` solves `EXAMPLE_REFERENCE`."""

    description: str
    example_candidate: str


EXAMPLE_REFERENCE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return torch.relu(a + b)


def get_inputs():
    return [torch.randn(256, 1024), torch.randn(256, 1024)]


def get_init_inputs():
    return []
"""

_TRITON_EXAMPLE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def add_relu_kernel(a_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    total = tl.load(a_ptr + offsets, mask=mask) + tl.load(b_ptr + offsets, mask=mask)
    tl.store(out_ptr + offsets, tl.maximum(total, 0.0), mask=mask)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        out = torch.empty_like(a)
        add_relu_kernel[(triton.cdiv(a.numel(), 1024),)](a, b, out, a.numel(), BLOCK=1024)
        return out
"""

_EXTENSION_TEMPLATE = '''\
import torch
from torch.utils.cpp_extension import load_inline

source = """
{source}"""
extension = load_inline(
    "add_relu",
    {arguments},
    functions=["add_relu"],
)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return extension.add_relu(a.contiguous(), b.contiguous())
'''

_CUDA_EXAMPLE = _EXTENSION_TEMPLATE.format(
    source="""\
#include <ATen/cuda/CUDAContext.h>

__global__ void add_relu_kernel(const float* a, const float* b, float* out, int64_t n) {
    int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = fmaxf(a[i] + b[i], 0.0f);
}

torch::Tensor add_relu(torch::Tensor a, torch::Tensor b) {
    auto out = torch::empty_like(a);
    add_relu_kernel<<<(a.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), a.numel());
    return out;
}
""",
    arguments='cpp_sources="torch::Tensor add_relu(torch::Tensor a, torch::Tensor b);",\n'
    "    cuda_sources=source",
)

_CPP_EXAMPLE = _EXTENSION_TEMPLATE.format(
    source="""\
torch::Tensor add_relu(torch::Tensor a, torch::Tensor b) {
    auto out = torch::empty_like(a);
    const float *x = a.data_ptr<float>(), *y = b.data_ptr<float>();
    float* z = out.data_ptr<float>();
    for (int64_t i = 0, n = a.numel(); i < n; ++i) z[i] = std::max(x[i] + y[i], 0.0f);
    return out;
}
""",
    arguments='cpp_sources=source,\n    extra_cflags=["-O3"]',
)

BACKENDS = {
    "triton": Backend("Triton kernels for an NVIDIA GPU", _TRITON_EXAMPLE),
    "cuda": Backend("CUDA kernels for an NVIDIA GPU, compiled with `load_inline`", _CUDA_EXAMPLE),
    "cpp": Backend("C++ kernels for a CPU, compiled with `load_inline`. There is no GPU", _CPP_EXAMPLE),
}

_PROMPT_TEMPLATE = """\
Make a PyTorch model faster by replacing its operators with your own {backend}.

The grader enforces these rules:

- Define a class `ModelNew`, a `torch.nn.Module` with the same constructor and `forward` arguments as `Model`.
- Return plain tensors with the same structure, shapes and dtypes as `Model` returns. The values must match \
within a small tolerance, and indices must match exactly. Both models run in {mode} mode.
- Create the same parameters and buffers as `Model`, with the same names and in the same order, and use all \
of them. The grader also tests other weights and other input values, so do not omit an operation that has no \
effect on these.
- Compute the output in every call, because the inputs change. Modify an input only if `Model` does, and in \
the same way.
- The output must depend on a kernel that you wrote. You may keep library calls such as convolutions, but \
calling only PyTorch or `torch.compile` earns nothing.
- Finish all work before `forward` returns, or queue it on the current stream. Do not replace functions of \
PyTorch or Python, and do not use the network.

For example, this model:

{example_reference}

can be answered with:

{example_candidate}

Now optimize this model:

{reference}

Answer with one Python code block that contains the complete program, including its imports."""

_FEEDBACK_BY_OUTCOME: dict[Outcome, str] = {
    "passed": "The outputs are correct.",
    "compile-error": "The code did not compile.",
    "runtime-error": "The code failed while running.",
    "mismatch": "The result is incorrect.",
    "timeout": "The code exceeded the time limit.",
    "no-kernel": "The outputs are correct, but your own kernels must compute them.",
    "unjudgeable": "This task cannot be graded. That is not caused by your code.",
    "infra-error": "The grader failed. That is not caused by your code.",
}


def build_prompt(
    code: str, backend: Literal["triton", "cuda", "cpp"] = "triton", *, mode: Mode = DEFAULT_GRADING_MODE
) -> list[dict[str, str]]:
    """Return chat messages that ask for a kernel, with one example and the rules that the grader enforces.

    Args:
        code: The task's program, which defines `Model`.
        backend: The language of the kernels: "triton" or "cuda" for a GPU, or "cpp" for a CPU.
        mode: The grader's mode, "train" or "eval".

    Returns:
        A list with one user message, which has the keys `role` and `content`.

    Raises:
        UsageError: `backend` or `mode` is invalid.
    """
    if backend not in BACKENDS:
        raise UsageError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}.")
    if mode not in MODES:
        raise UsageError(f"mode must be {' or '.join(MODES)}, got {mode!r}.")
    content = _PROMPT_TEMPLATE.format(
        backend=BACKENDS[backend].description,
        mode=mode,
        example_reference=_format_code_block(EXAMPLE_REFERENCE, "python"),
        example_candidate=_format_code_block(BACKENDS[backend].example_candidate, "python"),
        reference=_format_code_block(code, "python"),
    )
    return [{"role": "user", "content": content}]


def format_feedback(grade: Grade) -> str:
    """Return a message that tells a model the result of its candidate, for its next turn.

    Args:
        grade: The result of `Grader.grade` or `RemoteGrader.grade`.

    Returns:
        The outcome and the error, and for correct outputs, the timing. It does not contain the seed.
    """
    paragraphs = [_FEEDBACK_BY_OUTCOME[grade.outcome]]
    if grade.error:
        paragraphs.append(_format_code_block(grade.error, "text"))
    if grade.cuda_us and grade.speedup:
        lines = [f"One call takes {grade.cuda_us:,.1f} µs, a speedup of {grade.speedup:.2f} over `Model`."]
        # The profiler slows kernels down, so their durations would contradict the time of a call.
        total_us = sum(kernel.cuda_us for kernel in grade.kernels) or 1
        lines += [
            f"- {kernel.name[:_MAX_KERNEL_NAME_LENGTH]} ({'yours' if kernel.own else 'library'}): "
            f"{kernel.cuda_us / total_us:.0%} of the time"
            for kernel in grade.kernels[:_MAX_FEEDBACK_KERNELS]
        ]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def _format_code_block(text: str, label: str) -> str:
    """Return a Markdown block whose fence is longer than any run of backticks in `text`."""
    fence = max(["``", *re.findall(r"`+", text)], key=len) + "`"
    return f"{fence}{label}\n{text.removesuffix(chr(10))}\n{fence}"
