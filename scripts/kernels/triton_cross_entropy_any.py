"""A loss and a sign test in one pass, with partial sums per block.

Model-written for Ops-6K row 2487.
code_sha256: a6b52f8aff3a492d0bd901c8c06d68766603a7c60476da1c1e146be47adbf003
"""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def loss_kernel(
    x_ptr, label_ptr, loss_ptr, peak_ptr, count, classes, plane, BLOCK_C: tl.constexpr, BLOCK: tl.constexpr
):
    pixels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.arange(0, BLOCK_C)[:, None]
    mask = pixels < count
    offsets = (pixels // plane * classes * plane + pixels % plane)[None, :] + rows * plane
    x = tl.load(x_ptr + offsets, (rows < classes) & mask[None, :], other=-1e30)
    labels = tl.load(label_ptr + pixels, mask, other=0)
    peak = tl.max(x, 0)
    selected = tl.sum(tl.where(rows == labels[None, :], x, 0.0), 0)
    losses = peak - selected + tl.log(tl.sum(tl.exp(x - peak[None, :]), 0))
    tl.store(loss_ptr + tl.program_id(0), tl.sum(tl.where(mask, losses, 0.0), 0))
    tl.store(peak_ptr + tl.program_id(0), tl.max(peak, 0))


class ModelNew(nn.Module):
    def __init__(self, _):
        super().__init__()

    def forward(self, x, labels):
        count, classes = labels.numel(), x.size(1)
        losses, peaks = x.new_empty(2, triton.cdiv(count, 512))
        loss_kernel[(len(losses),)](
            x,
            labels,
            losses,
            peaks,
            count,
            classes,
            labels[0].numel(),
            triton.next_power_of_2(classes),
            BLOCK=512,
        )
        return losses.sum() / count, peaks.max() > 0
