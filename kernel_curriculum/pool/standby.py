"""The workers that are started in advance, because each candidate needs a new process."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..errors import UnavailableError
from ..ipc.jobs import EmptyResult, JobResult, WarmUpJob
from .lease import Lease
from .worker_handle import WorkerHandle

_WARM_UP_TIMEOUT_SECONDS = 120
_WARM_UP_MEMORY_BYTES = 2**30
_TRITON_LIBRARY_PATTERN = ".triton/cache/*/*.so"


def warm_up_worker(worker: WorkerHandle) -> JobResult:
    """Make a worker compile and launch a Triton kernel that is known to be correct."""
    return Lease(worker, _WARM_UP_MEMORY_BYTES, thread_count=1).run_job(WarmUpJob(), _WARM_UP_TIMEOUT_SECONDS)


class StandbyWorkers:
    """Up to `worker_count` workers that have run no task or candidate code. All methods are thread-safe."""

    def __init__(self, spawn_worker: Callable[[], WorkerHandle], worker_count: int) -> None:
        self._spawn_worker = spawn_worker
        self._ready_workers: deque[WorkerHandle] = deque()
        self._vacancies = threading.Semaphore(worker_count)
        # The libraries that Triton built in a warm-up, by relative path. Later workers start with a copy.
        self._triton_libraries: dict[Path, bytes] = {}

    def pop_worker(self) -> WorkerHandle | None:
        """Return a standby worker without blocking, or None if no worker is ready."""
        worker = None
        with suppress(IndexError):
            worker = self._ready_workers.popleft()
            self._vacancies.release()
        self.start_missing_workers()
        return worker

    def start_missing_workers(self) -> None:
        """Start a worker in the background for each one that was used or could not start."""
        # Counted first, because a worker that cannot start releases its vacancy again.
        vacancy_count = sum(iter(lambda: self._vacancies.acquire(blocking=False), False))
        for _ in range(vacancy_count):
            threading.Thread(target=self._fill_vacancy, daemon=True).start()

    def _fill_vacancy(self) -> None:
        try:
            self._ready_workers.append(self._prepare_worker())
        except (UnavailableError, OSError):
            # The next caller spawns a worker itself, and receives the error if it persists.
            self._vacancies.release()

    def _prepare_worker(self) -> WorkerHandle:
        worker = self._spawn_worker()
        directory = worker.scratch_directory
        try:
            for relative_path, content in self._triton_libraries.items():
                (directory / relative_path).parent.mkdir(parents=True)
                (directory / relative_path).write_bytes(content)
            # A worker whose warm-up failed can still run the candidates that do not use Triton.
            if isinstance(warm_up_worker(worker), EmptyResult) and not self._triton_libraries:
                paths = directory.glob(_TRITON_LIBRARY_PATTERN)
                self._triton_libraries = {path.relative_to(directory): path.read_bytes() for path in paths}
        except OSError:
            worker.close()
            raise
        return worker
