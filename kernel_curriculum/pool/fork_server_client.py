"""The parent process's handle on the fork server, which it restarts if the server is killed."""

import itertools
import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ..errors import UnavailableError
from ..findings.records import Device
from ..ipc.messages import SpawnRequest, VisibleGpus
from ..ipc.scratch import remove_directory
from .sandbox_policy import LimitPolicy, get_readable_paths
from .server_process import ServerProcess, create_socket_pair
from .worker_handle import WorkerHandle

_REQUIRED_PACKAGES = ("torch", "numpy", "psutil")
_MAX_SPAWN_ATTEMPTS = 3


class ForkServerClient:
    """Starts a process that imports torch once, and forks workers from it. `close` terminates them all.

    Args:
        sandbox: Whether workers apply the sandbox.
        visible_gpus: The value of `CUDA_VISIBLE_DEVICES`, or None to inherit it.
        preload_compilers: Start more slowly, so that each worker is ready to compile a kernel sooner.

    Attributes:
        readable_paths: The paths that new workers may read, or None if they are not sandboxed.
        limit_policy: The resource limits of new workers.
        scratch_directory: The temporary directory that contains each worker's own directory.
    """

    def __init__(
        self, sandbox: bool, visible_gpus: str | None = None, *, preload_compilers: bool = False
    ) -> None:
        if os.name != "posix":
            raise UnavailableError("Running tasks requires Linux or macOS. On Windows, use WSL 2.")
        if missing_packages := [name for name in _REQUIRED_PACKAGES if find_spec(name) is None]:
            raise UnavailableError(
                f"Running tasks requires {missing_packages[0]}, which is not installed. Install the extra "
                "`verify`: run pip install '.[verify]' in a clone of kernel-curriculum."
            )
        self.readable_paths = get_readable_paths() if sandbox else None
        self.limit_policy = LimitPolicy()
        self._server_options = visible_gpus, preload_compilers
        self._owner_pid = os.getpid()
        self._worker_ids = itertools.count()
        self._restart_lock = threading.Lock()
        self._is_closed = False
        self._server = self._start_server()

    @property
    def scratch_directory(self) -> Path:
        return self._server.scratch_directory

    @property
    def is_running(self) -> bool:
        """Whether workers can be spawned: the client is open, and this process is not a fork of its owner."""
        return not self._is_closed and os.getpid() == self._owner_pid

    def get_visible_gpus(self) -> VisibleGpus:
        """Return the GPUs that workers can use. The first call blocks until the server has imported torch."""
        return self._server.get_visible_gpus()

    def spawn_worker(
        self, device: Device, gpu: str | None, extra_readable_paths: Sequence[Path] = ()
    ) -> WorkerHandle:
        """Fork a worker and wait until it is ready.

        Args:
            device: The device type that the worker opens.
            gpu: An entry of `get_visible_gpus().gpus`, or None if `device` is not "cuda".
            extra_readable_paths: Paths that this worker may read in addition to `readable_paths`.

        Raises:
            UnavailableError: The worker cannot start, apply the sandbox or open the device.
        """
        readable_paths = self.readable_paths and [*self.readable_paths, *map(str, extra_readable_paths)]
        try:
            for _ in range(_MAX_SPAWN_ATTEMPTS):
                server = self._get_running_server()
                directory = server.scratch_directory / str(next(self._worker_ids))
                with suppress(EOFError):  # The worker or the server was killed during the startup.
                    return self._start_worker(
                        server, SpawnRequest(device, gpu, str(directory), readable_paths)
                    )
        except OSError as error:
            raise UnavailableError(f"A worker could not start: {str(error) or 'it timed out'}.") from None
        raise server.create_startup_error()

    def close(self) -> None:
        """Terminate the server and its workers, and delete their files. In a forked child, do nothing."""
        if self.is_running:
            self._is_closed = True
            with self._restart_lock:
                self._server.close()

    def _start_server(self) -> ServerProcess:
        return ServerProcess(Path(tempfile.mkdtemp(prefix="kcur-")), *self._server_options)

    def _get_running_server(self) -> ServerProcess:
        with self._restart_lock:
            if not self.is_running:
                raise UnavailableError("The workers have been closed.")
            if not self._server.is_running or not self.scratch_directory.exists():
                self._server.close()
                self._server = self._start_server()
            return self._server

    def _start_worker(self, server: ServerProcess, request: SpawnRequest) -> WorkerHandle:
        server.get_visible_gpus()  # This message precedes every reply on the channel.
        directory = Path(request.scratch_directory)
        directory.mkdir()
        job_socket, child_job_socket = create_socket_pair()
        pause_socket, child_pause_socket = create_socket_pair()
        try:
            with child_job_socket, child_pause_socket:
                pid = server.fork_worker(request, [child_job_socket.fileno(), child_pause_socket.fileno()])
        except BaseException:
            job_socket.close()
            pause_socket.close()
            remove_directory(directory)
            raise
        worker = WorkerHandle(server, pid, job_socket, pause_socket, directory, self.limit_policy)
        try:
            worker.wait_until_ready()
        except BaseException:
            worker.close()
            raise
        return worker
