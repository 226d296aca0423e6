"""The number of available CPUs."""

import os


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on. macOS has no affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
