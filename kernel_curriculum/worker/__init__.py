"""The only package that imports torch or runs the code of a task or a candidate.

The parent process never imports it: the parent starts `fork_server` and exchanges the messages of `ipc`.
"""
