"""Synchronization of the threads that share a device's memory and compute time."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from ..ipc.messages import DeviceAccess

_PAUSE_POLL_INTERVAL_SECONDS = 0.001


@dataclass(eq=False)
class _Reservation:
    byte_count: int
    is_granted: bool = False


class MemorySemaphore:
    """A weighted semaphore of bytes.

    A request overtakes an earlier one that is waiting only if both fit together. A large request therefore
    neither starves nor blocks the memory that it will not use.
    """

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self._reservations: list[_Reservation] = []  # In order of arrival.
        self._condition = threading.Condition()

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        """Wait until `byte_count` bytes are available, and hold them for the duration of the block."""
        reservation = _Reservation(byte_count)
        try:
            with self._condition:
                self._reservations.append(reservation)
                self._condition.wait_for(lambda: self._can_grant(reservation))
                reservation.is_granted = True
                self._condition.notify_all()
            yield
        finally:
            with self._condition:
                self._reservations.remove(reservation)
                self._condition.notify_all()

    def _can_grant(self, reservation: _Reservation) -> bool:
        # At each step, this is what the later reservations would hold, including the new one.
        later_bytes = reservation.byte_count
        is_earlier = False
        for other in reversed(self._reservations):
            if other.is_granted:
                later_bytes += other.byte_count
            elif is_earlier and later_bytes + other.byte_count > self.total_bytes:
                return False
            is_earlier |= other is reservation
        return later_bytes <= self.total_bytes


class Pausable(Protocol):
    """An owner of a `DeviceLock`."""

    def try_pause(self) -> bool:
        """Request a pause without blocking, and return whether the owner has stopped using the device."""

    def resume(self) -> None:
        """End a pause, or withdraw the request for one."""


class DeviceLock:
    """A preemptive readers-writer lock: the device runs either the shared owners or one exclusive owner.

    An exclusive request pauses the shared owners and does not wait for them to finish, because they can spend
    a long time in a compiler, or hang. They resume when no exclusive request is left.
    """

    def __init__(self) -> None:
        self._shared_owners: set[Pausable] = set()
        self._exclusive_queue: deque[Pausable] = deque()
        self._condition = threading.Condition()

    def set_access(self, owner: Pausable, access: DeviceAccess) -> None:
        """Release the access that `owner` has, if any, and block until it has `access`."""
        with self._condition:
            self._release(owner)
            if access == "shared":
                self._condition.wait_for(lambda: not self._exclusive_queue)
                self._shared_owners.add(owner)
            elif access == "exclusive":
                self._exclusive_queue.append(owner)
                self._condition.wait_for(lambda: self._exclusive_queue[0] is owner)
                while [other for other in self._shared_owners if not other.try_pause()]:
                    self._condition.wait(_PAUSE_POLL_INTERVAL_SECONDS)

    def _release(self, owner: Pausable) -> None:
        if owner in self._shared_owners:
            self._shared_owners.remove(owner)
            owner.resume()
        elif owner in self._exclusive_queue:
            self._exclusive_queue.remove(owner)
            if not self._exclusive_queue:
                for other in self._shared_owners:
                    other.resume()
        self._condition.notify_all()
