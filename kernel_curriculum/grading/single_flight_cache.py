"""An LRU cache that computes each value once, even if several threads request it concurrently."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

ValueT = TypeVar("ValueT")


class SingleFlightCache(Generic[ValueT]):
    """Unlike with `functools.lru_cache`, concurrent callers wait for the first caller's computation.

    Args:
        max_size: The maximum number of entries.
        should_cache: Returns whether to retain a computed value. Exceptions are never retained.
    """

    def __init__(self, max_size: int, should_cache: Callable[[ValueT], bool]) -> None:
        self._max_size = max_size
        self._should_cache = should_cache
        self._futures: OrderedDict[Hashable, Future[ValueT]] = OrderedDict()
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def get_or_compute(self, key: Hashable, compute_value: Callable[[], ValueT]) -> ValueT:
        if self._pid != os.getpid():
            # The threads that held the lock or were computing a value do not exist in a forked child.
            self._futures, self._lock, self._pid = OrderedDict(), threading.Lock(), os.getpid()
        new_future: Future[ValueT] = Future()
        with self._lock:
            future = self._futures.setdefault(key, new_future)
            self._futures.move_to_end(key)
            if len(self._futures) > self._max_size:
                self._futures.popitem(last=False)
        if future is new_future:
            try:
                future.set_result(compute_value())
            except BaseException as error:
                future.set_exception(error)
            if future.exception() or not self._should_cache(future.result()):
                with self._lock:
                    self._futures.pop(key, None)
        return future.result()
