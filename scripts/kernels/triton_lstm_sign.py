"""An autotuned sign after cuDNN's LSTM.

Model-written for Ops-6K row 4834.
code_sha256: db28c91ea05d99efed3c64c39673253847b42ad516d53bd33d80b456c5272e26
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.autotune([triton.Config({"BLOCK": 4096}, num_warps=4)], key=["count"])
@triton.jit
def sign_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < count, other=0.0)
    tl.store(out_ptr + offsets, (x > 0).to(tl.float32) - (x < 0).to(tl.float32), offsets < count)


class ModelNew(nn.Module):
    def __init__(self, *lstm_arguments):
        super().__init__()
        self.lstm = nn.LSTM(*lstm_arguments)

    def forward(self, x):
        states = self.lstm(x)[0].contiguous()
        out = torch.empty_like(states)
        sign_kernel[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](states, out, out.numel())
        return out
