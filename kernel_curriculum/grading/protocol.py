"""The JSON bodies that `kcur serve` exchanges with its clients. Their fields are those of KernelGYM's API."""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..errors import UsageError
from ..pool.options import check_timeout
from .results import Grade, Outcome

TOKEN_VARIABLE = "KCUR_TOKEN"
MAX_BODY_BYTES = 4 * 2**20
COMPILED_BACKEND = "torch_compile"

_UNMEASURED_RUNTIME = -1.0
_ERROR_CODES: dict[Outcome, str] = {
    "compile-error": "COMPILATION_ERROR",
    "runtime-error": "RUNTIME_ERROR",
    "mismatch": "CORRECTNESS_ERROR",
    "timeout": "TIMEOUT_ERROR",
    "unjudgeable": "UNJUDGEABLE_TASK",
}


class EvaluationRequest(Struct, frozen=True, kw_only=True):
    """The body of `POST /evaluate`.

    Attributes:
        task_id: The client's id for this request. It is unrelated to the ids of a curriculum's tasks.
        reference_code: The reference program.
        kernel_code: The candidate.
        entry_point: The name of the reference's class.
        timeout: Overrides the server's time limit for the candidate, in seconds.
        force_refresh: Grade again even if a result is stored.
        reference_backend: "torch_compile" selects the compiled reference as the baseline.
        include_grade: Add the complete `Grade`, except for its seed, to the result's `metadata`.
    """

    task_id: Annotated[str, Meta(min_length=1, max_length=1024)]
    reference_code: str
    kernel_code: str
    entry_point: str = "Model"
    timeout: float | None = None
    force_refresh: bool = False
    reference_backend: str | None = None
    include_grade: bool = False


def check_token(token: str) -> None:
    """Raise `UsageError` unless `token` can be sent in an HTTP header."""
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{TOKEN_VARIABLE} must contain only printable ASCII characters.")


def parse_request(body: bytes) -> EvaluationRequest:
    """Parse a request's body, ignoring unknown fields and nulls.

    Raises:
        UsageError: The body is malformed.
    """
    try:
        # Unlike msgspec, `json` accepts lone surrogates, which are an error in the candidate, not the client.
        fields = json.loads(body)
        if isinstance(fields, dict):
            fields = {name: value for name, value in fields.items() if value is not None}
        request = msgspec.convert(fields, EvaluationRequest, strict=False)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The body is not a valid JSON request: {error}") from None
    if request.timeout is not None:
        check_timeout(request.timeout)
    return request


def build_result(
    task_id: str, grade: Grade | None, *, use_compiled_baseline: bool, include_grade: bool = False
) -> dict[str, Any]:
    """Return a grade as KernelGYM's result. It has no seed, because clients show the result to the policy.

    Args:
        task_id: The id of the request.
        grade: The grade, or None if the request was cancelled.
        use_compiled_baseline: Report the speedup over `torch.compile`, unless the reference does not compile.
        include_grade: Add the grade's fields to `metadata`.
    """
    result: dict[str, Any] = {
        "task_id": task_id,
        "status": "failed",
        "compiled": False,
        "correctness": False,
        "decoy_kernel": False,
        "reference_runtime": _UNMEASURED_RUNTIME,
        "kernel_runtime": _UNMEASURED_RUNTIME,
        "speedup": 0.0,
        "error_message": "the request was cancelled",
        "error_code": "CANCELLED",
        "metadata": {},
    }
    if grade is None:
        return result
    result |= {"error_message": grade.error, "error_code": _ERROR_CODES.get(grade.outcome)}
    if grade.outcome not in ("compile-error", "unjudgeable"):
        result |= {"status": "completed", "compiled": True}
    compiled_speedup = grade.speedup_over_compile if use_compiled_baseline else None
    if grade.cuda_us is not None:
        speedup = compiled_speedup or grade.speedup or 0.0
        result |= {
            "correctness": True,
            "decoy_kernel": grade.outcome == "no-kernel",
            "reference_runtime": round(speedup * grade.cuda_us / 1000, 6),
            "kernel_runtime": round(grade.cuda_us / 1000, 6),
            "speedup": speedup,
        }
    # The fraction is used instead of the kernels' own times because it excludes decoys.
    custom_fraction = grade.own_kernel_time_share or 0.0
    total_us = sum(kernel.cuda_us for kernel in grade.kernels)
    result["metadata"] = {
        "outcome": grade.outcome,
        "hardware": grade.hardware,
        "reference_backend": COMPILED_BACKEND if compiled_speedup else "pytorch",
        "num_custom_kernels": sum(kernel.own for kernel in grade.kernels) if custom_fraction else 0,
        "num_total_kernels": len(grade.kernels),
        "custom_kernel_cuda_time_in_profiling_us": round(custom_fraction * total_us, 3),
        "total_kernel_run_time_in_profiling_us": round(total_us, 3),
    }
    if include_grade:
        result["metadata"]["grade"] = msgspec.to_builtins(grade)
        del result["metadata"]["grade"]["seed"]
    return result
