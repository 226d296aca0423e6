"""The state that a worker shares with its job handlers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ...findings.records import Device, Mode
from ...ipc.channel import Channel
from ...ipc.messages import DeviceAccess, LockRequest, PhaseUpdate
from .device import synchronize_device


@dataclass
class JobContext:
    """The current job's resources and its connection to the parent.

    Attributes:
        job_directory: The job's temporary working directory.
        memory_limit_bytes: The device memory that the job may allocate.
        phase: The phase that was last reported to the parent.
        program_paths: The source files of the job's programs, which identify their frames in a traceback.
        needs_restart: A program may have changed the process in a way that no check detects.
        output_file: The file or socket that was sent with the request.
        session: The state that a job keeps for the following jobs. While it is not None, the worker keeps
            `job_directory` and `program_paths`, and does not clean up.
    """

    channel: Channel
    device: Device
    job_directory: Path = field(default_factory=Path)
    memory_limit_bytes: int = 0
    phase: PhaseUpdate = field(default_factory=lambda: PhaseUpdate("start"))
    program_paths: set[str] = field(default_factory=set)
    needs_restart: bool = False
    output_file: BinaryIO | None = None
    session: Any = None
    _is_phase_held: bool = False

    def set_phase(self, name: str, mode: Mode | None = None) -> None:
        """Report the phase to the parent if it has changed."""
        if not self._is_phase_held and (phase := PhaseUpdate(name, mode)) != self.phase:
            self.phase = phase
            self.channel.send(phase)

    @contextmanager
    def hold_phase(self, name: str) -> Iterator[None]:
        """Report `name`, and no other phase while the context is active."""
        self.set_phase(name)
        self._is_phase_held = True
        try:
            yield
        finally:
            self._is_phase_held = False

    @contextmanager
    def lock_device(self, access: DeviceAccess) -> Iterator[None]:
        """Acquire the device lock, and release it once the device is idle.

        After an exception, the parent releases the lock when the job ends.
        """
        self._request_access(access)
        yield
        synchronize_device(self.device)
        self._request_access("none")

    def _request_access(self, access: DeviceAccess) -> None:
        self.channel.send(LockRequest(access))
        self.channel.receive(LockRequest)
