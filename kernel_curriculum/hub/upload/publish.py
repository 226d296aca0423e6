"""`publish`: upload a release as one verified commit on a pinned parent."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from ...curriculum.layout import RELEASE_DIRECTORY
from ...errors import KcurError, Problem, UnavailableError, UsageError
from ...progress import ProgressCallback, ignore_progress
from ...release.release_checks import ValidatedRelease, check_up_to_date, validate_release
from ..errors import HubClientError
from ..revisions import DEFAULT_BRANCH, check_tag_name, is_commit_id
from .commit import CommitResult, PendingCommitMarker, ReleaseCommit
from .commit_plan import build_commit_plan, format_commit_title
from .repository import HubRepository, require_token
from .secret_scanner import find_secret_problems

UPLOAD_STAGE = "Uploading"
"""The stage during which `huggingface_hub` prints its own progress bars on stderr, for a large upload."""

_SCAN_STAGE = "Scanning for credentials"
_MIN_PROGRESS_BAR_BYTES = 10_000_000


class PublishResult(Struct, frozen=True, kw_only=True):
    """What `publish` did or, in a dry run, what it would do."""

    repo_id: str
    commit: str | None = None
    """The commit that contains the release. None only in a dry run with changes to make."""
    changed: bool
    """False if the branch or an open pull request already contained the release."""
    dry_run: bool
    created: bool
    """Whether the repo did not exist before this call."""
    private: bool
    branch: str = DEFAULT_BRANCH
    parent: str | None = None
    """The head of `branch` before the commit. None only in a dry run for a repo that does not exist."""
    added: list[str]
    updated: list[str] = []
    deleted: list[str] = []
    overwritten: list[str] = []
    """The updated and deleted files that were written or edited outside kcur. `parent` still has them."""
    tag: str | None
    pull_request: str | None = None
    """The URL of the pull request, if `create_pr` was set."""
    configs: list[str]


def publish(
    release: str | Path = RELEASE_DIRECTORY,
    *,
    repo_id: str,
    revision: str = DEFAULT_BRANCH,
    public: bool = False,
    tag: str | None = None,
    replace: bool = False,
    create_pr: bool = False,
    allow_secrets: Collection[str] = (),
    dry_run: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> PublishResult:
    """Publish a release to a dataset repo as one commit, and verify the commit's files against the release.

    The call is idempotent: repeating it after any failure never creates a second commit.

    Args:
        release: A directory that `build` wrote.
        repo_id: The dataset repo, as `OWNER/NAME`. It is created if it does not exist.
        revision: The parent of the commit: a branch, or a full commit id that is the head of a branch.
        public: Create a public repo, or confirm publishing to one. An existing repo keeps its visibility.
        tag: A tag to create on the commit. An existing tag is never moved.
        replace: Allow changing or removing a published config, and overwriting a file that belongs to no
            release or was edited on the Hub.
        create_pr: Open a pull request instead of committing to the branch.
        allow_secrets: The fingerprints of false positives of the credential scan.
        dry_run: Run the checks and return the plan without writing anything.
        progress: Called as `progress(stage, done, total)`.

    Returns:
        The commit id, and the paths that were added, updated and deleted.

    Raises:
        UsageError: `repo_id` or `tag` is malformed, or `tag` is combined with `create_pr`.
        UnavailableError: The Hub cannot be reached. The message says whether a commit was created.
        KcurError: The release is invalid or contains a credential, the token lacks write access, the
            parent is stale, or the commit requires `replace` or `public`.
    """
    repo = HubRepository(repo_id)
    if tag is not None:
        check_tag_name(tag)
        if create_pr:
            raise UsageError("A pull request cannot be tagged. Merge it, then publish again with --tag.")
    validated_release = _run_local_checks(Path(release), allow_secrets, progress)
    require_token()

    config_names = list(validated_release.manifest.configs)
    create_result = partial(PublishResult, repo_id=repo_id, dry_run=dry_run, tag=tag, configs=config_names)
    marker = PendingCommitMarker(repo, revision, format_commit_title(validated_release))

    with _explain_errors_before_commit(repo, create_pr):
        parent_revision = marker.find_interrupted_commit() or revision
        existing_target = repo.find_target(parent_revision, public=public, create_pr=create_pr)
        if existing_target is None and dry_run:
            repo.check_write_permission(create_pr=False)
            added_paths = sorted(validated_release.files)
            return create_result(changed=True, created=True, private=not public, added=added_paths)
        target = existing_target or repo.create_repo(public=public, create_pr=create_pr)
        plan = build_commit_plan(repo, validated_release, target, replace=replace)
        is_new_repo = existing_target is None and target.is_empty
        is_tagged = (
            tag is not None
            and not is_new_repo
            and repo.has_tag(tag, None if plan.has_changes else target.parent)
        )
        release_commit = ReleaseCommit(repo, target, validated_release, plan)
        commit_result = release_commit.find_existing_commit()
        needs_commit = commit_result is None
        if dry_run and needs_commit:
            repo.check_write_permission(create_pr=create_pr)

    if not dry_run:
        if commit_result is None:
            if is_commit_id(revision) and not create_pr:
                marker.write_branch(target.branch)
            commit_result = _create_verified_commit(release_commit, progress)
        if tag is not None and not is_tagged:
            with _explain_errors_after_commit(commit_result.commit, f"the tag {tag} may not point to it"):
                repo.create_tag(tag, commit_result.commit)
        marker.remove_file()
    return create_result(
        commit=commit_result.commit if commit_result else None,
        pull_request=commit_result.pull_request_url if commit_result else None,
        changed=needs_commit,
        created=existing_target is None,
        private=target.is_private,
        branch=target.branch,
        parent=target.parent,
        **asdict(plan),
    )


def _run_local_checks(
    release_directory: Path, allowed_fingerprints: Collection[str], progress: ProgressCallback
) -> ValidatedRelease:
    release = validate_release(release_directory, progress)
    progress(_SCAN_STAGE, 0, 1)
    with ThreadPoolExecutor(1) as executor:  # The scan runs in Arrow, which releases the GIL.
        scan = executor.submit(find_secret_problems, release_directory, release.files, allowed_fingerprints)
        check_up_to_date(release)
    if problems := scan.result():
        raise KcurError("Refusing to publish what looks like a credential. Nothing was sent.", problems)
    progress(_SCAN_STAGE, 1, 1)
    return release


def _create_verified_commit(release_commit: ReleaseCommit, progress: ProgressCallback) -> CommitResult:
    repo, create_pr = release_commit.repo, release_commit.target.create_pr
    file_count = len(release_commit.plan.upload_paths)
    progress(UPLOAD_STAGE, 0, file_count)
    with _explain_errors_before_commit(repo, create_pr):
        is_large = release_commit.upload_bytes >= _MIN_PROGRESS_BAR_BYTES
        release_commit.upload_lfs_files(show_progress=is_large and progress is not ignore_progress)
        if not create_pr:
            release_commit.check_parent_is_head()
    try:
        result = release_commit.create_with_retry()
    except HubClientError as error:
        raise repo.explain_rejection(error, create_pr=create_pr) from None
    progress(UPLOAD_STAGE, file_count, file_count)
    with _explain_errors_after_commit(result.commit, "its files could not be verified"):
        mismatched_paths = release_commit.find_mismatched_paths(result.commit)
    if mismatched_paths:
        message, hint = "the commit differs from the release at this path", "Publish again."
        raise KcurError(
            f"Commit {result.commit} was created, but it does not match the release. Do not pin it.",
            [Problem("hash-mismatch", message, hint, path) for path in mismatched_paths],
        )
    return result


@contextmanager
def _explain_errors_before_commit(repo: HubRepository, create_pr: bool) -> Iterator[None]:
    """State in the message of a Hub error that nothing was committed."""
    try:
        yield
    except HubClientError as error:
        raise repo.explain_rejection(error, create_pr=create_pr) from None
    except UnavailableError as error:
        raise UnavailableError(f"{error} Nothing was committed.") from None


@contextmanager
def _explain_errors_after_commit(commit: str, consequence: str) -> Iterator[None]:
    """State in the message of an error that `commit` exists, followed by the error's `consequence`."""
    try:
        yield
    except KcurError as error:
        error_type = UnavailableError if isinstance(error, UnavailableError) else KcurError
        raise error_type(f"The release is in commit {commit}, but {consequence}. {error}") from None
