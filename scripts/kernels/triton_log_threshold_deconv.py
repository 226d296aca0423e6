"""A logarithm and a comparison before cuDNN. The biases are summed in each call.

Model-written for Ops-6K row 5.
code_sha256: 0d9a2a080c5cc4eb4389b0005c0f9a8b8777b2be8e075eb530addcc19143f175
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def threshold_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < count, other=1.0)
    # The logarithm of a negative value is NaN, which compares as false.
    tl.store(out_ptr + offsets, tl.where((x >= 0.0) & (x < 3.1622776601683795), 1.0, 0.0), offsets < count)


class ModelNew(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.deconv = nn.ConvTranspose1d(*arguments[:-1])
        self.bias = nn.Parameter(torch.randn(arguments[-1]))

    def forward(self, x):
        flags, conv = torch.empty_like(x), self.deconv
        threshold_kernel[(triton.cdiv(x.numel(), 4096),)](x, flags, x.numel(), BLOCK=4096)
        bias = conv.bias + self.bias.view(-1)
        return F.conv_transpose1d(flags, conv.weight, bias, conv.stride, conv.padding, conv.output_padding)
