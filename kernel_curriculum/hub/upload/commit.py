"""Creates the commit of a release at most once, even if requests fail or responses are lost."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from threading import Lock
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, GitRefInfo, constants
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, progress_bar_states

from ...errors import KcurError, UnavailableError
from ...release.release_checks import ValidatedRelease
from ...utils.files import hash_bytes, hash_file
from ..client import MULTI_REQUEST_TIMEOUT_SECONDS, REQUEST_TIMEOUT_SECONDS
from ..errors import HubClientError, TransientError, get_redacted_endpoint
from ..snapshot import get_assets_directory
from .commit_plan import CommitPlan, find_differing_paths, format_commit_title
from .repository import CommitTarget, HubRepository

_CONFLICT_STATUS_CODES = (409, 412)
# The Hub stores larger files in LFS. Smaller files may be sent in the body of the commit request.
_MAX_INLINE_FILE_BYTES = 10 * 2**20
# A timeout covers an entire call, so it is extended by the time that the upload takes at this rate.
_MIN_UPLOAD_BYTES_PER_SECOND = 20_000
_PROGRESS_BAR_LOCK = Lock()


class CommitResult(NamedTuple):
    commit: str
    pull_request_url: str | None = None


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Hide the bars of an upload, which has no argument for that, and then restore the caller's settings."""
    with _PROGRESS_BAR_LOCK:
        original_states = dict(progress_bar_states)
        is_changed = constants.HF_HUB_DISABLE_PROGRESS_BARS is None and not are_progress_bars_disabled()
        if is_changed:
            disable_progress_bars()
    try:
        yield
    finally:
        if is_changed:
            # `enable_progress_bars` would discard the settings of individual groups.
            with _PROGRESS_BAR_LOCK:
                progress_bar_states.clear()
                progress_bar_states.update(original_states)


