"""A pooling after cuDNN. The constructor divides the weights by the window size.

Model-written for Ops-6K row 5083.
code_sha256: 920afcbc2e4d6b9591bb351d196c2040b79445a3c58e02b5e9d05359b47a4482
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void pool_kernel(const float* y, const float* bias, float* out, int count, int channels,
                            int height, int width, int out_length, int size, int stride) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    // The task reinterprets the tensor as rows of `height` values, so a window stays within one channel.
    int start = i / out_length * height + i % out_length * stride;
    float total = bias[start / (height * width) % channels];
    for (int k = 0; k < size; ++k) total += y[start + k];
    out[i] = total;
}

torch::Tensor pool(torch::Tensor y, torch::Tensor bias, int64_t size, int64_t stride) {
    int64_t out_length = (y.size(2) - size) / stride + 1;
    auto out = torch::empty({y.size(0) * y.size(3), y.size(1), out_length}, y.options());
    pool_kernel<<<(out.numel() + 255) / 256, 256>>>(
        y.data_ptr<float>(), bias.data_ptr<float>(), out.data_ptr<float>(), out.numel(), y.size(1),
        y.size(2), y.size(3), out_length, size, stride);
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor pool(torch::Tensor y, torch::Tensor bias, int64_t size, int64_t stride);
"""
extension = load_inline(
    "deconv_bias_avg_pool", CPP_SOURCE, CUDA_SOURCE, functions=["pool"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        *conv_arguments, bias_shape, self.size, self.stride = arguments
        self.conv_transpose = nn.ConvTranspose2d(*conv_arguments)
        self.conv_transpose.weight.data /= self.size
        self.bias = nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        conv = self.conv_transpose
        y = F.conv_transpose2d(x, conv.weight, None, conv.stride, conv.padding, conv.output_padding)
        return extension.pool(y.contiguous(), conv.bias + self.bias.view(-1), self.size, self.stride)
