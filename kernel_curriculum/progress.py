"""Progress reporting for long-running calls. The library itself prints nothing."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]
"""A callback that receives the name of a stage, the number of completed units and the total number."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""
