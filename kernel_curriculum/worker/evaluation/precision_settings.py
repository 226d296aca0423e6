"""torch's global settings that trade precision for speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...findings.records import Device
from ...ipc.grading_jobs import Precision

REDUCED_PRECISIONS: dict[Device, tuple[Precision, ...]] = {
    "cuda": ("tf32", "fp16-accumulation"),
    "cpu": ("tf32", "bf16"),
}


def set_precision(precision: Precision) -> None:
    """Apply `precision` in a process that has the default settings."""
    mkldnn: Any = torch.backends.mkldnn
    if precision == "fp16-accumulation":
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
    elif precision != "default":
        # Unlike `fp32_precision`, this function keeps `allow_tf32` readable, which Inductor needs.
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "medium")
        mkldnn.conv.fp32_precision = mkldnn.rnn.fp32_precision = precision


@contextmanager
def use_precision(precision: Precision) -> Iterator[None]:
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    original_values = [setting.fp32_precision for setting in settings]
    original_accumulation = backends.cuda.matmul.allow_fp16_accumulation
    original_matmul_precision = torch.get_float32_matmul_precision()
    set_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(original_matmul_precision)
        backends.cuda.matmul.allow_fp16_accumulation = original_accumulation
        for setting, value in zip(settings, original_values, strict=True):
            setting.fp32_precision = value
