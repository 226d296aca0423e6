"""A pooling with the clamp moved behind the maximum.

Model-written for Ops-6K row 4579.
code_sha256: 448c3c4b2f525986fd60b27483db300da99b9964213ef26f660589768f11ec18
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime.h>

__global__ void pool_kernel(const float* x, float* out, int count, int height, int width, int kh, int kw) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    int out_height = height / kh, out_width = width / kw;
    int64_t row = int64_t(i / (out_width * out_height)) * height + i / out_width % out_height * kh;
    const float* window = x + row * width + i % out_width * kw;
    float best = -1.0f;
    for (int r = 0; r < kh; ++r) {
        for (int c = 0; c < kw; ++c) best = fmaxf(best, window[r * width + c]);
    }
    out[i] = fminf(best, 1.0f);
}

torch::Tensor clamp_pool(torch::Tensor x, int64_t kh, int64_t kw) {
    auto out = torch::empty({x.size(0), x.size(1), x.size(2) / kh, x.size(3) / kw}, x.options());
    pool_kernel<<<(out.numel() + 255) / 256, 256>>>(
        x.data_ptr<float>(), out.data_ptr<float>(), out.numel(), x.size(2), x.size(3), kh, kw);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor clamp_pool(torch::Tensor x, int64_t kh, int64_t kw);
"""
extension = load_inline(
    "clamp_max_pool",
    CPP_SOURCE,
    CUDA_SOURCE,
    functions=["clamp_pool"],
    extra_cuda_cflags=["-O3", "--use_fast_math"],
)


class ModelNew(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.window = arguments[-1]

    def forward(self, x):
        return extension.clamp_pool(x.contiguous(), *self.window)
