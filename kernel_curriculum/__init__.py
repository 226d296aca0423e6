"""Validate, audit, curate and publish the PyTorch tasks that kernel-writing models train on.

Each `kcur` command corresponds to one function in this package, which returns a typed result and prints
nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import KcurError, Problem, UnavailableError, UsageError
from .version import __version__

if TYPE_CHECKING:
    from .curate.diff import diff
    from .curate.patch import patch, task_code
    from .curate.repair.repair import repair
    from .curate.selection.select import select
    from .curriculum.add import add
    from .curriculum.validate import validate
    from .grading.grade import grade
    from .grading.grader import Grader
    from .grading.prompts import build_prompt, format_feedback
    from .grading.remote_grader import RemoteGrader
    from .grading.reward import Reward
    from .html_report.report import report
    from .hub.download import download
    from .hub.load import load
    from .hub.upload.publish import publish
    from .release.build import build
    from .serving.serve import serve
    from .sources.inputs import SourceInput
    from .utils.results import convert_to_dict
    from .verification.env import env
    from .verification.verify import verify

# Each export is imported on first access, so that a command loads only its own dependencies.
_MODULE_BY_EXPORT = {
    "Grader": "grading.grader",
    "RemoteGrader": "grading.remote_grader",
    "Reward": "grading.reward",
    "SourceInput": "sources.inputs",
    "add": "curriculum.add",
    "build": "release.build",
    "build_prompt": "grading.prompts",
    "convert_to_dict": "utils.results",
    "diff": "curate.diff",
    "download": "hub.download",
    "env": "verification.env",
    "format_feedback": "grading.prompts",
    "grade": "grading.grade",
    "load": "hub.load",
    "patch": "curate.patch",
    "publish": "hub.upload.publish",
    "repair": "curate.repair.repair",
    "report": "html_report.report",
    "select": "curate.selection.select",
    "serve": "serving.serve",
    "task_code": "curate.patch",
    "validate": "curriculum.validate",
    "verify": "verification.verify",
}

__all__ = [
    "Grader",
    "KcurError",
    "Problem",
    "RemoteGrader",
    "Reward",
    "SourceInput",
    "UnavailableError",
    "UsageError",
    "__version__",
    "add",
    "build",
    "build_prompt",
    "convert_to_dict",
    "diff",
    "download",
    "env",
    "format_feedback",
    "grade",
    "load",
    "patch",
    "publish",
    "repair",
    "report",
    "select",
    "serve",
    "task_code",
    "validate",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULE_BY_EXPORT[name]}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
