"""An activation before cuDNN, whose factor of 1/6 is folded into the renamed weight.

Model-written for Ops-6K row 1076.
code_sha256: 7324a07bd11424bea8e58b8088dd8d2cf262dbfe1abe8e12bf5ce66adc95ff3d
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void hardswish_kernel(const float* __restrict__ x, float* __restrict__ out, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = x[i] * fminf(fmaxf(x[i] + 3.0f, 0.0f), 6.0f);
}

torch::Tensor activate(torch::Tensor x) {
    auto out = torch::empty_like(x);
    hardswish_kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor activate(torch::Tensor x);
"""
extension = load_inline(
    "hardswish_deconv", CPP_SOURCE, CUDA_SOURCE, functions=["activate"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.deconv = nn.ConvTranspose1d(*arguments[:-1], bias=arguments[-1])
        with torch.no_grad():
            self.deconv.weight.div_(6)

    def forward(self, x):
        return self.deconv(extension.activate(x.contiguous()))
