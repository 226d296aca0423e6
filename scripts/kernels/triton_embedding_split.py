"""A gather from a table that is cast to float16 in the constructor.

Model-written for Ops-6K row 684.
code_sha256: a23d2e888a500ce9689bac3f8a50fa07774364aabdd76841faa039de98758964
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def gather_kernel(index_ptr, table_ptr, out_ptr, count, width, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr):
    positions = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.arange(0, BLOCK_W)[None, :]
    mask = (positions < count) & (columns < width)
    rows = tl.load(index_ptr + positions, positions < count, other=0)
    values = tl.load(table_ptr + rows * width + columns, mask)
    tl.store(out_ptr + positions * width + columns, values.to(tl.float32), mask)


class ModelNew(nn.Module):
    def __init__(self, row_count, width):
        super().__init__()
        self.embedding = nn.Embedding(row_count, width).half()

    def forward(self, indices):
        count, width = len(indices), self.embedding.embedding_dim
        out = torch.empty(count, width, device=indices.device)
        gather_kernel[(triton.cdiv(count, 16),)](
            indices, self.embedding.weight, out, count, width, 16, triton.next_power_of_2(width)
        )
        return out.split(count // 2)
