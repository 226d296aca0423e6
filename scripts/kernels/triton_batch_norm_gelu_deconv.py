"""BatchNorm and GELU before cuDNN. The second bias is folded into the first.

Model-written for Ops-6K row 2136.
code_sha256: aa3c9f24175eead3a3817a17a804e85a1bbf6957ae6495addba086cb2c93cd26
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def moments_kernel(x_ptr, sums_ptr, volume, BLOCK: tl.constexpr):
    total, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, volume, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + tl.program_id(0) * volume + offsets, offsets < volume, other=0.0)
        total += x
        squares += x * x
    tl.store(sums_ptr + 2 * tl.program_id(0), tl.sum(total, 0))
    tl.store(sums_ptr + 2 * tl.program_id(0) + 1, tl.sum(squares, 0))


@triton.jit
def affine_gelu_kernel(x_ptr, scale_ptr, shift_ptr, out_ptr, count, volume, channels, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channel = offsets // volume % channels
    y = tl.load(x_ptr + offsets, offsets < count, other=0.0) * tl.load(scale_ptr + channel) + tl.load(
        shift_ptr + channel
    )
    tl.store(out_ptr + offsets, 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476)), offsets < count)


class ModelNew(nn.Module):
    def __init__(self, channels, *arguments):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels))
        self.beta = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.conv_transpose = nn.ConvTranspose3d(channels, *arguments[:-1])
        self.conv_transpose.bias.data += torch.randn(arguments[-1]).flatten()

    def forward(self, x):
        batch, channels, volume = len(x), x.size(1), x[0, 0].numel()
        mean, variance = self.running_mean, self.running_var
        if self.training:
            sums, count = x.new_empty(batch, channels, 2), batch * volume
            moments_kernel[(batch * channels,)](x, sums, volume, BLOCK=2048)
            mean, mean_square = (sums.sum(0) / count).unbind(1)
            variance = mean_square - mean * mean
            self.running_mean.lerp_(mean, 0.1)
            self.running_var.lerp_(variance * count / (count - 1), 0.1)
        scale = self.gamma * torch.rsqrt(variance + 1e-5)
        out = torch.empty_like(x)
        affine_gelu_kernel[(triton.cdiv(x.numel(), 4096),)](
            x, scale, self.beta - mean * scale, out, x.numel(), volume, channels, BLOCK=4096
        )
        return self.conv_transpose(out)
