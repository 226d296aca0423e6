"""The message types and the socket channel between the parent process and its workers.

Both sides import this package, so it must not import torch.
"""
