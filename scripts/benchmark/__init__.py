"""Benchmarks of every command except verify and grade, against baseline scripts that do not use kcur."""
