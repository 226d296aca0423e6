"""Checks and times candidate kernels against a task, on the same worker pools as `verify`."""
