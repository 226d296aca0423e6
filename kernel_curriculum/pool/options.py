"""Validation of the options that `verify` and `grade` share."""

from typing import get_args

from ..errors import UsageError

COMPILE_TIMEOUT_MULTIPLIER = 5
"""The factor by which the timeout is extended for a run under `torch.compile`."""

_MAX_TIMEOUT_SECONDS = 86_400
_MAX_WORKERS = 256


def check_run_options(device: str, mode: str | None, seed: int, timeout: float, workers: int | None) -> None:
    """Raise `UsageError` for the first option that has an invalid value."""
    from ..findings.records import MODES, Device

    if device not in get_args(Device):
        raise UsageError(f"device must be one of {', '.join(get_args(Device))}, got {device!r}.")
    if mode not in (None, *MODES):
        raise UsageError(f"--mode must be {' or '.join(MODES)}, got {mode!r}.")
    if not 0 <= seed < 2**32:
        raise UsageError(f"--seed must be from 0 to 2**32 - 1, got {seed}.")
    check_timeout(timeout)
    if workers is not None and not 1 <= workers <= _MAX_WORKERS:
        raise UsageError(f"--workers must be from 1 to {_MAX_WORKERS}, got {workers}.")


def check_timeout(timeout: float) -> None:
    if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
        raise UsageError(
            f"--timeout must be above 0 and at most {_MAX_TIMEOUT_SECONDS:,} seconds, got {timeout}."
        )
