"""Readers that turn every supported source of tasks into a `Source`. None of them runs a task's code."""
