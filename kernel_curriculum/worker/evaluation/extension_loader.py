"""The replacement for `load_inline` in a candidate's process.

It requests the compiled library from the parent, so that a candidate never has access to the extension cache.
"""

import importlib.util
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from ...ipc.jobs import CompiledExtension, CompileJob, JobFailure
from ...ipc.messages import CompileRequest
from ..runtime.errors import CompileError
from ..runtime.job_context import JobContext


class ExtensionLoader:
    """Replaces `torch.utils.cpp_extension.load_inline` with its own method when it is constructed.

    Attributes:
        spills_by_kernel: The local memory of each kernel in the extensions loaded so far.
    """

    def __init__(self, context: JobContext, architecture: str | None) -> None:
        from torch.utils import cpp_extension

        self.context = context
        self.spills_by_kernel: dict[str, int] = {}
        self._extension_cache: dict[str, object] = {}
        cpp_extension.load_inline = self.load_inline
        if architecture:
            # `cpp_extension.load` is not replaced, and compiles in this process.
            os.environ["TORCH_CUDA_ARCH_LIST"] = architecture

    def load_inline(
        self,
        name: str,
        cpp_sources: str | list[str],
        cuda_sources: str | list[str] | None = None,
        sycl_sources: object = None,
        functions: str | list[str] | dict[str, str] | None = None,
        extra_cflags: list[str] | None = None,
        extra_cuda_cflags: list[str] | None = None,
        extra_sycl_cflags: object = None,
        extra_ldflags: list[str] | None = None,
        extra_include_paths: list[str] | None = None,
        build_directory: object = None,
        verbose: object = False,
        with_cuda: bool | None = None,
        with_sycl: object = None,
        is_python_module: bool = True,
        with_pytorch_error_handling: bool = True,
        keep_intermediates: object = True,
        use_pch: object = False,
        no_implicit_headers: bool = False,
    ) -> object:
        """Compile and load an extension. The parameters are those of torch's function, in the same order."""
        if functions is not None and not isinstance(functions, dict):
            functions = {function: function for function in _convert_to_strings(functions)}
        job = CompileJob(
            name=str(name),
            cpp_sources=_convert_to_strings(cpp_sources),
            cuda_sources=_convert_to_strings(cuda_sources),
            functions=functions,
            cflags=_convert_to_strings(extra_cflags),
            cuda_cflags=_convert_to_strings(extra_cuda_cflags),
            ldflags=_convert_to_strings(extra_ldflags),
            include_paths=_convert_to_strings(extra_include_paths),
            with_cuda=bool(with_cuda or cuda_sources),
            with_pytorch_error_handling=bool(with_pytorch_error_handling),
            no_implicit_headers=bool(no_implicit_headers),
        )
        if (key := repr((job, is_python_module))) not in self._extension_cache:
            self._extension_cache[key] = self._load_extension(job, is_python_module)
        return self._extension_cache[key]

    def _load_extension(self, job: CompileJob, is_python_module: bool) -> object:
        self.context.channel.send(CompileRequest(job))
        result = self.context.channel.receive(CompiledExtension | JobFailure)
        if isinstance(result, JobFailure):
            raise CompileError(result.failure.message)
        self.spills_by_kernel |= result.spills_by_kernel
        library_path = Path(tempfile.mkdtemp()) / "extension.so"
        library_path.write_bytes(result.library)
        if not is_python_module:
            torch.ops.load_library(str(library_path))
            return str(library_path)
        spec = importlib.util.spec_from_file_location(job.name, library_path)
        assert spec and spec.loader
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError as error:  # A function that is declared but not defined fails only at load time.
            raise CompileError(str(error)) from None
        return module


def _convert_to_strings(value: str | Iterable[object] | None) -> tuple[str, ...]:
    if value is None or value == "":
        return ()
    return (value,) if isinstance(value, str) else tuple(map(str, value))
