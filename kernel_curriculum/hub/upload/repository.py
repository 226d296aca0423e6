"""The destination of a publish: the repo, its branches and tags, and the token's permission to write."""

from functools import cached_property, partial
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import GitCommitInfo, GitRefs, get_token
from msgspec import Struct

from ...errors import KcurError
from ...utils.files import hash_file
from ..client import MULTI_REQUEST_TIMEOUT_SECONDS, HubClient, RevisionInfo
from ..errors import LOGIN_HINT, HubClientError
from ..revisions import DEFAULT_BRANCH, is_commit_id

_WRITE_TOKEN_HINT = f"Create a token with write access in the Hub's settings. {LOGIN_HINT}"


class CommitTarget(Struct, frozen=True):
    branch: str
    parent: str
    """The head of `branch` when it was read. The new commit must be its direct child."""
    is_private: bool
    create_pr: bool
    is_empty: bool
    """`parent` is known to contain only `.gitattributes`, so its listing need not be requested."""


class HubRepository(HubClient):
    """Write access to one dataset repo. The token is sent with every request."""

    token = True

    @cached_property
    def initial_refs(self) -> GitRefs:
        """The refs as they were before the commit."""
        return self.list_refs()

    def list_refs(self) -> GitRefs:
        return self.call_with_retry(
            partial(self.api.list_repo_refs, self.repo_id, repo_type="dataset", include_pull_requests=True)
        )

    def list_commits(self, branch: str) -> list[GitCommitInfo]:
        """Return the history of `branch`, newest commit first."""
        return self.call_with_retry(
            partial(self.api.list_repo_commits, self.repo_id, repo_type="dataset", revision=branch),
            timeout_seconds=MULTI_REQUEST_TIMEOUT_SECONDS,
        )

    def find_open_pull_requests(self, title: str) -> set[str | None]:
        """Return the refs, such as `refs/pr/1`, of the open pull requests with this title."""

        def request_refs() -> set[str | None]:
            pull_requests = self.api.get_repo_discussions(
                self.repo_id, repo_type="dataset", discussion_type="pull_request", discussion_status="open"
            )
            return {
                pull_request.git_reference for pull_request in pull_requests if pull_request.title == title
            }

        return self.call_with_retry(request_refs)

    # These two use a temporary cache: a dry run must write nothing, and the shared cache may be corrupt.
    def read_remote_file(self, commit: str, path: str) -> bytes:
        with TemporaryDirectory() as cache_directory:
            return self.download_file(commit, path, cache_directory=cache_directory).read_bytes()

    def hash_remote_file(self, commit: str, path: str) -> str:
        with TemporaryDirectory() as cache_directory:
            return hash_file(self.download_file(commit, path, cache_directory=cache_directory))

    def create_repo(self, *, public: bool, create_pr: bool) -> CommitTarget:
        self.call_with_retry(
            partial(
                self.api.create_repo, self.repo_id, repo_type="dataset", private=not public, exist_ok=True
            )
        )
        # `exist_ok` makes a retry safe, but also accepts a public repo that was created concurrently.
        return self._build_target(self.get_revision_info(DEFAULT_BRANCH), DEFAULT_BRANCH, public, create_pr)

    def find_target(self, revision: str, *, public: bool, create_pr: bool) -> CommitTarget | None:
        """Resolve `revision` to a branch and its current head. Return None if the repo does not exist."""
        try:
            main_info = self.get_revision_info(DEFAULT_BRANCH)
        except HubClientError as error:
            if error.error_code != "RepoNotFound" and (error.status_code, error.error_code) != (404, None):
                raise
            if revision != DEFAULT_BRANCH:
                raise KcurError(f"{error} To create a new repo, omit --revision.") from None
            return None
        return self._build_target(main_info, revision, public, create_pr)

    def _build_target(
        self, main_info: RevisionInfo, revision: str, public: bool, create_pr: bool
    ) -> CommitTarget:
        if not main_info.is_private and not public:
            raise KcurError(
                f"{self.repo_id} is public, so anyone could read the release. "
                "Pass --public to confirm, or publish to a private repo."
            )
        branch, parent = self._resolve_branch(revision, main_info.commit)
        is_empty = parent == main_info.commit and main_info.is_empty
        return CommitTarget(branch, parent, main_info.is_private, create_pr, is_empty)

    def _resolve_branch(self, revision: str, main_head: str) -> tuple[str, str]:
        """Return the branch that `revision` names or is the head of, and that branch's head."""
        if revision == DEFAULT_BRANCH or revision.lower() == main_head:
            return DEFAULT_BRANCH, main_head
        branch_heads = {branch.name: branch.target_commit for branch in self.initial_refs.branches}
        if not is_commit_id(revision):
            pull_request_heads = {ref.ref: ref.target_commit for ref in self.initial_refs.pull_requests or []}
            writable_heads = branch_heads | pull_request_heads
            if revision not in writable_heads:
                raise KcurError(
                    f"{revision!r} is neither a branch of {self.repo_id} nor a full commit id. "
                    f"The branches are {', '.join(branch_heads)}, and {DEFAULT_BRANCH} is at {main_head}."
                )
            return revision, writable_heads[revision]
        branches = [name for name, head in branch_heads.items() if head == revision.lower()]
        if len(branches) > 1:
            raise KcurError(f"{revision} is the head of {' and '.join(branches)}. Pass one as --revision.")
        if not branches:
            raise self.create_stale_parent_error(DEFAULT_BRANCH, revision, main_head)
        return branches[0], revision.lower()

    def create_stale_parent_error(self, branch: str, parent: str, head: str) -> KcurError:
        return KcurError(
            f"The parent commit is stale: {branch} of {self.repo_id} is at {head}, not {parent}. "
            f"This run committed nothing. Review the newer commits, then pass --revision {head}."
        )

    def has_tag(self, tag: str, commit: str | None) -> bool:
        """Return whether `tag` already points to `commit`, which is None if it has yet to be created.

        Raises:
            KcurError: `tag` is the name of a branch, or points to another commit.
        """
        if any(branch.name == tag for branch in self.initial_refs.branches):
            raise KcurError(f"{tag} is a branch of {self.repo_id}. Choose another name for the tag.")
        tag_targets = {ref.name: ref.target_commit for ref in self.initial_refs.tags}
        if tag not in tag_targets:
            return False
        if tag_targets[tag] != commit:  # An annotated tag may be listed with the id of its tag object.
            self._check_tag_target(tag, commit)
        return True

    def create_tag(self, tag: str, commit: str) -> None:
        try:
            self.call_with_retry(
                partial(self.api.create_tag, self.repo_id, tag=tag, revision=commit, repo_type="dataset")
            )
        except HubClientError as error:
            if error.status_code != 409:
                raise
            # The tag was created by another client, or by an earlier attempt whose response was lost.
            self._check_tag_target(tag, commit)

    def _check_tag_target(self, tag: str, expected_commit: str | None) -> None:
        if (actual_commit := self.get_revision_info(tag).commit) != expected_commit:
            raise KcurError(
                f"The tag {tag} points to {actual_commit}, and kcur never moves a tag. Choose another name."
            )

    def check_write_permission(self, *, create_pr: bool) -> None:
        """Raise `KcurError` if the token is known to lack write access. A dry run cannot try a write."""
        if message := self._find_permission_error(create_pr=create_pr):
            raise KcurError(message)

    def explain_rejection(self, error: HubClientError, *, create_pr: bool) -> KcurError:
        """Return the error for a rejected publish. The Hub's 403 response does not give the reason."""
        message = str(error)
        if error.status_code == 403:
            message = self._find_permission_error(create_pr=create_pr) or (
                f"{error} Check that the token can write to the namespace {self.namespace}. "
                f"{_WRITE_TOKEN_HINT}"
            )
        return KcurError(f"{message} Nothing was committed.")

    def _find_permission_error(self, *, create_pr: bool) -> str | None:
        """Return why the token cannot write to the repo, with a hint, if its account shows a reason."""
        try:
            account: dict[str, Any] = self.call_without_retry(self.api.whoami)
        except KcurError as error:
            return str(error) if isinstance(error, HubClientError) and error.status_code == 401 else None
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        namespaces = [owner.get("name", "") for owner in (account, *account.get("orgs", []))]
        if role == "read" and not create_pr:
            return f"The Hub token is read-only. {_WRITE_TOKEN_HINT}"
        # Only for a write token: a fine-grained token may not list all of the account's organizations.
        if role == "write" and not create_pr and self.namespace.lower() not in map(str.lower, namespaces):
            return (
                f"The account {namespaces[0]} cannot write to the namespace {self.namespace}. Publish under "
                f"{' or '.join(namespaces)}, or propose the release to an existing repo with --create-pr."
            )
        return None


def require_token() -> None:
    if not get_token():
        raise KcurError(f"Publishing requires a Hub token, and none was found. {_WRITE_TOKEN_HINT}")
