"""Default values that the library and the CLI share.

This module has no expensive imports, so `kcur --help` can read it without loading the library.
"""

from typing import Final

DEFAULT_CURRICULUM_DIRECTORY = "."
DEFAULT_REPORT_FILE = "report.html"
DEFAULT_TOLERANCE = 1e-2
DEFAULT_SEED = 0
"""The seed of an audit or a selection. By default, each graded candidate gets a random seed instead."""
DEFAULT_TIMEOUT = 120.0
"""The time limit for one task or candidate, in seconds."""
DEFAULT_VERIFY_DEVICE: Final = "meta"
DEFAULT_GRADING_DEVICE: Final = "cuda"
DEFAULT_GRADING_MODE: Final = "train"
MAX_DEFAULT_WORKERS = 12
"""The maximum number of workers per device if the caller does not specify `workers`."""
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 10907
"""KernelGYM's port, which its clients use by default."""
DEFAULT_MAX_QUEUE = 512
"""The maximum number of unfinished requests to the server: 64 from each of verl's eight reward workers."""
