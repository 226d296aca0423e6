"""Runs a source's reference programs on worker pools, and stores the measurements as records."""
