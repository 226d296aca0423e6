"""An online log-softmax over a middle dimension, which multiplies by a reciprocal.

Model-written for Ops-6K row 1685.
code_sha256: df83d3ad21ed847f59af9e506289ce265b7765753b4d2946bd114620a47c6d65
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def log_softmax_kernel(x_ptr, out_ptr, scale, size, inner, BLOCK_R: tl.constexpr, BLOCK_I: tl.constexpr):
    columns = tl.program_id(1) * BLOCK_I + tl.arange(0, BLOCK_I)[None, :]
    base = tl.program_id(0).to(tl.int64) * size * inner + columns
    maximum = tl.full([BLOCK_I], -1e30, tl.float32)
    total = tl.zeros([BLOCK_I], tl.float32)
    for start in range(0, size, BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R)[:, None]
        x = tl.load(x_ptr + base + rows * inner, (rows < size) & (columns < inner), other=0.0)
        x = tl.where(rows < size, x * scale, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(x, 0))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(x - new_maximum[None, :]), 0)
        maximum = new_maximum
    shift = (maximum + tl.log(total))[None, :]
    for start in range(0, size, BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R)[:, None]
        mask = (rows < size) & (columns < inner)
        tl.store(
            out_ptr + base + rows * inner, tl.load(x_ptr + base + rows * inner, mask) * scale - shift, mask
        )


class ModelNew(nn.Module):
    def __init__(self, divisor, dim):
        super().__init__()
        self.scale, self.dim = 1.0 / divisor, dim

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        outer, inner = x.shape[: self.dim].numel(), x.shape[self.dim + 1 :].numel()
        log_softmax_kernel[(outer, triton.cdiv(inner, 32))](
            x, out, self.scale, x.size(self.dim), inner, BLOCK_R=128, BLOCK_I=32
        )
        return out
