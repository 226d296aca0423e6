"""Three biases folded into one vector. A positive scale cancels with its inverse.

Model-written for Ops-6K row 3066.
code_sha256: 3f0ce1d13ca66805d9a9b6ff48afe10e2c291bb7b77c2bb38d75d7ad8b92bd39
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def bias_relu_kernel(y_ptr, bias_ptr, count, volume, channels, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(y_ptr + offsets, offsets < count, other=0.0) + tl.load(
        bias_ptr + offsets // volume % channels
    )
    tl.store(y_ptr + offsets, tl.maximum(y, 0.0), offsets < count)


class ModelNew(nn.Module):
    def __init__(self, channels, hidden_channels, kernel_size, *arguments):
        super().__init__()
        *self.conv_options, bias_shape, scale = arguments
        assert scale > 0
        first = nn.ConvTranspose3d(channels, hidden_channels, kernel_size)
        second = nn.Conv3d(hidden_channels, channels, kernel_size)
        self.first_weight, self.second_weight = first.weight, second.weight
        # The second convolution has no padding, so the first bias adds a constant to each channel.
        bias = second.weight.sum((2, 3, 4)) @ first.bias + second.bias + torch.randn(bias_shape).flatten()
        self.register_buffer("folded_bias", bias.detach())

    def forward(self, x):
        y = F.conv3d(
            F.conv_transpose3d(x, self.first_weight, None, *self.conv_options), self.second_weight
        ).contiguous()
        bias_relu_kernel[(triton.cdiv(y.numel(), 4096),)](
            y, self.folded_bias, y.numel(), y[0, 0].numel(), y.size(1), BLOCK=4096
        )
        return y
