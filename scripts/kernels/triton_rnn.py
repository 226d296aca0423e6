"""One launch per layer. The recurrent weights are transposed, and the two biases are summed.

Model-written for Ops-6K row 5519.
code_sha256: 49c91f48711948e034f80305540903fbaaa63d0d4e1830bd6a2de8faa4802520
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def recurrence_kernel(y_ptr, weight_t_ptr, steps, batch, width, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    for step in range(steps):
        row = y_ptr + (step * batch + tl.program_id(0)) * width
        total = tl.load(row + columns, columns < width, other=0.0)
        for start in range(0, width, BLOCK_K):
            terms = start + tl.arange(0, BLOCK_K)
            state = tl.load(row - batch * width + terms, (terms < width) & (step > 0), other=0.0)
            mask = (terms[:, None] < width) & (columns[None, :] < width)
            weights = tl.load(weight_t_ptr + terms[:, None] * width + columns[None, :], mask, other=0.0)
            total += tl.sum(state[:, None] * weights, 0)
        tl.store(row + columns, 2.0 * tl.sigmoid(2.0 * total) - 1.0, columns < width)
        tl.debug_barrier()  # The next step reads what other threads stored.


class ModelNew(nn.Module):
    def __init__(self, *rnn_arguments):
        super().__init__()
        input_width, width, layer_count, has_bias = rnn_arguments
        layers = nn.RNN(input_width, width, layer_count, bias=has_bias).all_weights
        self.input_weights = nn.ParameterList(layer[0].detach() for layer in layers)
        self.state_weights_t = nn.ParameterList(layer[1].detach().t().contiguous() for layer in layers)
        self.biases = nn.ParameterList((layer[2] + layer[3]).detach() for layer in layers)

    def forward(self, x):
        final_states = []
        for weight, state_weight_t, bias in zip(
            self.input_weights, self.state_weights_t, self.biases, strict=True
        ):
            x = F.linear(x, weight, bias)
            recurrence_kernel[(x.size(1),)](
                x,
                state_weight_t,
                *x.shape,
                triton.next_power_of_2(x.size(2)),
                BLOCK_K=64,
                num_warps=8,
                num_stages=1,
            )
            final_states.append(x[-1])
        return x, torch.stack(final_states)
