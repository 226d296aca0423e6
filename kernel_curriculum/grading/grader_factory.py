"""Creates the grader of `grade` and `serve`, on this machine or on a Ray cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from .grader import Grader

if TYPE_CHECKING:
    from .ray_grader import RayGrader

AnyGrader: TypeAlias = "Grader | RayGrader"


def create_grader(device: Literal["cuda", "cpu"], *, ray: str | None = None, **options: Any) -> AnyGrader:
    """Start a grader. The caller must close it.

    Args:
        device: "cuda" or "cpu".
        ray: The address of a Ray cluster, or None to grade on this machine.
        **options: The keyword arguments of `Grader`.

    Raises:
        UsageError: An argument is invalid.
        UnavailableError: A GPU, the sandbox, a required package or the Ray cluster is unavailable.
    """
    if ray is None:
        return Grader(device, **options)
    import_module("..verification.ray_runner", __package__)  # Raises `UnavailableError` if Ray is missing.
    from .ray_grader import RayGrader

    return RayGrader(ray, device, **options)
