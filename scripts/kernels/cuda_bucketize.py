"""Torch's binary search, on renamed and unsorted edges. The unused one-hot is omitted.

Model-written for Ops-6K row 26.
code_sha256: 72ad6cff4a7a9df67117eeedf39dc14187b37ebe032f5df0d6638b9d8a002b54
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void search_kernel(const float* x, const float* edges, int64_t* out, int count, int edge_count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float value = x[i];
    int low = 0, high = edge_count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (__ldg(edges + middle) >= value) high = middle;
        else low = middle + 1;
    }
    out[i] = low;
}

torch::Tensor find_buckets(torch::Tensor x, torch::Tensor edges) {
    auto out = torch::empty(x.sizes(), x.options().dtype(torch::kInt64));
    search_kernel<<<(x.numel() + 255) / 256, 256>>>(
        x.data_ptr<float>(), edges.data_ptr<float>(), out.data_ptr<int64_t>(), x.numel(), edges.numel());
    return out;
}
"""
CPP_SOURCE = """
torch::Tensor find_buckets(torch::Tensor x, torch::Tensor edges);
"""
extension = load_inline(
    "bucketize", CPP_SOURCE, CUDA_SOURCE, functions=["find_buckets"], extra_cuda_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, _, edge_shape):
        super().__init__()
        self.register_buffer("edges", torch.randn(edge_shape))

    def forward(self, _, x):
        return extension.find_buckets(x.contiguous(), self.edges)
