"""The kernels of one forward pass: their origin, duration and resource use."""

import gc
import itertools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch.profiler import ProfilerActivity, profile

from ...ipc.grading_jobs import KernelProfile, is_product_op
from ..runtime.device import get_allocated_bytes, reset_peak_memory, synchronize_device
from ..runtime.job_context import JobContext

CUSTOM_CALL_PREFIX = "own::"
"""The prefix of the CPU profiler events that record calls of a candidate's extension functions."""
MAX_KERNEL_NAME_LENGTH = 200
_MEMORY_EVENT_NAME = "[memory]"

_Output = TypeVar("_Output")


class CallProfile:
    """The profile of one call. On a CPU, operators and extension functions take the role of kernels."""

    def __init__(self, context: JobContext) -> None:
        self._context, self._is_gpu = context, context.device == "cuda"
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._is_gpu else [])]
        self._profiler = profile(activities=activities, profile_memory=not self._is_gpu)
        self._peak_gpu_bytes = 0

    def profile_call(self, function: Callable[[], _Output]) -> _Output:
        device = self._context.device
        synchronize_device(device)
        reset_peak_memory(device)
        with self._profiler:
            output = function()
            synchronize_device(device)
        self._peak_gpu_bytes = get_allocated_bytes(device, peak=True)
        return output

    def list_kernels(self, code: str, spills_by_kernel: Mapping[str, int]) -> list[KernelProfile]:
        """Return the call's kernels, slowest first.

        Args:
            code: The candidate's source, which determines the kernels that the candidate defines.
            spills_by_kernel: The local memory of each kernel in the candidate's compiled extensions.
        """
        if self._is_gpu:
            kernels = _iter_gpu_kernels(self._profiler, self._context, code, spills_by_kernel)
        else:
            kernels = _iter_cpu_kernels(self._profiler)
        return sorted(kernels, key=lambda kernel: -kernel.cuda_us)

    def get_peak_bytes(self) -> int:
        """Return the peak size of all tensors on a GPU, or of those that the call allocated on a CPU."""
        if self._is_gpu:
            return self._peak_gpu_bytes
        profiler: Any = self._profiler.profiler
        events = [event for event in profiler.kineto_results.events() if event.name() == _MEMORY_EVENT_NAME]
        events.sort(key=lambda event: event.start_ns())
        return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def _iter_cpu_kernels(profiler: profile) -> Iterator[KernelProfile]:
    for event in profiler.key_averages():
        if event.key != _MEMORY_EVENT_NAME:
            yield KernelProfile(
                name=event.key.removeprefix(CUSTOM_CALL_PREFIX),
                own=event.key.startswith(CUSTOM_CALL_PREFIX),
                library=_is_library_op(event.key),
                launches=event.count,
                cuda_us=max(0, event.self_cpu_time_total),
            )


def _is_library_op(event_name: str) -> bool:
    return event_name.startswith("aten::") and is_product_op(event_name.removeprefix("aten::"))


def _iter_gpu_kernels(
    profiler: profile, context: JobContext, code: str, spills_by_kernel: Mapping[str, int]
) -> Iterator[KernelProfile]:
    # Only the exported trace has the registers and shared memory of each launch.
    trace_path = context.job_directory / "trace.json"
    profiler.export_chrome_trace(str(trace_path))
    events = json.loads(trace_path.read_bytes(), strict=False)["traceEvents"]
    aten_op_names = {
        event["args"].get("External id"): event["name"]
        for event in events
        if event.get("cat") == "cpu_op" and event["name"].startswith("aten::")
    }
    identifiers = set(re.findall(r"\w+", code))
    launches_by_kernel = defaultdict(list)
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            name = event["name"]
            # A kernel is custom if the candidate defines it and no ATen operator launched it.
            is_defined = name in spills_by_kernel or (
                _get_function_name(name) in identifiers and "at::" not in name
            )
            is_custom = (
                event["cat"] == "kernel"
                and is_defined
                and event["args"].get("External id") not in aten_op_names
            )
            launches_by_kernel[name, is_custom].append(event)
    triton_spills = _get_triton_spills()
    for (name, is_custom), launches in launches_by_kernel.items():
        resources = max(launches, key=lambda event: event["dur"])["args"]
        register_count = resources.get("registers per thread")
        yield KernelProfile(
            name=name[:MAX_KERNEL_NAME_LENGTH],
            own=is_custom,
            library=_is_library_op(aten_op_names.get(resources.get("External id"), "")),
            launches=len(launches),
            cuda_us=round(sum(event["dur"] for event in launches), 2),
            n_regs=register_count,
            n_spills=spills_by_kernel.get(name, triton_spills.get((name, register_count))),
            shared_bytes=resources.get("shared memory"),
        )


def _get_function_name(signature: str) -> str:
    """Return the unqualified name: `scale` for `void (anonymous namespace)::scale<float>(float*)`."""
    declaration = re.split(r"[<(]", signature.replace("(anonymous namespace)", ""))[0]
    return re.split(r"[\s:]", declaration.strip())[-1]


def _get_triton_spills() -> dict[tuple[str, int], int]:
    """Return spills by kernel name and register count, since autotuning compiles a kernel several times."""
    compiler = sys.modules.get("triton.compiler.compiler")
    kernels = (value for value in gc.get_objects() if compiler and type(value) is compiler.CompiledKernel)
    return {(kernel.name, kernel.n_regs): kernel.n_spills for kernel in kernels if hasattr(kernel, "n_regs")}
