"""The extension calls cuDNN through ATen, and adds both biases in place.

Model-written for Ops-6K row 3924.
code_sha256: e71d915380a69cc13c98861d5eb85b7053cf0acfe50c21d3ed3c76c530d311db
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda_runtime.h>

__global__ void bias_kernel(float* y, const float* first, const float* second, int channels, int plane) {
    float bias = first[blockIdx.x % channels] + second[blockIdx.x % channels];
    for (int i = threadIdx.x; i < plane; i += blockDim.x) y[int64_t(blockIdx.x) * plane + i] += bias;
}

torch::Tensor deconv(torch::Tensor x, std::vector<torch::Tensor> weights, std::vector<int64_t> steps) {
    auto y = at::conv_transpose2d(x, weights[0], {}, steps[0], steps[1], steps[2]).contiguous();
    bias_kernel<<<y.size(0) * y.size(1), 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        y.data_ptr<float>(), weights[1].data_ptr<float>(), weights[2].data_ptr<float>(), y.size(1),
        y.size(2) * y.size(3));
    return y;
}
"""
CPP_SOURCE = """
torch::Tensor deconv(torch::Tensor x, std::vector<torch::Tensor> weights, std::vector<int64_t> steps);
"""
extension = load_inline(
    "deconv_bias", CPP_SOURCE, CUDA_SOURCE, functions=["deconv"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, input_channels, output_channels, size, *arguments):
        super().__init__()
        *self.steps, bias_shape = arguments
        self.deconv = nn.ConvTranspose2d(input_channels, output_channels, size)
        self.extra_bias = nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        return extension.deconv(x, [self.deconv.weight, self.deconv.bias, self.extra_bias], self.steps)
