"""Variants of a reference program: mutants, perturbed inputs and weights, and other correct answers."""
