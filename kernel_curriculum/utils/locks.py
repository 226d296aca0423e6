"""An inter-process lock for any operating system and file system.

The lock is a file that is created exclusively and deleted on release. `flock` is not used, because cluster
file systems reject it or apply it to one node only.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UnavailableError

if TYPE_CHECKING:
    from filelock import SoftFileLease

_LEASE_SECONDS = 30.0
"""How long the lock of a process that died on another host blocks others. All versions must agree on it."""
_ATTEMPT_SECONDS = 5.0
_MAX_ATTEMPTS = 120
_POLL_INTERVAL_SECONDS = 0.005
_logger = logging.getLogger(__name__)


@contextmanager
def lock_file(path: Path) -> Iterator[Callable[[], None]]:
    """Hold the lock whose file is `path` against other processes and threads. It is not reentrant.

    Yields:
        A function to call just before a commit. It raises `UnavailableError` if another process has taken
        the lock over, which happens if this process is suspended for longer than the lease.

    Raises:
        UnavailableError: Another process did not release the lock in time.
    """
    from filelock import SoftFileLease  # Slow to import, and read-only commands take no lock.

    lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS, poll_interval=_POLL_INTERVAL_SECONDS)

    def check_ownership() -> None:
        if (owner := lease.owner) is None or owner.token != lease.token:
            raise UnavailableError(
                f"Another process took over the lock {path}, so nothing was changed. Run the command again."
            )

    try:
        _acquire_lease(lease, path)
        yield check_ownership
    finally:
        lease.release()


def _acquire_lease(lease: "SoftFileLease", path: Path) -> None:
    from filelock import Timeout

    for attempt in range(_MAX_ATTEMPTS):
        with suppress(Timeout):
            lease.acquire(timeout=_ATTEMPT_SECONDS)
            return
        if attempt == 0:
            _logger.warning("Waiting for another kcur process to release %s.", path)
        # filelock never breaks the empty file of a process that was killed before it wrote its id.
        with suppress(FileNotFoundError):
            status = path.lstat()
            if status.st_size == 0 and time.time() - status.st_mtime > _ATTEMPT_SECONDS:
                lease.force_break()
    raise UnavailableError(
        f"{path} was not released within {_MAX_ATTEMPTS * _ATTEMPT_SECONDS:.0f} s. "
        "Wait for the other kcur process to finish, or delete the file if there is none."
    )
