"""The `kcur serve` command."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

from ..defaults import DEFAULT_GRADING_MODE, DEFAULT_HOST, DEFAULT_MAX_QUEUE, DEFAULT_PORT, DEFAULT_TIMEOUT
from ..findings.records import MODES
from .options import (
    cpu_option,
    create_tolerance_option,
    create_workers_option,
    drop_unset_options,
    json_option,
    no_sandbox_option,
    parse_device_flags,
    ray_option,
)
from .output import print_json, print_line


@click.command("serve", context_settings={"show_default": True})
@click.option("--gpu", is_flag=True, help="Run on all visible GPUs.  [default]")
@cpu_option
@click.option(
    "--host",
    metavar="ADDRESS",
    default=DEFAULT_HOST,
    help="The address to listen on. Any address other than loopback requires KCUR_TOKEN.",
)
@click.option("--port", type=int, default=DEFAULT_PORT, help="The port to listen on. 0 selects a free port.")
@ray_option
@click.option(
    "--mode",
    type=click.Choice(MODES),
    default=DEFAULT_GRADING_MODE,
    help="Run the references and the candidates in this PyTorch mode.",
)
@create_tolerance_option("The maximum atol and rtol for comparing outputs.")
@click.option(
    "--require-kernel",
    type=float,
    metavar="FRACTION",
    help="Also report a decoy if a candidate spends less than this fraction of its time in its own kernels.",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    default=DEFAULT_TIMEOUT,
    help="The time limit per candidate, unless its request has one.",
)
@click.option(
    "--max-queue",
    type=int,
    metavar="N",
    default=DEFAULT_MAX_QUEUE,
    help="The maximum number of unfinished requests. Further requests get the status 429.",
)
@create_workers_option()
@no_sandbox_option
@json_option
def command(gpu: bool, cpu: bool, no_sandbox: bool, as_json: bool, **options: Any) -> None:
    """Grade candidates over HTTP, with KernelGYM's API, until SIGTERM or Ctrl-C.

    If the environment variable KCUR_TOKEN is set, clients must send its value, as a bearer token or as the
    password in the URL.

    \b
    Examples:
      kcur serve --cpu
      kcur serve --host 0.0.0.0 --ray auto
    """
    from .. import serve

    # Ray reports a lost node on stdout, where it would corrupt the result.
    with redirect_stdout(sys.stderr):
        result = serve(
            **drop_unset_options(**options, device=parse_device_flags(gpu, cpu)),
            sandbox=not no_sandbox,
            on_ready=lambda url: print_line(f"Listening on {url}. Press Ctrl-C to stop.", err=True),
        )
    if as_json:
        print_json(result)
    else:
        outcome_counts = ", ".join(f"{count:,} {outcome}" for outcome, count in result.outcomes.items())
        print_line(f"Stopped. Outcomes: {outcome_counts or 'none'}.")
