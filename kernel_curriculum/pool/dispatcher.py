"""A priority queue of work items, processed by one thread per worker."""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from .worker_pool import Pool

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


class Dispatcher(Generic[ItemT, ResultT]):
    """Calls `process_item(pool, item)` for each submitted item. Items may be submitted during iteration.

    Unlike an executor's threads, these are daemon threads, so Ctrl-C does not wait for a task that hangs.
    """

    def __init__(self, pools: Sequence[Pool], process_item: Callable[[Pool, ItemT], ResultT]) -> None:
        # The pools are interleaved, so that a short run still uses every GPU.
        worker_indices = range(max(pool.worker_count for pool in pools))
        self._thread_pools = [pool for index in worker_indices for pool in pools if index < pool.worker_count]
        self._process_item = process_item
        self._batches: queue.PriorityQueue[tuple[float, int, Sequence[ItemT]]] = queue.PriorityQueue()
        self._results: queue.SimpleQueue[tuple[ItemT, ResultT] | BaseException] = queue.SimpleQueue()
        self._sequence_numbers = itertools.count()
        self._pending_count = 0

    def submit_batch(self, batch: Sequence[ItemT], priority: float = 0) -> None:
        """Queue items that one thread processes in order. Batches with a lower `priority` start first."""
        self._pending_count += len(batch)
        self._batches.put((priority, next(self._sequence_numbers), batch))

    def __iter__(self) -> Iterator[tuple[ItemT, ResultT]]:
        """Start the threads, and yield each item with its result in order of completion."""
        for pool in self._thread_pools:
            threading.Thread(target=self._process_batches, args=[pool], daemon=True).start()
        try:
            while self._pending_count:
                if isinstance(completed := self._results.get(), BaseException):
                    raise completed
                self._pending_count -= 1
                yield completed
        finally:
            # An empty batch stops the thread that receives it.
            for _ in self._thread_pools:
                self.submit_batch((), -math.inf)

    def _process_batches(self, pool: Pool) -> None:
        try:
            while batch := self._batches.get()[2]:
                for item in batch:
                    self._results.put((item, self._process_item(pool, item)))
        except BaseException as error:
            self._results.put(error)
