"""The messages that start and reap workers, and those that are exchanged while a job runs."""

from typing import Literal

from ..findings.records import Device, Environment, Mode
from .channel import Message
from .jobs import CompileJob, Job, JobResult

DeviceAccess = Literal["none", "shared", "exclusive"]
"""How a worker holds the device lock: not at all, together with other workers, or as the only holder."""

PAUSE_BYTE, RESUME_BYTE = b"p", b"r"
"""What the parent sends on a worker's pause socket. The worker echoes each `PAUSE_BYTE` once it is idle."""


class VisibleGpus(Message):
    """The fork server's first message.

    Attributes:
        gpus: Each GPU's `CUDA_VISIBLE_DEVICES` entry.
        no_gpu_reason: The explanation to display if `gpus` is empty.
    """

    gpus: list[str]
    no_gpu_reason: str = ""


class SpawnRequest(Message):
    """Asks the fork server for a worker. Its job socket and pause socket follow, and the reply is its pid.

    Attributes:
        gpu: The worker's `CUDA_VISIBLE_DEVICES` value, or None for no GPU.
        scratch_directory: The only directory that the sandbox lets the worker write to.
        readable_paths: The paths that the sandbox lets the worker read, or None to disable the sandbox.
    """

    device: Device
    gpu: str | None
    scratch_directory: str
    readable_paths: list[str] | None


class ResourceLimits(Message):
    """What a worker and its descendants may use in total. The fork server kills them if they exceed it.

    Attributes:
        host_memory_bytes: Anonymous and shared memory, and open files outside the scratch directory that
            have no name, such as those of `memfd_create`.
        disk_bytes: The files in the scratch directory, including deleted ones that are still open.
        file_count: The files and directories in the scratch directory, plus the open file descriptors.
    """

    host_memory_bytes: int
    disk_bytes: int
    file_count: int
    process_count: int
    thread_count: int


class LimitRequest(Message):
    """Asks the fork server to enforce `limits` on a worker from now on. There is no reply."""

    pid: int
    limits: ResourceLimits


class ReapRequest(Message):
    """Asks the fork server to kill a worker. The reply is `WorkerExit`, or None while a process remains."""

    pid: int


class WorkerExit(Message):
    """How a worker ended. `violation` describes the resource limit for which it was killed, if any."""

    exit_code: int
    violation: str | None = None


class WorkerReady(Message):
    """A worker's first message if it started successfully.

    Attributes:
        free_memory_bytes: The available memory of the worker's device.
        architecture: The GPU's architecture in the format of `TORCH_CUDA_ARCH_LIST`.
        gpu_uuid: Identifies the GPU regardless of `CUDA_VISIBLE_DEVICES`.
        can_pause: The worker serves pause requests. Otherwise, others wait until it releases the device lock.
    """

    environment: Environment
    free_memory_bytes: int
    architecture: str | None = None
    gpu_uuid: str | None = None
    can_pause: bool = False


class WorkerStartupError(Message):
    """A worker's first message if it cannot apply the sandbox or open the device."""

    message: str


class PhaseUpdate(Message):
    """Reports the job's current phase, so that the parent can attribute a crash or a timeout to it."""

    name: str
    mode: Mode | None = None


class LockRequest(Message):
    """Releases the device lock and acquires it with `access`. The parent echoes it once that is done."""

    access: DeviceAccess


class CompileRequest(Message):
    """Asks the parent to compile an extension. The reply is a `CompiledExtension` or a `JobFailure`."""

    job: CompileJob


class JobRequest(Message):
    """A job and its resource limits.

    Attributes:
        memory_limit_bytes: The device memory that the job may allocate.
        thread_count: The number of CPU threads that torch may use.
        has_file: A file descriptor follows this message.
        can_increase_memory: The parent can retry the job with a higher memory limit.
    """

    job: Job
    memory_limit_bytes: int
    thread_count: int
    has_file: bool = False
    can_increase_memory: bool = False


class JobResponse(Message):
    """A job's result.

    Attributes:
        needs_restart: The process may be contaminated and must not be reused.
        has_session: The worker keeps the job's state for the next job, so no other caller may use it.
    """

    result: JobResult
    needs_restart: bool
    has_session: bool = False
