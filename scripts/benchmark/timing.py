"""Times a process, or one call in a new process. It has few imports, because it is also the launcher."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

_REPOSITORY_ROOT = Path(__file__).parents[2]
_CALL_SCRIPT = """
import importlib, json, sys, time
module, name, arguments, *imports = sys.argv[1:]
function = getattr(importlib.import_module(module), name)
list(map(importlib.import_module, imports))
start = time.perf_counter()
function(**json.loads(arguments))
with open("seconds.txt", "w") as file:
    print(time.perf_counter() - start, file=file)
"""
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_memory_mb: float
    call_seconds: float = 0.0
    """The duration of the function call alone, after its libraries were imported."""
    request_count: int = 0


def time_process(command: list[str], working_directory: Path, expected_exit_code: int = 0) -> Measurement:
    """Run and measure `command` through a small launcher, since a child inherits its parent's peak memory."""
    python_path = os.pathsep.join(filter(None, [str(_REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-m", __name__, *command],
        cwd=working_directory,
        env={**os.environ, "PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    if process.returncode != expected_exit_code or "Traceback" in process.stderr:
        raise SystemExit(f"Exit code {process.returncode} from {' '.join(command)}\n{process.stderr}")
    return Measurement(*json.loads(process.stdout))


def time_call(
    qualified_name: str, arguments: dict[str, Any], imports: tuple[str, ...], working_directory: Path
) -> Measurement:
    """Measure one call of the function `qualified_name` in a new process, which first imports `imports`."""
    script_arguments = [*qualified_name.rsplit(".", 1), json.dumps(arguments, default=str), *imports]
    measurement = time_process([sys.executable, "-c", _CALL_SCRIPT, *script_arguments], working_directory)
    return measurement._replace(call_seconds=float((working_directory / "seconds.txt").read_text()))


def _launch_command(*command: str) -> None:
    """Run `command`, print its resource usage as JSON, and exit with its exit code."""
    start_time = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    wall_seconds = time.perf_counter() - start_time
    child.returncode = os.waitstatus_to_exitcode(status)
    peak_memory_mb = usage.ru_maxrss * _MAXRSS_UNIT_BYTES / 1e6
    print(json.dumps([wall_seconds, usage.ru_utime + usage.ru_stime, peak_memory_mb]))
    sys.exit(child.returncode)


if __name__ == "__main__":
    _launch_command(*sys.argv[1:])
