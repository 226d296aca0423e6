"""Compilation of one C++ or CUDA extension, in a process that runs no other job.

Each source file is first compiled with the stubs of `extension_headers`. It is compiled again with torch's
real headers only if the stubs may have caused its error.
"""

import ctypes
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from ...ipc.jobs import CompiledExtension, CompileJob, EmptyResult, PrecompileHeaderJob
from ..runtime.errors import MAX_COMPILER_MESSAGE_LENGTH, CompileError
from ..runtime.job_context import JobContext
from .extension_headers import get_binding_prelude, may_be_caused_by_stub, write_stub_headers

# The names that `load_inline` gives to its files.
_CPP_OBJECT, _CUDA_OBJECT = "main.o", "cuda.cuda.o"
_SOURCES_BY_OBJECT = {_CPP_OBJECT: "main.cpp", _CUDA_OBJECT: "cuda.cu"}
# A precompiled header is valid either with or without optimization.
_PRECOMPILED_OPTIMIZATION_FLAGS = ("-O0", "-O3")
_LOAD_TIMEOUT_SECONDS = 10

_ARCHITECTURE_FLAG_PATTERN = re.compile(
    r"(?<!\S)--?(arch|gpu-architecture|gencode|generate-code|code|gpu-code)[=\s]\s*\S+"
)
# ninja prints a failed target, its command and the command's output, followed by the next status line.
_FAILED_TARGET_PATTERN = re.compile(
    r"^FAILED: (?:\[code=\d+\] )?(\S+) *\n[^\n]*\n(.*?)(?=^\[\d+/\d+\] |^ninja: |\Z)", re.M | re.S
)
_ERROR_LINE_PATTERN = re.compile(r"^.*(\b(error|fatal)\b|undefined reference|cannot find)", re.I | re.M)
_RESOURCE_USAGE_PATTERN = re.compile(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")


def handle_compile_job(job: CompileJob, context: JobContext) -> CompiledExtension:
    from torch.utils import cpp_extension

    _prepare_process(context)
    if job.with_cuda:
        _check_executables(f"{cpp_extension.CUDA_HOME}/bin/nvcc")
        os.environ["TORCH_CUDA_ARCH_LIST"] = job.architecture or ""
    if not job.name.isidentifier():
        raise CompileError(f"the extension's name, {job.name!r}, is not an identifier")
    build_directory = context.job_directory
    stub_flags = _prepare_stubs(job, build_directory)
    while logs_by_target := _build_library(job, build_directory, stub_flags):
        for target, log in logs_by_target.items():
            if target in stub_flags and may_be_caused_by_stub(
                log, build_directory / _SOURCES_BY_OBJECT[target]
            ):
                del stub_flags[target]
                continue
            first_error = _ERROR_LINE_PATTERN.search(log)
            message = log[first_error.start() if first_error else 0 :].replace(f"{build_directory}/", "")
            raise CompileError(message[:MAX_COMPILER_MESSAGE_LENGTH])
    library_path = build_directory / f"{job.name}.so"
    cuobjdump_path = f"{cpp_extension.CUDA_HOME}/bin/cuobjdump"
    spills_by_kernel = _read_spills(library_path, cuobjdump_path) if job.cuda_sources else {}
    return CompiledExtension(library_path.read_bytes(), spills_by_kernel, _find_load_error(library_path))


def handle_precompile_header_job(job: PrecompileHeaderJob, context: JobContext) -> EmptyResult:
    """Write the header that `CompileJob.precompiled_header` names, with the flags that `load_inline` uses.

    The header itself is empty. gcc reads a file in its `.gch` directory instead if one matches its flags.
    """
    _prepare_process(context)
    header_path = Path(job.header_path)
    variant_directory = header_path.with_name(f"{header_path.name}.gch")
    variant_directory.mkdir(parents=True)
    header_path.touch()
    for flag in _PRECOMPILED_OPTIMIZATION_FLAGS:
        cflags = (flag, "-UTORCH_EXTENSION_NAME", "-x", "c++-header")
        compile_job = CompileJob("prelude", (get_binding_prelude(),), cflags=cflags, no_implicit_headers=True)
        # The object file is then the precompiled header, so linking it fails.
        if log := _build_library(compile_job, context.job_directory, {}).get(_CPP_OBJECT):
            raise CompileError(log)
        shutil.move(context.job_directory / _CPP_OBJECT, variant_directory / flag)
    return EmptyResult()


def _prepare_process(context: JobContext) -> None:
    context.needs_restart = True
    context.set_phase("compile")
    _check_executables(os.environ.get("CXX", "c++"), "ninja")
    # Loading the library runs the candidate's code, which could crash this process.
    torch.ops.load_library = lambda path: None  # type: ignore[method-assign]
    os.nice(10)  # Timed calls in other workers take priority.


def _check_executables(*executables: str) -> None:
    """Raise `ModuleNotFoundError` for a missing executable, so that it is reported as a missing package."""
    for executable in executables:
        if not shutil.which(executable):
            raise ModuleNotFoundError(name=Path(executable).name)


def _prepare_stubs(job: CompileJob, build_directory: Path) -> dict[str, list[str]]:
    """Write the stub headers, and return the flags that make each object file use them."""
    flags_by_object = {}
    for target, sources in ((_CPP_OBJECT, job.cpp_sources), (_CUDA_OBJECT, job.cuda_sources)):
        source = "\n".join(sources)
        # `torch::tensor` is the only name that has a different meaning without the C++ frontend.
        if "torch::tensor" not in source:
            stub_directory = build_directory / f"{target}.headers"
            write_stub_headers(stub_directory, source, for_nvcc=target == _CUDA_OBJECT)
            flags_by_object[target] = [f"-I{stub_directory.name}"]
    if job.precompiled_header and _CPP_OBJECT in flags_by_object and not job.no_implicit_headers:
        flags_by_object[_CPP_OBJECT] += ["-include", shlex.quote(job.precompiled_header)]
    return flags_by_object


def _build_library(
    job: CompileJob, build_directory: Path, flags_by_object: dict[str, list[str]]
) -> dict[str, str]:
    """Build what is not up to date in `build_directory`, and return the log of each target that failed."""
    from torch.utils import cpp_extension

    # Otherwise torch renames an extension that the same process builds twice.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
    cuda_cflags = _ARCHITECTURE_FLAG_PATTERN.sub("", " ".join(job.cuda_cflags))
    try:
        cpp_extension.load_inline(
            job.name,
            list(job.cpp_sources),
            cuda_sources=list(job.cuda_sources),
            functions=job.functions,
            extra_cflags=[*flags_by_object.get(_CPP_OBJECT, ()), *job.cflags],
            extra_cuda_cflags=[*flags_by_object.get(_CUDA_OBJECT, ()), cuda_cflags],
            extra_ldflags=list(job.ldflags),
            extra_include_paths=list(job.include_paths),
            build_directory=str(build_directory),
            with_cuda=job.with_cuda,
            is_python_module=False,
            with_pytorch_error_handling=job.with_pytorch_error_handling,
            no_implicit_headers=job.no_implicit_headers,
        )
    except RuntimeError as error:
        return dict(_FAILED_TARGET_PATTERN.findall(str(error))) or {job.name: str(error)}
    return {}


def _find_load_error(library_path: Path) -> str | None:
    """Return the dynamic loader's error for a library, or None. A child process runs its initializers."""
    message_path = library_path.with_suffix(".error")
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(_LOAD_TIMEOUT_SECONDS)
            ctypes.CDLL(str(library_path))
        except OSError as error:
            message_path.write_text(str(error).replace(f"{library_path.parent}/", ""))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    return message_path.read_text() if message_path.exists() else None


def _read_spills(library_path: Path, cuobjdump_path: str) -> dict[str, int]:
    """Return each kernel's local memory per thread in 32-bit words, which Triton calls `n_spills`."""
    report = ""
    with suppress(OSError):  # Some CUDA distributions omit cuobjdump.
        command = [cuobjdump_path, "-res-usage", str(library_path)]
        report = subprocess.run(command, capture_output=True, text=True).stdout
    return {
        torch._C._demangle(name): (int(stack_bytes) + int(local_bytes)) // 4
        for name, stack_bytes, local_bytes in _RESOURCE_USAGE_PATTERN.findall(report)
    }
