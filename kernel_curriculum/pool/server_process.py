"""One fork server process, and the parent's requests to it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import UnavailableError
from ..ipc.channel import Channel, start_countdown
from ..ipc.messages import LimitRequest, ReapRequest, ResourceLimits, SpawnRequest, VisibleGpus, WorkerExit
from ..ipc.scratch import remove_directory
from .sandbox_policy import build_worker_environment, get_import_paths

STARTUP_TIMEOUT_SECONDS = 300
_EXIT_TIMEOUT_SECONDS = 30
_REAP_INTERVAL_SECONDS = 0.005
# The arguments are those of `run_fork_server`, followed by the entries of `sys.path`.
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[4:];"
    "from kernel_curriculum.worker.fork_server import run_fork_server;"
    "run_fork_server(int(sys.argv[1]), sys.argv[2], sys.argv[3] == 'True')"
)

_uninherited_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_on_fork(connection: socket.socket) -> socket.socket:
    """Return `connection`, and close it in any forked child, which would otherwise keep it open."""
    _uninherited_sockets.add(connection)
    return connection


def create_socket_pair() -> tuple[socket.socket, socket.socket]:
    first, second = map(close_on_fork, socket.socketpair())
    return first, second


def _close_inherited_sockets() -> None:
    for connection in list(_uninherited_sockets):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)


class ServerProcess:
    """A running fork server. Its methods are thread-safe.

    Args:
        scratch_directory: An empty directory, which is deleted together with the server.
        visible_gpus: The value of `CUDA_VISIBLE_DEVICES`, or None to inherit it.
        preload_compilers: The argument of `run_fork_server`.
    """

    def __init__(self, scratch_directory: Path, visible_gpus: str | None, preload_compilers: bool) -> None:
        self.scratch_directory = scratch_directory
        self._channel_lock = threading.Lock()
        self._visible_gpus: VisibleGpus | None = None
        self._worker_pids: set[int] = set()
        log_path = scratch_directory / "log"
        parent_socket, child_socket = create_socket_pair()
        arguments = [child_socket.fileno(), scratch_directory, preload_compilers, *get_import_paths()]
        with child_socket, log_path.open("wb") as log_file:
            # Opened first, because a failing fork server deletes the scratch directory.
            self._log_file = log_path.open("rb")
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[child_socket.fileno()],
                cwd=scratch_directory,
                env=build_worker_environment(scratch_directory, visible_gpus),
                start_new_session=True,
            )
        self._channel = Channel(parent_socket)
        self._exit_watcher = threading.Thread(target=self._kill_workers_on_exit, daemon=True)
        self._exit_watcher.start()

    @property
    def is_running(self) -> bool:
        return self._exit_watcher.is_alive()

    def get_visible_gpus(self) -> VisibleGpus:
        """Return the server's first message.

        Raises:
            UnavailableError: The server could not start.
        """
        if self._visible_gpus is None:
            try:
                with self._use_channel() as channel:
                    countdown = start_countdown(STARTUP_TIMEOUT_SECONDS)
                    self._visible_gpus = self._visible_gpus or channel.receive(VisibleGpus, countdown)
            except EOFError:
                raise self.create_startup_error() from None
        assert self._visible_gpus is not None
        return self._visible_gpus

    def fork_worker(self, request: SpawnRequest, descriptors: list[int]) -> int:
        """Start a worker that inherits `descriptors`, and return its pid.

        Raises:
            EOFError: The server has exited.
        """
        with self._use_channel() as channel:
            channel.send(request)
            for descriptor in descriptors:
                channel.send_descriptor(descriptor)
            pid: int = channel.receive(int, start_countdown(STARTUP_TIMEOUT_SECONDS))
            self._worker_pids.add(pid)
        return pid

    def set_limits(self, pid: int, limits: ResourceLimits) -> None:
        with self._use_channel() as channel:
            channel.send(LimitRequest(pid, limits))

    def signal_worker(self, pid: int, signal_number: int, *, include_descendants: bool = False) -> None:
        """Send a signal to a worker, unless it has been reaped and another process may have its pid."""
        if pid in self._worker_pids:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(-pid if include_descendants else pid, signal_number)

    def kill_worker(self, pid: int) -> WorkerExit | None:
        """Kill a worker and its descendants, and wait until they have exited and their memory is free.

        Returns:
            How the worker ended, or None if the server has exited or did not report it in time.
        """
        self.signal_worker(pid, signal.SIGKILL, include_descendants=True)
        self._worker_pids.discard(pid)
        countdown = start_countdown(_EXIT_TIMEOUT_SECONDS)
        with suppress(EOFError):
            while countdown() > 0:
                with self._use_channel() as channel:
                    channel.send(ReapRequest(pid))
                    worker_exit: WorkerExit | None = channel.receive(
                        WorkerExit | None, start_countdown(STARTUP_TIMEOUT_SECONDS)
                    )
                if worker_exit:
                    return worker_exit
                time.sleep(_REAP_INTERVAL_SECONDS)
        return None

    def close(self) -> None:
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        if self._visible_gpus is None:
            self._process.kill()  # The server is still importing torch, and has no workers to clean up.
        self._exit_watcher.join(_EXIT_TIMEOUT_SECONDS)
        self._channel.connection.close()
        self._log_file.close()
        remove_directory(self.scratch_directory)

    def create_startup_error(self) -> UnavailableError:
        log_tail = b"" if self._log_file.closed else self._log_file.read()[-1000:]
        log_lines = log_tail.decode(errors="replace").strip().splitlines()
        cause = log_lines[-1] if log_lines else "the process was terminated"
        return UnavailableError(
            f"A worker could not start: {cause}. Check that `import torch` works in this environment."
        )

    @contextmanager
    def _use_channel(self) -> Iterator[Channel]:
        """Lock the channel for one exchange, and raise `EOFError` if the server has failed."""
        with self._channel_lock:
            try:
                yield self._channel
            except BaseException as error:
                # The channel is out of step after any interrupted exchange, so this server must exit.
                with suppress(OSError):
                    self._channel.connection.shutdown(socket.SHUT_RDWR)
                if not isinstance(error, EOFError | OSError):
                    raise
                self._exit_watcher.join(_EXIT_TIMEOUT_SECONDS)
                self._process.kill()
                raise EOFError from error

    def _kill_workers_on_exit(self) -> None:
        """Kill the workers' descendants if the server was killed before it could."""
        if self._process.wait():
            for pid in list(self._worker_pids):
                self.signal_worker(pid, signal.SIGKILL, include_descendants=True)
        self._worker_pids.clear()
