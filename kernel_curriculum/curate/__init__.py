"""The `select`, `patch` and `diff` commands. None of them runs a task's code."""
