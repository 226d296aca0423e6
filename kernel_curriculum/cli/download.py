"""The `kcur download` command."""

from typing import Any

import click

from .options import json_option
from .output import print_json, print_line, show_progress


@click.command("download")
@click.option("--repo-id", required=True, metavar="OWNER/NAME", help="The dataset repository on the Hub.")
@click.option(
    "--revision", required=True, metavar="SHA", help="The full commit id. Branches and tags are rejected."
)
@click.option("--config", metavar="NAME", help="Download only this config's original JSONL file.")
@click.option("--expected-sha256", metavar="HASH", help="Fail unless the config's JSONL file has this hash.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(),
    help="The output directory, or the output file if --config is set.",
)
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Download a release, or one config's JSONL file, from a commit on the Hugging Face Hub.

    Every file is checked against the hashes in that commit's manifest. An existing file with different
    content is never overwritten. Downloads are cached, so repeating one works offline.

    \b
    Examples:
      kcur download --repo-id ada/kernel-tasks --revision SHA --config level1 --output level1.jsonl
      kcur download --repo-id ada/kernel-tasks --revision SHA --output kernel-tasks
    """
    from .. import download

    with show_progress() as progress:
        result = download(**options, progress=progress)
    if not result.manifest_checked:
        print_line(
            "The Hub is unavailable, so the file was checked against --expected-sha256 only.", err=True
        )
    if as_json:
        print_json(result)
        return
    content = f"{result.config or 'the release'} of {result.repo_id}@{result.commit}"
    print_line(f"{result.output} {'now' if result.changed else 'already'} contains {content}.")
    if result.config:
        print_line(f"SHA-256: {result.sha256}")
