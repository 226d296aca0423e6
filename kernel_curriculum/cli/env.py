"""The `kcur env` command."""

import click

from .options import json_option
from .output import print_json, print_line


@click.command("env")
@json_option
def command(as_json: bool) -> None:
    """Show package versions, compilers, GPUs and whether the sandbox works on this machine.

    Include the output when you report a bug.

    \b
    Example:
      kcur env
    """
    from .. import env

    machine = env()
    if as_json:
        print_json(machine)
        return
    entries = [("kcur", machine.kcur), ("python", machine.python), ("system", machine.system)]
    entries += [(name, version or "not installed") for name, version in machine.packages.items()]
    entries += [(name, "found" if exists else "not found") for name, exists in machine.compilers.items()]
    for gpu in machine.gpus:
        free_gib = gpu.free_bytes / 2**30
        entries.append(("gpu", f"{gpu.name}, {free_gib:.0f} GiB free, driver {gpu.driver}, CUDA {gpu.cuda}"))
    if machine.why_no_gpu:
        entries.append(("gpu", f"none: {machine.why_no_gpu}"))
    entries.append(("sandbox", machine.why_no_sandbox or "available"))
    for name, value in entries:
        print_line(f"{name:16} {value}")
