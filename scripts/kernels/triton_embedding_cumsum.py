"""A gather fused with a scan. The table is renamed and transposed.

Model-written for Ops-6K row 1138.
code_sha256: 6ca0582b564bade6436296b21d63c3bc2f2ef56da7841dd512f2c702b055dc59
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def gather_scan_kernel(index_ptr, table_ptr, out_ptr, length, row_count, width, BLOCK: tl.constexpr):
    column = tl.program_id(0)
    carry = 0.0
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        mask = positions < length
        rows = tl.load(index_ptr + positions, mask, other=0)
        values = tl.load(table_ptr + column * row_count + rows, mask, other=0.0)
        tl.store(out_ptr + positions * width + column, carry + tl.cumsum(values, 0), mask)
        carry += tl.sum(values, 0)


class ModelNew(nn.Module):
    def __init__(self, row_count, width):
        super().__init__()
        self.table_t = nn.Parameter(torch.randn(row_count, width).t().contiguous())

    def forward(self, indices):
        width, row_count = self.table_t.shape
        out = self.table_t.new_empty(len(indices), width)
        gather_scan_kernel[(width,)](indices, self.table_t, out, len(indices), row_count, width, BLOCK=1024)
        return out
