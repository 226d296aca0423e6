"""Flash attention. The softmax scale is folded in place into the query's projection.

Model-written for Ops-6K row 5491.
code_sha256: 371c924049a46ba63e8ef318d42afe4fc987ae9311d5828162bf38ae98417276
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def attention_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    length,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
):
    batch, head = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS
    features = tl.arange(0, BLOCK_D)[None, :]
    base = batch * length * HEADS * DIM + head * DIM + features
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row_mask = (rows < length) & (features < DIM)
    q = tl.load(q_ptr + base + rows * HEADS * DIM, row_mask, other=0.0)
    maximum = tl.full([BLOCK], float("-inf"), tl.float32)
    denominator = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        key_mask = (keys[:, None] < length) & (features < DIM)
        k = tl.load(k_ptr + base + keys[:, None] * HEADS * DIM, key_mask, other=0.0)
        v = tl.load(v_ptr + base + keys[:, None] * HEADS * DIM, key_mask, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="tf32x3")
        scores = tl.where(keys[None, :] < length, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        correction = tl.exp2(maximum - new_maximum)
        denominator = denominator * correction + tl.sum(weights, 1)
        total = total * correction[:, None] + tl.dot(weights, v, input_precision="tf32x3")
        maximum = new_maximum
    tl.store(out_ptr + base + rows * HEADS * DIM, total / denominator[:, None], row_mask)


class ModelNew(nn.Module):
    def __init__(self, width, head_count):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, head_count)
        self.head_count, self.head_width = head_count, width // head_count
        scale = math.log2(math.e) / math.sqrt(self.head_width)
        with torch.no_grad():
            self.attention.in_proj_weight[:width].mul_(scale)
            self.attention.in_proj_bias[:width].mul_(scale)

    def forward(self, queries, keys, values):
        weights, biases = self.attention.in_proj_weight.chunk(3), self.attention.in_proj_bias.chunk(3)
        q, k, v = map(F.linear, (queries, keys, values), weights, biases)
        batch, length, _ = q.shape
        out = torch.empty_like(q)
        block_width = max(16, triton.next_power_of_2(self.head_width))
        attention_kernel[(triton.cdiv(length, 64), batch * self.head_count)](
            q, k, v, out, length, self.head_count, self.head_width, block_width, BLOCK=64
        )
        return torch.bmm(self.attention.out_proj(out), values.mT)
