"""A direct float32 transposed convolution. The weights are permuted in the first call.

Model-written for Ops-6K row 3926.
code_sha256: 6e64494d7ad186298b5d5e3e92cb3e79c597a8689daa5974ec2225619a610c1e
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def deconv_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    height,
    width,
    out_height,
    out_width,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sample = tl.program_id(1)
    pixels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    channels = tl.arange(0, BLOCK_C)[:, None]
    total = tl.zeros([BLOCK_C, BLOCK], tl.float32) + tl.load(bias_ptr + channels, channels < C_OUT, other=0.0)
    for tap in tl.static_range(SIZE * SIZE):
        row = pixels // out_width + PADDING - tap // SIZE
        column = pixels % out_width + PADDING - tap % SIZE
        mask = (row >= 0) & (row < height * STRIDE) & (row % STRIDE == 0)
        mask &= (column >= 0) & (column < width * STRIDE) & (column % STRIDE == 0)
        source = x_ptr + (sample * C_IN * height + row // STRIDE) * width + column // STRIDE
        for c in tl.static_range(C_IN):
            weights = tl.load(weight_ptr + (tap * C_IN + c) * C_OUT + channels, channels < C_OUT, other=0.0)
            total += weights * tl.load(source + c * height * width, mask, other=0.0)
    plane = out_height * out_width
    tl.store(
        out_ptr + (sample * C_OUT + channels) * plane + pixels, total, (channels < C_OUT) & (pixels < plane)
    )


class ModelNew(nn.Module):
    def __init__(self, _, *arguments):
        super().__init__()
        *self.conv_arguments, bias_shape = arguments
        self.conv_transpose = nn.ConvTranspose2d(*self.conv_arguments)
        self.bias = nn.Parameter(torch.randn(bias_shape))
        self.packed_weights = None

    def forward(self, x):
        if self.packed_weights is None:
            conv = self.conv_transpose
            self.packed_weights = (
                conv.weight.permute(2, 3, 0, 1).contiguous(),
                conv.bias + self.bias.flatten(),
            )
        _, channels, size, stride, padding, extra = self.conv_arguments
        height, width = ((side - 1) * stride - 2 * padding + size + extra for side in x.shape[2:])
        out = x.new_empty(len(x), channels, height, width)
        deconv_kernel[(triton.cdiv(height * width, 512), len(x))](
            x,
            *self.packed_weights,
            out,
            *x.shape[2:],
            height,
            width,
            *self.conv_arguments[:5],
            triton.next_power_of_2(channels),
            BLOCK=512,
            num_warps=8,
        )
        return out
