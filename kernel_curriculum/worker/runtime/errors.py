"""Conversion of a program's exception to a status, a reason code and a message that is safe to publish."""

import errno
import os
import re
import socket
import traceback

import torch

from ...findings.records import Device, Failure, Status
from ...ipc.jobs import FailureReason, JobFailure
from ...ipc.messages import PhaseUpdate
from ...utils.text_format import redact_directories

MAX_MESSAGE_LENGTH = 600
MAX_COMPILER_MESSAGE_LENGTH = 4000

# torch, Triton and compilers report these conditions only as text. They are matched here and nowhere else.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"CUDA error: out of memory|(can't|cannot) allocate memory|ALLOC(ATION)?_FAILED|std::bad_alloc", re.I
)
_MISSING_GPU_PATTERN = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|'CUDA' backend|0 active drivers", re.I
)
_NEEDS_VALUES_PATTERN = re.compile(r"(?<![a-z])meta(?![a-z])|data.dependent", re.I)
_DOWNLOAD_MODULE_PATTERN = re.compile(
    r"(huggingface_hub\.(file_download|_snapshot_download|hf_api)|transformers\.utils\.hub|torch\.hub"
    r"|urllib\.request|requests\.api)$"
)
_MISSING_C_COMPILER_TEXT = "Failed to find C compiler"


class InvalidProgramError(Exception):
    """The program does not define the required classes and functions."""


class CompileError(RuntimeError):
    """An extension or a Triton kernel failed to compile. The message contains the compiler's output."""


def classify_exception(
    error: BaseException, phase: PhaseUpdate, program_paths: set[str], device: Device
) -> JobFailure:
    """Return the result of a job that raised `error`.

    Args:
        error: The exception.
        phase: The phase in which it was raised.
        program_paths: The programs' source files. The reported line is that of the innermost frame in them.
        device: The worker's device.
    """
    line_numbers = [
        line_number
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename in program_paths
    ]
    line_number = line_numbers[-1] if line_numbers else None
    message = "".join(traceback.format_exception_only(error))
    max_length = MAX_MESSAGE_LENGTH
    status: Status = "error"
    reason: FailureReason | None = None
    missing_package = None
    if isinstance(error, InvalidProgramError):
        status, message = "invalid", str(error)
    elif isinstance(error, CompileError):
        status, message, max_length = "invalid", str(error), MAX_COMPILER_MESSAGE_LENGTH
    elif isinstance(error, SyntaxError) and phase.name == "parse":
        status, line_number, message = "invalid", error.lineno, f"SyntaxError: {error.msg}"
    elif is_out_of_memory_error(error):
        status, message = "oom", message.partition(" GPU 0 has")[0]
    elif isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
        package = str(error.name or error)
        status, reason, missing_package = (
            "skipped",
            "missing_package",
            _escape_surrogates(package[:max_length]),
        )
        message = f"needs the package {package}, which is not installed"
    elif _is_download_error(error):
        status, message = "skipped", "needs to download files, such as pretrained weights"
    elif device != "cuda" and _MISSING_GPU_PATTERN.search(message):
        status, reason, message = "skipped", "missing_gpu", "needs a GPU"
    elif device == "meta" and _NEEDS_VALUES_PATTERN.search(message):
        status, reason, message = "skipped", "needs_values", "needs real values, which a dry run lacks"
    message = sanitize_message(message, max_length)
    failure = Failure(phase.name, message, line_number, phase.mode)
    return JobFailure(status, failure, reason or _find_system_reason(message), missing_package)


def is_out_of_memory_error(error: BaseException) -> bool:
    has_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return has_type or bool(_OUT_OF_MEMORY_PATTERN.search("".join(traceback.format_exception_only(error))))


def _is_download_error(error: BaseException) -> bool:
    """Return whether `error`, or an exception that caused it, was raised inside a download library."""
    seen_errors: list[BaseException] = []
    cause: BaseException | None = error
    while cause and not any(cause is seen for seen in seen_errors):
        seen_errors.append(cause)
        cause = cause.__cause__ or cause.__context__
    frames = (frame for each in seen_errors for frame, _ in traceback.walk_tb(each.__traceback__))
    return any(_DOWNLOAD_MODULE_PATTERN.match(str(frame.f_globals.get("__name__"))) for frame in frames)


def _find_system_reason(message: str) -> FailureReason | None:
    """Detect the causes that do not determine the status, since any exception type can report them."""
    if _MISSING_C_COMPILER_TEXT in message:
        return "missing_c_compiler"
    if os.strerror(errno.ENOSPC) in message:
        return "disk_full"
    return None


def sanitize_message(message: str, max_length: int = MAX_MESSAGE_LENGTH) -> str:
    """Remove this machine's directories and host name from `message`, and truncate it to `max_length`."""
    message = redact_directories(message[: 4 * max_length].strip())
    message = re.sub(rf"(?<![\w-]){re.escape(socket.gethostname())}(?![\w-])", "HOST", message)
    message = _escape_surrogates(message)
    return message if len(message) <= max_length else f"{message[:max_length]}..."


def _escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which MessagePack cannot encode."""
    return text.encode(errors="backslashreplace").decode()
