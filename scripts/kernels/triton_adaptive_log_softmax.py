"""Each cluster's two projections are multiplied in the constructor.

Model-written for Ops-6K row 5399.
code_sha256: 63ca062eba1d418d5a5cf133262a71d5bc7a2737c2a56e92e79cb29585f28ab5
"""

from collections import namedtuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

AdaptiveOutput = namedtuple("AdaptiveOutput", ["output", "loss"])


@triton.jit
def negative_log_softmax_kernel(
    x_ptr,
    prior_ptr,
    out_ptr,
    size,
    x_stride,
    prior_stride,
    out_stride,
    HAS_PRIOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + columns, columns < size, other=float("-inf"))
    x -= tl.max(x, 0)
    costs = tl.log(tl.sum(tl.exp(x), 0)) - x
    if HAS_PRIOR:
        costs += tl.load(prior_ptr + row * prior_stride)
    tl.store(out_ptr + row * out_stride + columns, costs, columns < size)


def write_costs(logits, out, prior=None):
    size, prior_tensor = logits.size(1), logits if prior is None else prior
    strides = logits.stride(0), prior_tensor.stride(0), out.stride(0)
    negative_log_softmax_kernel[(len(logits),)](
        logits,
        prior_tensor,
        out,
        size,
        *strides,
        prior is not None,
        triton.next_power_of_2(size),
        num_warps=16,
    )


class ModelNew(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        module = nn.AdaptiveLogSoftmaxWithLoss(*arguments)
        weights = [module.head.weight, *(tail[1].weight @ tail[0].weight for tail in module.tail)]
        self.sizes = [len(weight) for weight in weights]
        self.weight = nn.Parameter(torch.cat(weights).detach())

    def forward(self, x, labels):
        head, *tails = F.linear(x, self.weight).split(self.sizes, 1)
        shortlist_size = self.sizes[0] - len(tails)
        write_costs(head, head)
        out = x.new_empty(len(x), sum(self.sizes) - len(tails))
        shortlist, *clusters = out.split([shortlist_size, *self.sizes[1:]], 1)
        shortlist.copy_(head[:, :shortlist_size])
        for index, (tail, cluster) in enumerate(zip(tails, clusters, strict=True)):
            write_costs(tail, cluster, head[:, shortlist_size + index])
        costs = out.gather(1, labels[:, None]).squeeze(1)
        return out, AdaptiveOutput(-costs, costs.mean())
