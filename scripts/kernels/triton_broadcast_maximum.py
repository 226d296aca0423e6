"""An elementwise maximum. The parameter is renamed, flat and sampled in another way.

Model-written for Ops-6K row 766.
code_sha256: 6caee65d3adc1ec69f0376e45c427f157274ecbadd708c99335d865a58d49953
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def maximum_kernel(x_ptr, floor_ptr, out_ptr, count, period, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    floor = tl.load(floor_ptr + offsets % period, mask)
    tl.store(out_ptr + offsets, tl.maximum(tl.load(x_ptr + offsets, mask), floor), mask)


class ModelNew(nn.Module):
    def __init__(self, shape, mean, deviation):
        super().__init__()
        self.floor = nn.Parameter((torch.randn(shape) * deviation + mean).flatten())

    def forward(self, x):
        out = torch.empty_like(x)
        maximum_kernel[(triton.cdiv(x.numel(), 4096),)](
            x, self.floor, out, x.numel(), len(self.floor), BLOCK=4096
        )
        return out
