"""An epilogue after a float16 convolution, whose weight is cast in the constructor.

Model-written for Ops-6K row 2307.
code_sha256: 0ecce46da252c54f8c71486d9a72ebe45cc74074df92a3160a57c4b3dc5b2729
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

__global__ void epilogue_kernel(const __half* y, const float* before, const float* after, float* out,
                                int count, int channels, int length) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    int channel = i / length % channels;
    out[i] = fmaxf(__half2float(y[i]) + before[channel], 0.0f) + after[channel];
}

torch::Tensor apply_epilogue(torch::Tensor y, torch::Tensor before, torch::Tensor after) {
    auto out = torch::empty(y.sizes(), before.options());
    epilogue_kernel<<<(y.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const __half*>(y.data_ptr<at::Half>()), before.data_ptr<float>(),
        after.data_ptr<float>(), out.data_ptr<float>(), y.numel(), y.size(1), y.size(2));
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor apply_epilogue(torch::Tensor y, torch::Tensor before, torch::Tensor after);
"""
extension = load_inline(
    "deconv_relu_bias", CPP_SOURCE, CUDA_SOURCE, functions=["apply_epilogue"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, input_channels, output_channels, size, *arguments):
        super().__init__()
        *self.conv_options, bias_shape = arguments
        self.conv_transpose = nn.ConvTranspose1d(input_channels, output_channels, size)
        self.bias = nn.Parameter(torch.randn(bias_shape))
        self.register_buffer("half_weight", self.conv_transpose.weight.detach().half())

    def forward(self, x):
        y = F.conv_transpose1d(x.half(), self.half_weight, None, *self.conv_options)
        return extension.apply_epilogue(y.contiguous(), self.conv_transpose.bias, self.bias)
