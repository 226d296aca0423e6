"""`env`: reports the packages, compilers, GPUs and sandbox support of this machine."""

import platform
from contextlib import closing
from importlib import metadata

from msgspec import Struct

from ..errors import UnavailableError
from ..pool.fork_server_client import ForkServerClient
from ..pool.sandbox_policy import is_executable_installed
from ..version import __version__

_REPORTED_PACKAGES = ("torch", "triton", "pyarrow", "huggingface_hub", "datasets", "ray")
_REPORTED_COMPILERS = ("c++", "nvcc", "ninja")


class GpuInfo(Struct, frozen=True):
    """A GPU's model name, driver version, CUDA version and free memory."""

    name: str | None
    driver: str | None
    cuda: str | None
    free_bytes: int


class MachineInfo(Struct, frozen=True, kw_only=True):
    """The result of `env`.

    Attributes:
        kcur: The version of kernel-curriculum.
        python: The version of Python.
        system: The operating system, its release and the CPU architecture.
        packages: The version of each relevant package, or None if it is not installed.
        compilers: Whether each build tool is installed.
        gpus: The GPUs that a worker could open.
        why_no_gpu: The reason why no GPU is usable, or None.
        sandbox: Whether workers can apply the sandbox.
        why_no_sandbox: The reason why `sandbox` is False, or None.
    """

    kcur: str
    python: str
    system: str
    packages: dict[str, str | None]
    compilers: dict[str, bool]
    gpus: list[GpuInfo]
    why_no_gpu: str | None
    sandbox: bool
    why_no_sandbox: str | None


def env() -> MachineInfo:
    """Report what this machine can run, by starting a sandboxed CPU worker and one worker on each GPU.

    Returns:
        The versions, compilers, GPUs and sandbox support. An unavailable GPU or sandbox is reported there and
        raises no exception.
    """
    gpus: list[GpuInfo] = []
    no_gpu_reason = no_sandbox_reason = None
    try:
        with closing(ForkServerClient(sandbox=True)) as fork_server:
            try:
                fork_server.spawn_worker("cpu", None).close()
            except UnavailableError as error:
                no_sandbox_reason = str(error)
                fork_server.readable_paths = None  # These workers run no task code, so they need no sandbox.
            visible_gpus = fork_server.get_visible_gpus()
            for gpu in visible_gpus.gpus:
                gpus.append(_query_gpu(fork_server, gpu))
            no_gpu_reason = None if gpus else visible_gpus.no_gpu_reason
    except UnavailableError as error:
        no_gpu_reason = str(error)
        if no_sandbox_reason is None and not _get_package_version("torch"):
            no_sandbox_reason = no_gpu_reason
    return MachineInfo(
        kcur=__version__,
        python=platform.python_version(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        packages={name: _get_package_version(name) for name in _REPORTED_PACKAGES},
        compilers={name: is_executable_installed(name) for name in _REPORTED_COMPILERS},
        gpus=gpus,
        why_no_gpu=no_gpu_reason,
        sandbox=no_sandbox_reason is None,
        why_no_sandbox=no_sandbox_reason,
    )


def _query_gpu(fork_server: ForkServerClient, gpu: str) -> GpuInfo:
    with fork_server.spawn_worker("cuda", gpu) as worker:
        environment = worker.device_info.environment
        return GpuInfo(
            environment.gpu, environment.driver, environment.cuda, worker.device_info.free_memory_bytes
        )


def _get_package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
