"""The `kcur publish` command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from ..curriculum.layout import RELEASE_DIRECTORY
from ..hub.revisions import DEFAULT_BRANCH
from ..progress import ProgressCallback, ignore_progress
from .options import PATH_TYPE, json_option
from .output import print_json, print_line, show_progress

if TYPE_CHECKING:
    from ..hub.upload.publish import PublishResult


@click.command("publish")
@click.argument("release", default=RELEASE_DIRECTORY, type=PATH_TYPE)
@click.option(
    "--repo-id",
    required=True,
    metavar="OWNER/NAME",
    help="The dataset repository on the Hub. It is created if it does not exist.",
)
@click.option(
    "--revision",
    metavar="REV",
    default=DEFAULT_BRANCH,
    show_default=True,
    help="The branch to commit to. Alternatively, the full id of a branch's latest commit, which makes the "
    "command fail if that branch has changed since.",
)
@click.option("--public", is_flag=True, help="Create a public repository, or allow publishing to one.")
@click.option("--tag", metavar="TAG", help="Create this tag on the commit. An existing tag is never moved.")
@click.option(
    "--replace",
    is_flag=True,
    help="Allow changing or removing a published config, and overwriting files that were written or edited "
    "on the Hub.",
)
@click.option("--create-pr", is_flag=True, help="Open a pull request instead of committing to the branch.")
@click.option(
    "--allow-secret",
    "allow_secrets",
    multiple=True,
    metavar="FINGERPRINT",
    help="Ignore a false positive of the credential scan, by the fingerprint that it printed. Repeatable.",
)
@click.option("--dry-run", is_flag=True, help="Run the checks and show the changes, but upload nothing.")
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Check a release, then upload it to the Hugging Face Hub as one commit.

    RELEASE is a directory that `kcur build` wrote, by default ./release. The repository is private unless you
    pass --public. The token is read from HF_TOKEN or from `hf auth login`. After any failure, it is safe to
    run the command again.

    \b
    Example:
      kcur publish --repo-id ada/kernel-tasks --tag v1.0
    """
    from ..hub.upload.publish import UPLOAD_STAGE, publish

    with _show_progress_until(UPLOAD_STAGE) as progress:
        result = publish(**options, progress=progress)
    if as_json:
        print_json(result)
    else:
        _print_result(result)


@contextmanager
def _show_progress_until(stop_stage: str) -> Iterator[ProgressCallback]:
    """Show progress bars until `stop_stage`, at which huggingface_hub starts to display its own."""
    with ExitStack() as stack:
        update_bar = stack.enter_context(show_progress())

        def report_progress(stage: str, done: int, total: int) -> None:
            if stage == stop_stage:
                stack.close()
            else:
                update_bar(stage, done, total)

        yield ignore_progress if update_bar is ignore_progress else report_progress


def _print_result(result: "PublishResult") -> None:
    visibility = "private" if result.private else "public"
    repository = f"{result.repo_id} ({'new, ' if result.created else ''}{visibility})"
    if result.changed:
        for action, paths in (("add", result.added), ("update", result.updated), ("delete", result.deleted)):
            for path in paths:
                print_line(f"  {action:<6}  {path}")
        for path in result.overwritten:
            print_line(
                f"The published {path} was written or edited outside kcur. Commit {result.parent} keeps it.",
                err=True,
            )
        parent_suffix = f", on top of {result.parent}" if result.parent and not result.created else ""
        verb = "Would publish" if result.dry_run else "Proposed" if result.pull_request else "Published"
        print_line(f"{verb} to {result.branch} of {repository}{parent_suffix}.")
    else:
        target = "An open pull request" if result.pull_request else f"Branch {result.branch}"
        print_line(f"{target} of {repository} already contains this release. No new commit was created.")
    if result.dry_run:
        tag_suffix = f", and the tag {result.tag} was not created" if result.tag else ""
        print_line(f"Dry run: nothing was written{tag_suffix}.")
        return
    for label, value in {
        "Pull request": result.pull_request,
        "Tag": result.tag,
        "Commit": result.commit,
    }.items():
        if value:
            print_line(f"{label}: {value}")
    repo_id, config, revision = f'"{result.repo_id}"', f'"{result.configs[0]}"', f'revision="{result.commit}"'
    print_line("\nLoad it, checked against the manifest:")
    print_line(f"  kernel_curriculum.load({repo_id}, {config}, {revision})")
    print_line(
        "Or without kcur, unchecked; if the Hub fails, this can return another revision from the cache:"
    )
    print_line(f'  datasets.load_dataset({repo_id}, name={config}, split="train", {revision})')
