"""Candidates for any task. Each one runs the task's model, and is new to every cache.

A Triton or CUDA candidate passes the model's float32 outputs through a kernel of its own. It therefore costs
what a real kernel costs to compile, check and time, and it is correct for any task.
"""

import random
import secrets
from typing import NamedTuple

WORKLOAD_NAMES = ("torch", "triton", "cuda")

_MODEL_TEMPLATE = """
class ModelNew(Model):
    def forward(self, *inputs):
        def copy_leaf(x):
            is_supported = x.dtype == torch.float32 and x.layout == torch.strided and x.numel()
            return copy_tensor(x.contiguous()) if is_supported and x.is_cuda == {is_cuda} else x

        return torch.utils._pytree.tree_map_only(torch.Tensor, copy_leaf, super().forward(*inputs))
"""

_TRITON_TEMPLATE = """
import triton, triton.language as tl

@triton.jit
def copy_{tag}(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, tl.load(x + offsets, offsets < n), offsets < n)

def copy_tensor(x):
    y = torch.empty_like(x)
    copy_{tag}[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
    return y
"""

_CUDA_TEMPLATE = """
from torch.utils.cpp_extension import load_inline

copy_tensor = load_inline("copy_{tag}", "torch::Tensor copy_tensor(torch::Tensor x);", cuda_sources='''
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>

__global__ void copy_kernel(const float* x, float* y, int64_t n) {{
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i];
    {kernel_error}
}}

torch::Tensor copy_tensor(torch::Tensor x) {{
    auto y = torch::empty_like(x);
    {host_error}
    auto stream = at::cuda::getCurrentCUDAStream();
    int64_t n = x.numel();
    copy_kernel<<<(n + 255) / 256, 256, 0, stream>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
    return y;
}}''', functions=["copy_tensor"], extra_cuda_cflags=["-O3"]).copy_tensor
"""

_CPP_TEMPLATE = """
from torch.utils.cpp_extension import load_inline

copy_tensor = load_inline("copy_{tag}", '''
void copy_values(const float* x, float* y, int64_t n) {{
    int64_t i = 0;
    for (; i < n; ++i) y[i] = x[i];
    {kernel_error}
}}

torch::Tensor copy_tensor(torch::Tensor x) {{
    auto y = torch::empty_like(x);
    {host_error}
    copy_values(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}}''', functions=["copy_tensor"]).copy_tensor
"""

# Errors that kcur reports after one attempt, and one that it confirms with torch's real headers.
_COMPILE_ERRORS = (
    {"kernel_error": "y[i] = no_such_intrinsic(x[i]);"},
    {"kernel_error": "y[i] = (x[i] + ;"},
    {"host_error": "float* pointer = y;"},
)


class Sample(NamedTuple):
    """A candidate, its task, and the outcome that it should get."""

    task_code: str
    candidate_code: str
    expected_outcome: str = "passed"


def make_candidate(task_code, workload, device, errors=None):
    """Return a candidate of `workload`. `errors` is one of `_COMPILE_ERRORS`, or None for a correct one."""
    tag = secrets.token_hex(4)
    if workload == "torch":
        return f"{task_code}\n\nclass ModelNew(Model):\n    pass  # {tag}\n"
    extension_template = _CUDA_TEMPLATE if device == "cuda" else _CPP_TEMPLATE
    template = _TRITON_TEMPLATE if workload == "triton" else extension_template
    kernel_code = template.format(tag=tag, **{"kernel_error": "", "host_error": "", **(errors or {})})
    return f"{task_code}\nimport torch\n{kernel_code}{_MODEL_TEMPLATE.format(is_cuda=device == 'cuda')}"


def make_samples(task_codes, workload, device, group_size, rng: random.Random):
    """Return `group_size` consecutive samples for each task. A third of the extensions do not compile."""
    samples = []
    for index, task_code in enumerate(code for code in task_codes for _ in range(group_size)):
        errors = rng.choice(_COMPILE_ERRORS) if workload == "cuda" and index % 3 == 2 else None
        candidate_code = make_candidate(task_code, workload, device, errors)
        samples.append(Sample(task_code, candidate_code, "compile-error" if errors else "passed"))
    return samples
