"""The pools of a `Grader`: one per device, with sole use of each GPU."""

import errno
import os
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from ..errors import UnavailableError, UsageError
from ..findings.records import Device
from .server_process import close_on_fork
from .worker_pool import Pool, open_pools


@dataclass
class _OpenPools:
    """Pools, and the number of groups and calls that use them."""

    pools: list[Pool]
    exit_stack: ExitStack
    group_count: int = 0
    call_counts: Counter[Pool] = field(default_factory=Counter)


class _Registry:
    """The open pools of one process. A forked child gets an empty registry, with a lock of its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # The garbage collector can close a group while this is held.
        self.open_pools: dict[Hashable, _OpenPools] = {}

    def release_pools(self, key: Hashable) -> None:
        if self is not _get_registry():
            return
        with self.lock:
            self.open_pools[key].group_count -= 1
            if not self.open_pools[key].group_count:
                self.open_pools.pop(key).exit_stack.close()


_registries_by_pid: dict[int, _Registry] = {}


def _get_registry() -> _Registry:
    return _registries_by_pid.setdefault(os.getpid(), _Registry())


class PoolGroup:
    """One pool per visible GPU, or a single pool if `device` is not "cuda". All methods are thread-safe.

    The groups of one process that use the same GPUs share their pools, and so their memory budget and device
    locks. In a forked child, a group starts pools of its own and leaves the parent's workers alone.

    Args:
        device: The device type.
        worker_count: The number of workers per pool, or None to derive it from the CPUs and the memory.
        sandbox: Whether workers apply the sandbox.
        visible_gpus: The value of `CUDA_VISIBLE_DEVICES`, or None to inherit it.
        cpu_count: The number of CPUs to divide among the pools, or None for all available CPUs.

    Raises:
        UnavailableError: No GPU is usable, other pools use one of the GPUs, or workers cannot start.
    """

    def __init__(
        self,
        device: Device,
        worker_count: int | None,
        sandbox: bool,
        *,
        visible_gpus: str | None = None,
        cpu_count: int | None = None,
    ) -> None:
        if visible_gpus is None:
            visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._key: Hashable = (visible_gpus, sandbox) if device == "cuda" else object()
        self._open_pools = partial(
            open_pools,
            device,
            worker_count,
            sandbox,
            cpu_count,
            use_standby_workers=True,
            visible_gpus=visible_gpus,
        )
        self._is_closed = False
        self._registry: _Registry | None = None
        self.get_pools()

    def get_pools(self) -> list[Pool]:
        """Return the pools.

        Raises:
            UsageError: The group is closed.
            UnavailableError: This process is a forked child, and its pools cannot start.
        """
        return self._get_open_pools().pools

    @contextmanager
    def use_pool(self) -> Iterator[Pool]:
        """Yield the pool with the fewest active calls per worker. The exceptions are those of `get_pools`."""
        shared, lock = self._get_open_pools(), _get_registry().lock
        with lock:
            pool = min(shared.pools, key=lambda pool: shared.call_counts[pool] / pool.worker_count)
            shared.call_counts[pool] += 1
        try:
            yield pool
        finally:
            with lock:
                shared.call_counts[pool] -= 1

    def close(self) -> None:
        """Terminate the workers, unless another group shares them. Further calls have no effect."""
        with _get_registry().lock:
            self._is_closed = True
            self._finalizer()

    def _get_open_pools(self) -> _OpenPools:
        registry = _get_registry()
        with registry.lock:
            if self._is_closed:
                raise UsageError("This Grader is closed. Create a new Grader.")
            if self._key not in registry.open_pools:
                registry.open_pools[self._key] = self._start_pools()
            shared = registry.open_pools[self._key]
            if self._registry is not registry:
                self._registry = registry
                shared.group_count += 1
                self._finalizer = weakref.finalize(self, registry.release_pools, self._key)
            return shared

    def _start_pools(self) -> _OpenPools:
        with ExitStack() as stack:
            claims = stack.enter_context(ExitStack())  # They are released after the workers have exited.
            pools = stack.enter_context(self._open_pools())
            for pool in pools:
                if pool.gpu_uuid:
                    claims.enter_context(claim_gpu(pool.gpu_uuid, f"{pool.gpu} ({pool.environment.gpu})"))
            for pool in pools:
                pool.standby_workers.start_missing_workers()
            return _OpenPools(pools, stack.pop_all())


@contextmanager
def claim_gpu(gpu_uuid: str, display_name: str) -> Iterator[None]:
    """Hold a claim on a GPU against all other claims in this network namespace.

    The claim is the address of an abstract socket. It needs no directory that all users can write to, and
    Linux releases it however the process ends. The socket accepts no connections.

    Raises:
        UnavailableError: The GPU is already claimed.
    """
    with close_on_fork(socket.socket(socket.AF_UNIX)) as claim:
        try:
            claim.bind(f"\0kcur-gpu-{gpu_uuid}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise UnavailableError(
                f"Another Grader already uses GPU {display_name}, and two Graders would exhaust its memory "
                "and distort each other's timings. To grade from several processes, run `kcur serve` once, "
                "and use RemoteGrader(url) or the reward option `url` in each process. Or give each Grader "
                "different GPUs with `gpus` or CUDA_VISIBLE_DEVICES."
            ) from None
        yield
