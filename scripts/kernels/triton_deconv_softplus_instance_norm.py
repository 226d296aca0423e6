"""One program per plane after cuDNN. All weights are renamed.

Model-written for Ops-6K row 3915.
code_sha256: c5ce749d74f2875d455c1a4c85007ca7c7f11acde16c132590ce09bd2321aae6
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def normalize_kernel(y_ptr, conv_bias_ptr, shift_ptr, plane, channels, BLOCK: tl.constexpr):
    channel = tl.program_id(0) % channels
    pixels = tl.arange(0, BLOCK)
    mask = pixels < plane
    pointers = y_ptr + tl.program_id(0) * plane + pixels
    y = tl.load(pointers, mask, other=0.0) + tl.load(conv_bias_ptr + channel)
    y = tl.where(mask, tl.maximum(y, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(y))), 0.0)
    centered = tl.where(mask, y - tl.sum(y, 0) / plane, 0.0)
    scale = tl.rsqrt(tl.sum(centered * centered, 0) / plane + 1e-5)
    tl.store(pointers, centered * scale + tl.load(shift_ptr + channel), mask)


class ModelNew(nn.Module):
    def __init__(self, input_channels, output_channels, kernel_size, *arguments):
        super().__init__()
        *self.conv_options, shift_shape = arguments
        conv = nn.ConvTranspose2d(input_channels, output_channels, kernel_size)
        self.filters = nn.Parameter(conv.weight.detach().clone())
        self.conv_bias = nn.Parameter(conv.bias.detach().clone())
        self.shift = nn.Parameter(torch.randn(shift_shape).view(-1))

    def forward(self, x):
        y = F.conv_transpose2d(x, self.filters, None, *self.conv_options).contiguous()
        plane = y[0, 0].numel()
        normalize_kernel[(len(y) * y.size(1),)](
            y, self.conv_bias, self.shift, plane, y.size(1), triton.next_power_of_2(plane), num_warps=8
        )
        return y
