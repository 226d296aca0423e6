"""Pooling after cuDNN, with the bias and ReLU moved behind the maximum.

Model-written for Ops-6K row 70.
code_sha256: dddefe7ce3ba7fe2a751c204193b44314de1a522ea46b938391bb93caf2526fd
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def pool_kernel(
    y_ptr,
    bias_ptr,
    out_ptr,
    count,
    channels,
    height,
    width,
    out_height,
    out_width,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    plane = offsets // (out_height * out_width)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    for i in tl.static_range(SIZE):
        for j in tl.static_range(SIZE):
            row = offsets // out_width % out_height * STRIDE - PADDING + i
            column = offsets % out_width * STRIDE - PADDING + j
            mask = (offsets < count) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            best = tl.maximum(
                best, tl.load(y_ptr + (plane * height + row) * width + column, mask, other=float("-inf"))
            )
    tl.store(out_ptr + offsets, tl.maximum(best + tl.load(bias_ptr + plane % channels), 0.0), offsets < count)


class ModelNew(nn.Module):
    def __init__(self, input_channels, output_channels, *window):
        super().__init__()
        self.conv = nn.Conv2d(input_channels, output_channels, *window)
        self.window = window

    def forward(self, x):
        size, stride, padding = self.window
        y = F.conv2d(x, self.conv.weight, None, stride, padding).contiguous()
        out = y.new_empty(*y.shape[:2], *((side + 2 * padding - size) // stride + 1 for side in y.shape[2:]))
        pool_kernel[(triton.cdiv(out.numel(), 1024),)](
            y, self.conv.bias, out, out.numel(), *y.shape[1:], *out.shape[2:], *self.window, BLOCK=1024
        )
        return out
