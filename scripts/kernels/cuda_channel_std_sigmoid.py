"""Moments with warp shuffles and float64 atomics.

Model-written for Ops-6K row 1616.
code_sha256: cc1cf8810e294d1308291e6c2d6d766c2d66d7b101625e86988e1b2323b3df4b
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void moments_kernel(const float* __restrict__ x, double* sums, int channels, int plane) {
    const float* values = x + int64_t(blockIdx.y) * plane;
    float total = 0.0f, squares = 0.0f;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < plane; i += gridDim.x * blockDim.x) {
        total += values[i];
        squares += values[i] * values[i];
    }
    for (int step = 16; step > 0; step /= 2) {
        total += __shfl_down_sync(0xffffffff, total, step);
        squares += __shfl_down_sync(0xffffffff, squares, step);
    }
    if (threadIdx.x % 32 == 0) {
        atomicAdd(sums + blockIdx.y % channels, double(total));
        atomicAdd(sums + channels + blockIdx.y % channels, double(squares));
    }
}

torch::Tensor compute_std(torch::Tensor x) {
    int channels = x.size(1), plane = x.size(2) * x.size(3);
    auto sums = torch::zeros({2, channels}, x.options().dtype(torch::kFloat64));
    dim3 grid((plane + 65535) / 65536, x.size(0) * channels);
    moments_kernel<<<grid, 256>>>(x.data_ptr<float>(), sums.data_ptr<double>(), channels, plane);
    auto moments = sums / (x.numel() / channels);
    return (moments[1] - moments[0] * moments[0]).clamp_min(0).sqrt().to(torch::kFloat32);
}
"""
CPP_SOURCE = """
torch::Tensor compute_std(torch::Tensor x);
"""
extension = load_inline(
    "channel_std_sigmoid", CPP_SOURCE, CUDA_SOURCE, functions=["compute_std"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.compute_std(x.contiguous()).sigmoid()
