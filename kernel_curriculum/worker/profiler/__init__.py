"""Measurement of time, energy, kernels, shapes and memory."""