class ReleaseCommit:
    """Applies a `CommitPlan` as one commit on top of `target.parent`."""

    def __init__(
        self, repo: HubRepository, target: CommitTarget, release: ValidatedRelease, plan: CommitPlan
    ) -> None:
        self.repo = repo
        self.target = target
        self.release = release
        self.plan = plan
        self.title = format_commit_title(release)
        self._additions = [
            CommitOperationAdd(path, (release.directory / path).absolute()) for path in plan.upload_paths
        ]
        self._file_sizes = [(release.directory / path).stat().st_size for path in plan.upload_paths]
        self.upload_bytes = sum(self._file_sizes)

    def find_mismatched_paths(self, commit: str) -> list[str]:
        """Return the paths at which `commit` differs from the release."""
        remote_files = self.repo.list_files(commit)
        undeleted_paths = [path for path in self.plan.deleted if path in remote_files]
        return find_differing_paths(self.repo, self.release, commit, remote_files) + undeleted_paths

    def find_existing_commit(self) -> CommitResult | None:
        """Return the parent if it contains the release, or else an open pull request from an earlier run."""
        if not self.plan.has_changes:
            return CommitResult(self.target.parent)
        if not self.target.create_pr or not (pull_requests := self.repo.initial_refs.pull_requests):
            return None
        open_refs = self.repo.find_open_pull_requests(self.title)
        return self._find_matching_pull_request(ref for ref in pull_requests if ref.ref in open_refs)

    def upload_lfs_files(self, *, show_progress: bool) -> None:
        """Upload the large files. They belong to no commit yet, and a later run skips them."""
        upload = partial(
            self.repo.api.preupload_lfs_files,
            self.repo.repo_id,
            self._additions,
            repo_type="dataset",
            revision=self.target.branch,
            create_pr=self.target.create_pr,
            free_memory=False,
        )
        timeout_seconds = MULTI_REQUEST_TIMEOUT_SECONDS + self.upload_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
        with nullcontext() if show_progress else _hide_progress_bars():
            self.repo.call_with_retry(upload, timeout_seconds=timeout_seconds)

    def check_parent_is_head(self) -> None:
        """Raise `KcurError` if the branch has moved. Call this after `upload_lfs_files`.

        `HfApi.create_commit` omits the files that the branch already had at the time of the upload. If that
        leaves no change, it returns the branch's head without checking `parent_commit`.
        """
        head = self.repo.get_revision_info(self.target.branch).commit
        if head != self.target.parent:
            raise self.repo.create_stale_parent_error(self.target.branch, self.target.parent, head)

    def create_with_retry(self) -> CommitResult:
        """Create the commit. After a failure that may hide a success, search for it before retrying."""
        may_have_succeeded = False
        for attempt in range(1, self.repo.max_attempts + 1):
            try:
                # `parent_commit` does not guard a pull request, so a second request could open a duplicate.
                if not (may_have_succeeded and self.target.create_pr):
                    return self._send_commit()
            except TransientError as error:
                last_error = error
                may_have_succeeded = may_have_succeeded or error.may_have_succeeded
            except KcurError:
                # The conflicting commit may come from an earlier attempt that the Hub applied late.
                if may_have_succeeded and (result := self._find_created_commit()):
                    return result
                raise
            if attempt < self.repo.max_attempts:
                last_error.wait_before_retry(attempt)
            if may_have_succeeded and (result := self._find_created_commit()):
                return result
        outcome = "No commit has appeared so far" if may_have_succeeded else "Nothing was committed"
        raise UnavailableError(f"{last_error} {outcome}, and a new run will not create a duplicate.")

    def _send_commit(self) -> CommitResult:
        for path in self.plan.upload_paths:
            if hash_file(self.release.directory / path) != self.release.files[path]:
                raise KcurError(f"{path} changed while it was being published. Run the command again.")
        hash_lines = [
            f"{name}: {entry.jsonl_sha256}" for name, entry in self.release.manifest.configs.items()
        ]
        create_commit = partial(
            self.repo.api.create_commit,
            self.repo.repo_id,
            [*self._additions, *map(CommitOperationDelete, self.plan.deleted)],
            commit_message=self.title,
            commit_description="SHA-256 of each config's JSONL:\n\n" + "\n".join(hash_lines),
            repo_type="dataset",
            revision=self.target.branch,
            create_pr=self.target.create_pr,
            parent_commit=self.target.parent,
        )
        inline_bytes = sum(size for size in self._file_sizes if size <= _MAX_INLINE_FILE_BYTES)
        timeout_seconds = REQUEST_TIMEOUT_SECONDS + inline_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
        try:
            commit_info = self.repo.call_without_retry(create_commit, timeout_seconds=timeout_seconds)
        except HubClientError as error:
            if error.status_code not in _CONFLICT_STATUS_CODES:
                raise
        else:
            # A pull request has no URL if it was skipped because a newer head already contains the release.
            if commit_info.pr_url or not self.target.create_pr:
                return CommitResult(commit_info.oid, commit_info.pr_url)
        self.check_parent_is_head()
        raise TransientError("The repo is busy with another operation.", may_have_succeeded=False)

    def _find_created_commit(self) -> CommitResult | None:
        """Return the commit that a request with a lost response has created, if there is one."""
        try:
            if self.target.create_pr:
                initial_refs = {ref.ref for ref in self.repo.initial_refs.pull_requests or []}
                pull_requests = self.repo.list_refs().pull_requests or []
                return self._find_matching_pull_request(
                    ref for ref in pull_requests if ref.ref not in initial_refs
                )
            child = self._find_child_of_parent()
            return CommitResult(child) if child and not self.find_mismatched_paths(child) else None
        except KcurError as error:
            raise UnavailableError(
                f"The response to the commit request was lost, and it is unknown whether the commit exists. "
                f"{error} A new run will find the commit if it exists, and will not create a duplicate."
            ) from None

    def _find_child_of_parent(self) -> str | None:
        """Return the commit that directly follows the parent. Other commits may have been added after it."""
        child = None
        for commit in self.repo.list_commits(self.target.branch):
            if commit.commit_id == self.target.parent:
                return child
            child = commit.commit_id
        return None

    def _find_matching_pull_request(self, pull_requests: Iterable[GitRefInfo]) -> CommitResult | None:
        for pull_request in pull_requests:
            if not self.find_mismatched_paths(pull_request.target_commit):
                number = pull_request.ref.removeprefix("refs/pr/")
                url = f"{get_redacted_endpoint()}/datasets/{self.repo.repo_id}/discussions/{number}"
                return CommitResult(pull_request.target_commit, url)
        return None


class PendingCommitMarker:
    """A local file that records that a commit with `title` was requested on `parent`, but not yet reported.

    If a publish with a pinned parent is interrupted after its commit, the next run finds that parent stale.
    The marker lets that run distinguish its own commit from another client's.
    """

    def __init__(self, repo: HubRepository, parent: str, title: str) -> None:
        self._repo = repo
        self._parent = parent.lower()
        self._title = title
        key = hash_bytes(ascii((constants.ENDPOINT, repo.repo_id, self._parent, title)).encode())
        self._path = get_assets_directory() / "unfinished" / key

    def write_branch(self, branch: str) -> None:
        with suppress(OSError):  # Without the marker, the next run fails and reports the new head.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(branch, "utf-8")

    def remove_file(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def find_interrupted_commit(self) -> str | None:
        """Return the commit of the interrupted run, if it is still the head of its branch."""
        if not self._path.is_file() or not (branch := self._path.read_text("utf-8")):
            return None
        try:
            commits = self._repo.list_commits(branch)
        except HubClientError as error:
            if error.error_code != "RevisionNotFound":
                raise
            return None  # The branch has been deleted.
        match commits:
            case [head, parent, *_] if head.title == self._title and parent.commit_id == self._parent:
                return head.commit_id
        return None
