"""Synthetic reference programs and matching verification records. The programs are parsed but never run."""

import json
import random
from collections.abc import Iterator
from typing import Any

from kernel_curriculum.defaults import DEFAULT_TOLERANCE
from kernel_curriculum.findings.records import (
    MODES,
    Audit,
    Environment,
    Leaf,
    Margins,
    Mutant,
    Profile,
    Record,
    Variants,
)
from kernel_curriculum.tasks.op_aliases import canonicalize_op_label
from kernel_curriculum.tasks.task import hash_code

Sample = tuple[dict[str, Any], Record | None]
"""A row without its id, and its record."""

_LAYER_ARGUMENTS = {
    "nn.Conv2d": "channels, channels, kernel_size={odd}, padding='same', bias={flag}",
    "nn.ConvTranspose2d": "channels, channels, kernel_size={odd}, stride=2",
    "nn.BatchNorm2d": "channels, momentum={fraction}",
    "nn.GroupNorm": "4, channels",
    "nn.InstanceNorm2d": "channels, affine={flag}",
    "nn.MaxPool2d": "kernel_size={odd}, stride=1",
    "nn.AvgPool2d": "{odd}, ceil_mode={flag}",
    "nn.AdaptiveAvgPool2d": "({odd}, {odd})",
    "nn.Upsample": "scale_factor=2, mode='bilinear'",
    "nn.LeakyReLU": "negative_slope={fraction}",
    "nn.ReflectionPad2d": "{odd}",
    "nn.PReLU": "num_parameters=channels",
}
_FUNCTION_ARGUMENTS = {
    **{f"torch.{name}": "" for name in ("abs", "cos", "erf", "exp", "sigmoid", "sin", "tanh")},
    **{f"F.{name}": "" for name in ("elu", "gelu", "hardswish", "mish", "relu", "silu", "softplus")},
    **{f"torch.{name}": ", self.scale" for name in ("add", "div", "maximum", "mul", "sub")},
    **{f"torch.{name}": ", dim=-1, keepdim=True" for name in ("amax", "logsumexp", "mean", "sum")},
    "F.softmax": ", dim=1",
    "torch.cumsum": ", dim=2",
    "torch.clamp": ", min=-{fraction}, max={odd}",
}
_VARIABLE_NAMES = ("x", "out", "hidden", "features", "activations", "y", "result")
_PROGRAM_TEMPLATE = '''\
import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """Applies {ops} to a batch of images, in that order.

    Args:
        channels (int): How many channels the input has.
    """

    def __init__(self, channels: int):
        super(Model, self).__init__()
        self.scale = nn.Parameter(torch.randn(1, channels, 1, 1))
{layers}
    def forward(self, {name}: torch.Tensor) -> torch.Tensor:
        """Takes a tensor of shape (batch_size, channels, height, width)."""
{steps}        return {name}


batch_size = {shape[0]}
channels = {shape[1]}
height, width = {shape[2]}, {shape[3]}


def get_inputs():
    return [torch.randn(batch_size, channels, height, width)]


def get_init_inputs():
    return [channels]
'''
_ENVIRONMENT = Environment(device="cuda", gpu="Synthetic GPU", torch="0", python="0", kcur="0")
_DEFECTIVE_FRACTION = 0.08


def iter_synthetic_samples(rng: random.Random) -> Iterator[Sample]:
    while True:
        ops = rng.choices([*_LAYER_ARGUMENTS, *_FUNCTION_ARGUMENTS], k=rng.randint(1, 5))
        shape = tuple(8 * rng.randint(1, 32) for _ in range(4))
        code = _generate_program(ops, shape, rng)
        row = {"ops": json.dumps(ops), "origin": "synthetic", "code": code}
        yield row, _generate_record(code, ops, shape, rng)


def _generate_program(ops: list[str], shape: tuple[int, ...], rng: random.Random) -> str:
    name, layers, steps = rng.choice(_VARIABLE_NAMES), "", ""
    for index, op in enumerate(ops):
        values = {
            "odd": rng.choice((3, 5, 7)),
            "flag": rng.random() < 0.5,
            "fraction": rng.randint(1, 9) / 10,
        }
        if op in _LAYER_ARGUMENTS:
            layer = f"self.{op.removeprefix('nn.').lower()}_{index}"
            layers += f"        {layer} = {op}({_LAYER_ARGUMENTS[op].format(**values)})\n"
            call = f"{layer}({name})"
        else:
            call = f"{op}({name}{_FUNCTION_ARGUMENTS[op].format(**values)})"
        steps += f"        {name} = {call}  # Step {index + 1}: {op}\n"
    return _PROGRAM_TEMPLATE.format(ops=", ".join(ops), layers=layers, name=name, steps=steps, shape=shape)


def _generate_record(code: str, ops: list[str], shape: tuple[int, ...], rng: random.Random) -> Record:
    zeros_margin = 10 ** rng.uniform(-5, -2) if rng.random() < _DEFECTIVE_FRACTION else rng.uniform(0.1, 1)
    closest_mutant = Mutant(mutation="skip", operator=ops[-1].rpartition(".")[2].lower(), draws=1, margin=0.5)
    mutant_count = 4 * len(ops)
    variants = Variants(
        mutant_count=mutant_count, tested_mutant_count=mutant_count, mutants=[closest_mutant], exact=1e-6
    )
    margins = Margins(draws=2, zeros=zeros_margin, constant=1.0, input=1.0, noise=0.0, variants=variants)
    tensors = [Leaf("float32", shape)]
    return Record(
        code_sha256=hash_code(code),
        syntax_sha256=hash_code(code),
        task_ids=[],
        environment=_ENVIRONMENT,
        seed=0,
        modes=MODES,
        status="ok",
        profile=Profile(
            inputs=tensors,
            outputs=tensors,
            parameters=shape[1],
            flops=rng.getrandbits(36),
            traced_ops=len(ops),
            operators=sorted({op.rpartition(".")[2].lower() for op in ops}),
            uses=sorted(map(canonicalize_op_label, ops)),
        ),
        audit=Audit(margins=dict.fromkeys(MODES, margins), rounding=1e-4, tolerance=DEFAULT_TOLERANCE),
    )
