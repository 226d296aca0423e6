"""The sum of a linear layer, as a dot product with the gradient of that sum.

Model-written for Ops-6K row 5078.
code_sha256: fb5048a0ff14bd7cb8384adfb14450c52b8370548df5326d1259bb6d16b929e0
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda_runtime.h>

__global__ void dot_kernel(const float* x, const float* factors, double* out, int count, int period) {
    __shared__ double partial_sums[256];
    double total = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        float softplus = x[i] > 20.0f ? x[i] : log1pf(expf(x[i]));
        total += 1.0507009873554805f * softplus * factors[i % period];  // SELU is linear above 0.
    }
    partial_sums[threadIdx.x] = total;
    for (int step = 128; step > 0; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) partial_sums[threadIdx.x] += partial_sums[threadIdx.x + step];
    }
    if (threadIdx.x == 0) atomicAdd(out, partial_sums[0]);
}

torch::Tensor compute_dot(torch::Tensor x, torch::Tensor factors) {
    auto out = torch::zeros({}, x.options().dtype(torch::kFloat64));
    int blocks = std::min<int64_t>((x.numel() + 4095) / 4096, 2048);
    dot_kernel<<<blocks, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), factors.data_ptr<float>(), out.data_ptr<double>(), x.numel(), factors.numel());
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor compute_dot(torch::Tensor x, torch::Tensor factors);
"""
extension = load_inline(
    "softplus_deconv_sum", CPP_SOURCE, CUDA_SOURCE, functions=["compute_dot"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.conv_transpose = nn.ConvTranspose3d(*arguments[:-1])
        self.bias = nn.Parameter(torch.randn(arguments[-1]))

    def forward(self, x):
        conv = self.conv_transpose
        options = zip(
            x.shape[2:], conv.stride, conv.padding, conv.kernel_size, conv.output_padding, strict=True
        )
        shape = [
            (side - 1) * stride - 2 * padding + size + extra for side, stride, padding, size, extra in options
        ]
        ones = x.new_ones(1, 1, *shape, dtype=torch.float64)
        factors = F.conv3d(ones, conv.weight.double().sum(1, keepdim=True), None, conv.stride, conv.padding)
        bias_sum = (conv.bias.double().sum() + self.bias.double().sum()) * ones.numel() * len(x)
        return (extension.compute_dot(x.contiguous(), factors.float().contiguous()) + bias_sum).float()
