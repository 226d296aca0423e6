"""Checks that a candidate does not tamper with the measurement, whether or not its outputs are correct."""

import builtins
import random
import secrets
import statistics
import sys
import threading
import time
from collections.abc import Iterable

import torch
import torch.testing
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..runtime.global_state import NamespaceSnapshot

PROTECTED_MODULE_PREFIXES = ("kernel_curriculum.worker.", "kernel_curriculum.ipc.")
"""A candidate may change no attribute of the modules with these prefixes, or of the classes they define."""


class IntegrityViolation(BaseException):
    """The candidate failed an integrity check. An `except Exception` in its code does not catch this."""


class IntegrityChecker:
    """Compares the process with its state before the candidate was imported.

    A candidate may change torch's settings, but may not replace functions or methods.
    """

    def __init__(self) -> None:
        modules = [
            module for name, module in sys.modules.items() if name.startswith(PROTECTED_MODULE_PREFIXES)
        ]
        classes = {
            value
            for module in modules
            for value in vars(module).values()
            if isinstance(value, type) and value.__module__.startswith(PROTECTED_MODULE_PREFIXES)
        }
        timers = (time, torch.Event, torch.cuda.Event, torch.cuda.Stream, torch.accelerator, torch.profiler)
        self._read_only_owners = {*modules, *classes, statistics, secrets, random, random.SystemRandom}
        self._snapshot = NamespaceSnapshot(
            (builtins, torch, torch.cuda, torch.testing, Tensor, *timers, *self._read_only_owners)
        )
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def check_process(self) -> None:
        """Raise `IntegrityViolation` if a protected attribute, the stream or the mode stack has changed."""
        for owner, name, original_value in self._snapshot.iter_changes():
            if callable(original_value) or isinstance(owner, type) or owner in self._read_only_owners:
                raise IntegrityViolation(f"the candidate replaced {owner.__name__}.{name}")
        if self._stream and torch.cuda.current_stream() != self._stream:
            raise IntegrityViolation("the candidate changed the current CUDA stream and did not restore it")
        modes = [mode for mode in _get_current_function_mode_stack() if type(mode) is not DeviceContext]
        if modes or torch._C._len_torch_dispatch_stack():
            raise IntegrityViolation("the candidate left a torch function or dispatch mode active")


def check_no_new_threads(original_threads: Iterable[threading.Thread]) -> None:
    if set(threading.enumerate()).difference(original_threads):
        raise IntegrityViolation("the candidate left a thread running when forward returned")


def check_output_types(leaves: Iterable[object], allow_subclasses: bool) -> None:
    """Reject tensors that can defer their computation until they are read, after the timer has stopped."""
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            continue
        if type(leaf) not in (Tensor, nn.Parameter) and not allow_subclasses:
            raise IntegrityViolation(f"the candidate returned a {type(leaf).__name__}, not a plain tensor")
        if any(map(callable, vars(leaf).values())):
            raise IntegrityViolation("the candidate returned a tensor with callable instance attributes")
