"""One pass of moments serves both outputs. The norm's module is renamed.

Model-written for Ops-6K row 1635.
code_sha256: aad0604bf7dfb99d3593a0031f19370985cadc95d86a4a44e013fbca1acf253e
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def moments_kernel(x_ptr, mean_ptr, variance_ptr, length, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * length + offsets, offsets < length, other=0.0)
    mean = tl.sum(x, 0) / length
    centered = tl.where(offsets < length, x - mean, 0.0)
    tl.store(mean_ptr + tl.program_id(0), mean)
    tl.store(variance_ptr + tl.program_id(0), tl.sum(centered * centered, 0) / length)


@triton.jit
def affine_kernel(x_ptr, scale_ptr, shift_ptr, out_ptr, count, length, channels, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channel = offsets // length % channels
    x = tl.load(x_ptr + offsets, offsets < count)
    tl.store(
        out_ptr + offsets, x * tl.load(scale_ptr + channel) + tl.load(shift_ptr + channel), offsets < count
    )


class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bn = nn.BatchNorm1d(channels)

    def forward(self, x):
        batch, channels, length = x.shape
        means, variances = x.new_empty(2, batch, channels)
        moments_kernel[(batch * channels,)](
            x, means, variances, length, triton.next_power_of_2(length), num_warps=16
        )
        deviations = (variances.mean(1) + means.var(1, correction=0)).sqrt()
        mean, variance = self.bn.running_mean, self.bn.running_var
        if self.training:
            mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
            self.bn.running_mean.lerp_(mean, self.bn.momentum)
            self.bn.running_var.lerp_(variance / (1 - 1 / (batch * length)), self.bn.momentum)
        scale = self.bn.weight * torch.rsqrt(variance + self.bn.eps)
        out = torch.empty_like(x)
        affine_kernel[(triton.cdiv(x.numel(), 4096),)](
            x, scale, self.bn.bias - mean * scale, out, x.numel(), length, channels, BLOCK=4096
        )
        return deviations, out
