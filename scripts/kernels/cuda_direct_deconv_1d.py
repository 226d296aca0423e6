"""A direct transposed convolution, with hand-initialized weights and a folded bias.

Model-written for Ops-6K row 982.
code_sha256: 6b62153279465b029aec5fad56c22e7aab6ddae00ba9087f7717dedb014ac416
"""

import math

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda_runtime.h>

__global__ void deconv_kernel(const float* x, const float* weight, const float* bias, float* out,
                              int c_in, int length, int out_length, int size, int stride, int padding) {
    int position = blockIdx.x * blockDim.x + threadIdx.x, channel = blockIdx.y, sample = blockIdx.z;
    if (position >= out_length) return;
    float total = bias[channel];
    for (int tap = (position + padding) % stride; tap < size; tap += stride) {
        int source = (position + padding - tap) / stride;
        if (source < 0 || source >= length) continue;
        for (int c = 0; c < c_in; ++c) {
            total += x[(sample * c_in + c) * length + source] * weight[(channel * size + tap) * c_in + c];
        }
    }
    out[(int64_t(sample) * gridDim.y + channel) * out_length + position] = total;
}

torch::Tensor deconv(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, std::vector<int64_t> steps) {
    int stride = steps[0], padding = steps[1], size = weight.size(1);
    int out_length = (x.size(2) - 1) * stride - 2 * padding + size + steps[2];
    auto out = torch::empty({x.size(0), weight.size(0), out_length}, x.options());
    dim3 grid((out_length + 255) / 256, weight.size(0), x.size(0));
    deconv_kernel<<<grid, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), weight.data_ptr<float>(), bias.data_ptr<float>(), out.data_ptr<float>(),
        x.size(1), x.size(2), out_length, size, stride, padding);
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor deconv(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, std::vector<int64_t> steps);
"""
extension = load_inline(
    "direct_deconv_1d", CPP_SOURCE, CUDA_SOURCE, functions=["deconv"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, input_channels, output_channels, size, *arguments):
        super().__init__()
        *self.steps, bias_shape = arguments
        weight = nn.init.kaiming_uniform_(torch.empty(input_channels, output_channels, size), a=math.sqrt(5))
        bound = 1 / math.sqrt(output_channels * size)
        bias = torch.empty(output_channels).uniform_(-bound, bound)
        self.weight = nn.Parameter(weight.permute(1, 2, 0).contiguous())
        self.bias = nn.Parameter(bias.view(bias_shape) + torch.randn(bias_shape))

    def forward(self, x):
        return extension.deconv(x.contiguous(), self.weight, self.bias, self.steps)
