"""One block per row, with a dispatch on the dtype.

Model-written for Ops-6K row 523.
code_sha256: 86dbcc14513d7f467d2d6a31f027447de02bd403340ff8eb8d50fd0d87d55fc8
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda_runtime.h>

template <typename T>
__global__ void flip_kernel(const T* __restrict__ x, T* __restrict__ out, int height, int width) {
    int64_t row = blockIdx.x;
    int64_t source = row / height * height + height - 1 - row % height;
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[row * width + i] = x[source * width + i];
}

torch::Tensor flip_rows(torch::Tensor x) {
    TORCH_CHECK(x.dim() == 4 && x.is_contiguous(), "x must be contiguous and have 4 dimensions");
    auto out = torch::empty_like(x);
    auto stream = at::cuda::getCurrentCUDAStream();
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "flip_rows", [&] {
        flip_kernel<scalar_t><<<x.numel() / x.size(3), 256, 0, stream>>>(
            x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), x.size(2), x.size(3));
    });
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor flip_rows(torch::Tensor x);
"""
extension = load_inline(
    "flip_rows", CPP_SOURCE, CUDA_SOURCE, functions=["flip_rows"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, dims):
        super().__init__()
        assert tuple(dims) == (2,)

    def forward(self, x):
        return extension.flip_rows(x)
