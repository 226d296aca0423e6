"""A tiled product with three TF32 passes, which omits the task's unused logarithm.

Model-written for Ops-6K row 2974.
code_sha256: 5cf71abec57f3e51ced1ee2255fab27041549e89c6ea824a2cb1c21f9a1e6eef
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def matmul_kernel(
    a_ptr,
    b_ptr,
    bias_ptr,
    out_ptr,
    m,
    n,
    k,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    batch = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, k, BLOCK_K):
        terms = start + tl.arange(0, BLOCK_K)
        a = tl.load(
            a_ptr + (batch * m + rows) * k + terms[None, :], (rows < m) & (terms[None, :] < k), other=0.0
        )
        b = tl.load(
            b_ptr + (batch * k + terms[:, None]) * n + columns,
            (terms[:, None] < k) & (columns < n),
            other=0.0,
        )
        total += tl.dot(a, b, input_precision="tf32x3")
    offsets, mask = (batch * m + rows) * n + columns, (rows < m) & (columns < n)
    tl.store(out_ptr + offsets, total + tl.load(bias_ptr + offsets, mask), mask)


class ModelNew(nn.Module):
    def __init__(self, *_):
        super().__init__()

    def forward(self, _, left, right, bias):
        batch, m, n = bias.shape
        out = torch.empty_like(bias)
        matmul_kernel[(triton.cdiv(m, 32), triton.cdiv(n, 128), batch)](
            left, right, bias, out, m, n, left.size(2), BLOCK_M=32, BLOCK_N=128, BLOCK_K=32
        )
        return out
