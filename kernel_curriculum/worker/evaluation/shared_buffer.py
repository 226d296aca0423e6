"""Memory that the checker creates and the runner maps, on the GPU if the driver can share it."""

import fcntl
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...ipc.channel import Channel
from ...ipc.grading_jobs import BufferInfo

# A multiple of the page size, and of the granularity of CUDA's virtual memory functions.
_GRANULARITY_BYTES = 2 * 2**20
# A kernel may read slightly past the end of a tensor, which torch's allocator tolerates too.
_PADDING_BYTES = 2**16


class SharedBuffer:
    """One process's mapping of a buffer. Its memory is freed once neither process has a tensor in it.

    Args:
        channel: The socket between the two workers, on which the buffer's descriptor is passed.

    Attributes:
        info: Identifies the current buffer.
        data: The buffer's bytes.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.info = BufferInfo(0, is_on_gpu=False)
        self.data = torch.empty(0, dtype=torch.uint8, device="cpu")

    def reserve_bytes(self, byte_count: int, on_gpu: bool) -> None:
        """In the checker: if the buffer is too small, create a larger one and send its descriptor."""
        if self.info.size_bytes and byte_count <= self.info.size_bytes:
            return
        size_bytes = -(-(byte_count + _PADDING_BYTES) // _GRANULARITY_BYTES) * _GRANULARITY_BYTES
        info = BufferInfo(size_bytes, on_gpu)
        del self.data
        descriptor = _create_gpu_memory(size_bytes) if info.is_on_gpu else _create_host_memory(size_bytes)
        try:
            self._map_descriptor(descriptor, info)
            if info.is_on_gpu:
                # The driver can reuse memory in which this process held an expected output.
                self.data.zero_()
                torch.cuda.synchronize()
            with suppress(EOFError):  # The runner has closed the socket, and its next job fails.
                self._channel.send_descriptor(descriptor)
        finally:
            os.close(descriptor)

    def update_mapping(self, info: BufferInfo) -> None:
        """In the runner: map the buffer that `info` identifies, if it is not the current one."""
        if info != self.info:
            del self.data
            descriptor = self._channel.receive_descriptor()
            try:
                self._map_descriptor(descriptor, info)
            finally:
                os.close(descriptor)

    def _map_descriptor(self, descriptor: int, info: BufferInfo) -> None:
        if info.is_on_gpu:
            self.data = _map_gpu_memory(descriptor, info.size_bytes)
        else:
            self.data = torch.frombuffer(mmap.mmap(descriptor, info.size_bytes), dtype=torch.uint8)
        self.info = info


def can_share_gpu_memory() -> bool:
    """Return whether GPU memory can be exported and imported as a file descriptor."""
    try:
        descriptor = _create_gpu_memory(_GRANULARITY_BYTES)
        try:
            first, second = (_map_gpu_memory(descriptor, _GRANULARITY_BYTES) for _ in range(2))
            first.fill_(7)
            return bool(second[-1] == 7)
        finally:
            os.close(descriptor)
    except Exception:  # cuda-bindings is missing, or the driver, as on WSL, does not support it.
        return False


def _create_host_memory(size_bytes: int) -> int:
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            file.truncate(size_bytes)
            return os.dup(file.fileno())
    descriptor = os.memfd_create("kcur-buffer", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size_bytes)
    # If the runner could shrink the file, reading the mapping would crash the checker.
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return descriptor


def _create_gpu_memory(size_bytes: int) -> int:
    from cuda.bindings import driver

    handle_type = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = handle_type
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = torch.cuda.current_device()
    handle = _call_driver(driver.cuMemCreate, size_bytes, properties, 0)
    try:
        return int(_call_driver(driver.cuMemExportToShareableHandle, handle, handle_type, 0))
    finally:
        _call_driver(driver.cuMemRelease, handle)  # The descriptor keeps the memory allocated.


def _map_gpu_memory(descriptor: int, size_bytes: int) -> Tensor:
    from cuda.bindings import driver

    def unmap_memory() -> None:
        # After an illegal memory access these fail, and the process is about to be replaced.
        driver.cuCtxSynchronize()
        driver.cuMemUnmap(address, size_bytes)
        driver.cuMemAddressFree(address, size_bytes)

    handle_type = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    handle = _call_driver(driver.cuMemImportFromShareableHandle, descriptor, handle_type)
    try:
        address = _call_driver(driver.cuMemAddressReserve, size_bytes, 0, 0, 0)
        _call_driver(driver.cuMemMap, address, size_bytes, 0, handle, 0)
    finally:
        _call_driver(driver.cuMemRelease, handle)  # The mapping keeps the memory allocated.
    mapping = _GpuMapping(
        __cuda_array_interface__={
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (int(address), False),
            "version": 3,
        }
    )
    weakref.finalize(mapping, unmap_memory)
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = torch.cuda.current_device()
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _call_driver(driver.cuMemSetAccess, address, size_bytes, [access], 1)
    return torch.as_tensor(mapping, device="cuda")


class _GpuMapping(SimpleNamespace):
    """The owner of mapped GPU memory, which a tensor's storage refers to."""


def _call_driver(function: Any, *arguments: object) -> Any:
    """Call a function of the CUDA driver, and return its result, if it has one."""
    status, *results = function(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError("CUDA out of memory while allocating a shared buffer")
    if status.name != "CUDA_SUCCESS":
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
