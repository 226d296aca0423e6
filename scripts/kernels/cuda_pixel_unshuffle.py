"""A gather in a grid-stride loop.

Model-written for Ops-6K row 285.
code_sha256: ff93c7b86fc76f767437809b87b68e1a666b7f9928b46a78caf21badc9b8ba82
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda_runtime.h>

__global__ void unshuffle_kernel(const float* x, float* out, int count, int height, int width, int factor) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        int plane = i / (height * width);
        int block_row = plane / (factor * factor) * height + i / width % height;
        int row = block_row * factor + plane / factor % factor;
        out[i] = x[(row * width + i % width) * factor + plane % factor];
    }
}

torch::Tensor unshuffle(torch::Tensor x, int64_t factor) {
    int64_t height = x.size(2) / factor, width = x.size(3) / factor;
    auto out = torch::empty({x.size(0), x.size(1) * factor * factor, height, width}, x.options());
    int blocks = std::min<int64_t>((x.numel() + 255) / 256, 8192);
    unshuffle_kernel<<<blocks, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), out.data_ptr<float>(), x.numel(), height, width, factor);
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor unshuffle(torch::Tensor x, int64_t factor);
"""
extension = load_inline(
    "pixel_unshuffle", CPP_SOURCE, CUDA_SOURCE, functions=["unshuffle"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return extension.unshuffle(x.contiguous(), self.factor)
