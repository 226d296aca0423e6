"""An argmin that uses only the sign of the divisor.

Model-written for Ops-6K row 3024.
code_sha256: 220edec7f839cc58bf5516fb83770f12f59c1698fa375192b3716e616a118296
"""

import math

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def argmin_kernel(x_ptr, out_ptr, sign, size, inner, BLOCK_R: tl.constexpr, BLOCK_I: tl.constexpr):
    outer = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_I + tl.arange(0, BLOCK_I)
    rows = tl.arange(0, BLOCK_R)[:, None]
    mask = (rows < size) & (columns[None, :] < inner)
    x = tl.load(x_ptr + (outer * size + rows) * inner + columns[None, :], mask, other=0.0)
    indices = tl.argmin(tl.where(mask, x * sign, float("inf")), 0)
    tl.store(out_ptr + outer * inner + columns, indices.to(tl.int64), columns < inner)


class ModelNew(nn.Module):
    def __init__(self, _, divisor, dim):
        super().__init__()
        self.sign, self.dim = math.copysign(1.0, divisor), dim

    def forward(self, x):
        outer, size, inner = x.shape[: self.dim], x.size(self.dim), x.shape[self.dim + 1 :]
        out = x.new_empty(outer + inner, dtype=torch.int64)
        argmin_kernel[(outer.numel(), triton.cdiv(inner.numel(), 64))](
            x, out, self.sign, size, inner.numel(), triton.next_power_of_2(size), BLOCK_I=64
        )
        return out
