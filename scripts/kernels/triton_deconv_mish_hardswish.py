"""The bias and two activations, fused in place after cuDNN.

Model-written for Ops-6K row 3844.
code_sha256: 9f5b9ae8f2aafb6070b3a07b1f1a968964940053c2d7c49f3013d31ac0f4160c
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def epilogue_kernel(y_ptr, bias_ptr, count, plane, channels, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    y = tl.load(y_ptr + offsets, mask, other=0.0) + tl.load(bias_ptr + offsets // plane % channels)
    # tanh(softplus(y)) is n / (n + 2), where n = e^y * (e^y + 2).
    exponential = tl.exp(tl.minimum(y, 20.0))
    n = exponential * (exponential + 2.0)
    y = y * n / (n + 2.0)
    tl.store(y_ptr + offsets, y * tl.minimum(tl.maximum(y + 3.0, 0.0), 6.0) * (1.0 / 6.0), mask)


class ModelNew(nn.Module):
    def __init__(self, *conv_arguments):
        super().__init__()
        self.conv_transpose = nn.ConvTranspose2d(*conv_arguments)

    def forward(self, x):
        conv = self.conv_transpose
        y = F.conv_transpose2d(
            x, conv.weight, None, conv.stride, conv.padding, conv.output_padding
        ).contiguous()
        epilogue_kernel[(triton.cdiv(y.numel(), 4096),)](
            y, conv.bias, y.numel(), y[0, 0].numel(), y.size(1), BLOCK=4096
        )
        return y.view(-1)
