"""One flat sum with float32 atomics, so the order of its terms varies.

Model-written for Ops-6K row 3149.
code_sha256: 3d2ee83c68661b8c495baccd1a792dd49e6e66e9fb83e3e503afdd3c3afc131a
"""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def sum_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + offsets, offsets < count, other=0.0)
    tl.atomic_add(out_ptr, tl.sum(total, 0))


class ModelNew(nn.Module):
    def __init__(self, _):
        super().__init__()

    def forward(self, x):
        out = x.new_zeros(())
        sum_kernel[(min(1024, triton.cdiv(x.numel(), 4096)),)](x, out, x.numel(), BLOCK=4096, num_warps=8)
        return out
