"""The parts of `scripts/measure_grading.py`."""
