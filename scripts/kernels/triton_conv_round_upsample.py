"""Rounding fused into a bilinear upsampling after cuDNN.

Model-written for Ops-6K row 3649.
code_sha256: a3d04cfff48c20476ef68544a15bcdddaabb242035744b3aa2c1d7712850bdb7
"""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def load_rounded(pointer, mask):
    x = tl.load(pointer, mask, other=0.0)
    nearest = tl.floor(x + 0.5)
    return tl.where(nearest - x == 0.5, 2.0 * tl.floor(nearest * 0.5), nearest)


@triton.jit
def upsample_kernel(y_ptr, out_ptr, count, step, height, width, out_height, out_width, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    row = tl.maximum((offsets // out_width % out_height + 0.5) * step - 0.5, 0.0)
    column = tl.maximum((offsets % out_width + 0.5) * step - 0.5, 0.0)
    top, left = row.to(tl.int32), column.to(tl.int32)
    down = tl.where(top < height - 1, width, 0)
    right = tl.where(left < width - 1, 1, 0)
    corner = y_ptr + (offsets // (out_width * out_height) * height + top) * width + left
    u, v = column - left, row - top
    upper = (1 - u) * load_rounded(corner, mask) + u * load_rounded(corner + right, mask)
    lower = (1 - u) * load_rounded(corner + down, mask) + u * load_rounded(corner + down + right, mask)
    tl.store(out_ptr + offsets, (1 - v) * upper + v * lower, mask)


class ModelNew(nn.Module):
    def __init__(self, input_channels, output_channels, kernel_size, factor):
        super().__init__()
        self.conv = nn.Conv2d(input_channels, output_channels, kernel_size)
        self.factor = factor

    def forward(self, x):
        y = self.conv(x).contiguous()
        out = y.new_empty(*y.shape[:2], *(int(size * self.factor) for size in y.shape[2:]))
        upsample_kernel[(triton.cdiv(out.numel(), 2048),)](
            y, out, out.numel(), 1.0 / self.factor, *y.shape[2:], *out.shape[2:], BLOCK=2048
        )
        return out
