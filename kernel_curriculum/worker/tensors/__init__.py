"""Tensor utilities that do not depend on a job: nested values, comparison and operator tracing."""
