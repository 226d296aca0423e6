"""Verification records, and the rules that derive findings from them. Nothing here imports torch."""
