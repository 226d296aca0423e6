"""A vectorized fast exponential. The permutation is a view.

Model-written for Ops-6K row 2851.
code_sha256: b11391e17e9b55e7f97120afaa43cef3da1449b5d6970a097ef8a1fcfa40bf4e
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void exp_kernel(const float* __restrict__ x, float* __restrict__ out, int64_t count) {
    int64_t i = 4 * (int64_t(blockIdx.x) * blockDim.x + threadIdx.x);
    if (i + 4 <= count) {
        float4 v = *reinterpret_cast<const float4*>(x + i);
        *reinterpret_cast<float4*>(out + i) = make_float4(__expf(v.x), __expf(v.y), __expf(v.z), __expf(v.w));
    } else {
        for (; i < count; ++i) out[i] = __expf(x[i]);
    }
}

torch::Tensor compute_exp(torch::Tensor x) {
    auto out = torch::empty_like(x);
    exp_kernel<<<(x.numel() + 1023) / 1024, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor compute_exp(torch::Tensor x);
"""
extension = load_inline(
    "exp_channels_last",
    CPP_SOURCE,
    CUDA_SOURCE,
    functions=["compute_exp"],
    extra_cuda_cflags=["-O3", "--use_fast_math"],
)


class ModelNew(nn.Module):
    def __init__(self, *_):
        super().__init__()

    def forward(self, x):
        return extension.compute_exp(x.contiguous()).permute(0, 2, 3, 1)
