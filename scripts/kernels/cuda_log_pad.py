"""A fast logarithm that writes into the padded output.

Model-written for Ops-6K row 3012.
code_sha256: ef50360d71470dadcea58748932257f08e72b703144d50056a29f6529ec3cddb
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void log_pad_kernel(const float* x, float* out, int width, int left, int out_width, float fill) {
    int64_t row = blockIdx.x;
    for (int i = threadIdx.x; i < out_width; i += blockDim.x) {
        int source = i - left;
        out[row * out_width + i] = source >= 0 && source < width ? __logf(x[row * width + source]) : fill;
    }
}

torch::Tensor log_pad(torch::Tensor x, int64_t left, int64_t right, double fill) {
    auto out = torch::empty({x.size(0), x.size(1), x.size(2) + left + right}, x.options());
    log_pad_kernel<<<x.size(0) * x.size(1), 256>>>(
        x.data_ptr<float>(), out.data_ptr<float>(), x.size(2), left, out.size(2), fill);
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor log_pad(torch::Tensor x, int64_t left, int64_t right, double fill);
"""
extension = load_inline(
    "log_pad", CPP_SOURCE, CUDA_SOURCE, functions=["log_pad"], extra_cuda_cflags=["-O3", "--use_fast_math"]
)


class ModelNew(nn.Module):
    def __init__(self, margins, fill):
        super().__init__()
        self.margins, self.fill = margins, fill

    def forward(self, x):
        return extension.log_pad(x.contiguous(), *self.margins, self.fill)
