"""Two passes that recompute a channel softmax, with an atomic maximum between them.

Model-written for Ops-6K row 1902.
code_sha256: 4d642bb0f39c662fc0914e585f6afd0d63fe027697f46d3cda941b075d9fa043
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def softmax_kernel(
    x_ptr,
    peak_ptr,
    out_ptr,
    scale,
    channels,
    plane,
    WRITE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sample = tl.program_id(1)
    pixels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.arange(0, BLOCK_C)[:, None]
    offsets = (sample * channels + rows) * plane + pixels
    mask = (rows < channels) & (pixels < plane)
    x = tl.where(rows < channels, tl.load(x_ptr + offsets, mask, other=0.0), float("-inf"))
    exponentials = tl.exp(x - tl.max(x, 0)[None, :])
    probabilities = exponentials / tl.sum(exponentials, 0)[None, :]
    if WRITE:
        tl.store(out_ptr + offsets, probabilities * (scale / (tl.load(peak_ptr + sample) + 1e-8)), mask)
    else:
        tl.atomic_max(peak_ptr + sample, tl.max(tl.where(mask, probabilities, 0.0)))


class ModelNew(nn.Module):
    def __init__(self, _, temperature):
        super().__init__()
        self.scale = 1.0 / temperature

    def forward(self, x):
        batch, channels, plane = len(x), x.size(1), x[0, 0].numel()
        peaks, out = x.new_zeros(batch), torch.empty_like(x)
        for write in (False, True):
            softmax_kernel[(triton.cdiv(plane, 256), batch)](
                x, peaks, out, self.scale, channels, plane, write, triton.next_power_of_2(channels), BLOCK=256
            )
        return out
