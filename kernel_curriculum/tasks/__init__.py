"""The task type, and static analysis of its code. Workers import this package, so it stays small."""
