import threading

import pytest
import torch

from kernel_curriculum.worker import preemption


def is_capture_locked():
    """Return whether the pause thread would have to wait."""
    results = []

    def try_lock():
        results.append(preemption._capture_lock.acquire(blocking=False))
        if results[0]:
            preemption._capture_lock.release()

    thread = threading.Thread(target=try_lock)
    thread.start()
    thread.join()
    return not results[0]


def test_graph_capture_blocks_pauses_until_it_ends_or_fails(monkeypatch):
    class Graph:
        def capture_begin(self, divisor=1):
            return 1 / divisor

        capture_end = capture_begin

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    preemption._lock_graph_captures()
    with pytest.raises(ZeroDivisionError):
        Graph().capture_begin(0)
    assert not is_capture_locked()
    Graph().capture_begin()
    assert is_capture_locked()
    with pytest.raises(ZeroDivisionError):
        Graph().capture_end(0)
    assert not is_capture_locked()
