"""Computes the files that a publish adds, updates and deletes, and checks that it is safe. Read-only."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec import Struct
from pathspec import GitIgnoreSpec

from ...curriculum.layout import CARD_FILE, MANIFEST_FILE, README_FILE
from ...curriculum.manifest import Manifest, parse_manifest
from ...errors import KcurError, Problem
from ...release.release_checks import ValidatedRelease
from ...utils.files import MAX_TEXT_BYTES
from ..client import FileListing
from .repository import CommitTarget, HubRepository

_GITIGNORE_FILE = ".gitignore"
_REPLACE_HINT = "Pass --replace to confirm. Earlier commits keep the old content."
_EDITED_CARD_HINT = f"Copy the edits to {CARD_FILE} and build again, then pass --replace."
# The README that the Hub's "new dataset" form creates has at most a license.
_BLANK_README_PATTERN = re.compile(rb"\s*(---\r?\n(license\w*:[^\n]*\n)*---\s*)?")


class CommitPlan(Struct, frozen=True):
    added: list[str]
    updated: list[str]
    deleted: list[str]
    overwritten: list[str]
    """The updated and deleted paths whose published content no release pins."""

    @property
    def upload_paths(self) -> list[str]:
        return self.added + self.updated

    @property
    def has_changes(self) -> bool:
        return bool(self.upload_paths or self.deleted)


def format_commit_title(release: ValidatedRelease) -> str:
    """Return the title by which a later run, of any kcur version, identifies this release's commit."""
    return f"Publish release {release.files[MANIFEST_FILE][:12]}"


def find_differing_paths(
    repo: HubRepository, release: ValidatedRelease, commit: str, remote_files: FileListing
) -> list[str]:
    """Return the release's paths that are missing or different in `commit`, listed as `remote_files`."""

    def is_identical(path: str, sha256: str) -> bool:
        remote_file = remote_files.get(path)
        if remote_file is None or not remote_file.matches_local_file(release.directory / path, sha256):
            return False
        return not remote_file.has_only_xet_hash or repo.hash_remote_file(commit, path) == sha256

    return sorted(path for path, sha256 in release.files.items() if not is_identical(path, sha256))


def build_commit_plan(
    repo: HubRepository, release: ValidatedRelease, target: CommitTarget, *, replace: bool
) -> CommitPlan:
    """Return the changes that turn `target.parent` into `release`.

    Only files of the previously published release are deleted.

    Raises:
        KcurError: The repo would drop or override a file of the release; or `replace` is false and the
            commit would change a published config, or overwrite a file that belongs to no release or was
            edited on the Hub.
    """
    remote_files = {} if target.is_empty else repo.list_files(target.parent)
    differing_paths = find_differing_paths(repo, release, target.parent, remote_files)
    published_manifest = (
        _read_published_manifest(repo, target.parent, remote_files)
        if MANIFEST_FILE in differing_paths
        else release.manifest
    )
    published_hashes = published_manifest.get_file_hashes() if published_manifest else {}
    managed_paths = {MANIFEST_FILE, README_FILE, *published_hashes} if published_manifest else set()
    updated_paths = [path for path in differing_paths if path in remote_files]
    deleted_paths = sorted((managed_paths & remote_files.keys()) - release.files.keys())
    pinned_files = {
        path: remote_files[path] for path in updated_paths + deleted_paths if path in published_hashes
    }
    overwrite_problems = list(_find_edit_problems(repo, target.parent, pinned_files, published_hashes))
    if overwrite_problems and repo.list_commits(target.parent)[0].title == format_commit_title(release):
        overwrite_problems = []  # Nothing was edited: this run repairs its own corrupt commit.
    unmanaged_paths = [path for path in updated_paths if path not in managed_paths]
    overwrite_problems += _find_unmanaged_file_problems(repo, target.parent, unmanaged_paths, remote_files)
    overwritten_paths = [problem.file for problem in overwrite_problems if problem.file]
    # A Kernel RLM release does not pin its README, so it is replaced, but edits to it cannot be detected.
    if published_manifest and README_FILE in updated_paths and README_FILE not in published_hashes:
        overwritten_paths.append(README_FILE)
    plan = CommitPlan(
        added=[path for path in differing_paths if path not in remote_files],
        updated=updated_paths,
        deleted=deleted_paths,
        overwritten=sorted(overwritten_paths),
    )
    problems = list(_find_override_problems(repo.repo_name, remote_files))
    if not replace:
        problems += _find_config_change_problems(published_manifest or Manifest(), release.manifest)
        problems += overwrite_problems
    if _GITIGNORE_FILE in remote_files and plan.upload_paths:
        gitignore = repo.read_remote_file(target.parent, _GITIGNORE_FILE)
        problems += _find_gitignore_problems(gitignore, plan.upload_paths)
    if problems:
        raise KcurError(f"Refusing to publish to {repo.repo_id}. Nothing was written.", problems)
    return plan


def _read_published_manifest(repo: HubRepository, commit: str, remote_files: FileListing) -> Manifest | None:
    """Return the manifest at `commit`, or None if the file is missing or is not a release manifest."""
    if MANIFEST_FILE not in remote_files or remote_files[MANIFEST_FILE].size_bytes > MAX_TEXT_BYTES:
        return None
    data = repo.read_remote_file(commit, MANIFEST_FILE)
    try:
        return parse_manifest(data, f"the {MANIFEST_FILE} in {repo.repo_id}")
    except KcurError as error:
        if any(problem.code == "schema-version" for problem in error.problems):
            raise
        return None


def _find_config_change_problems(old_manifest: Manifest, new_manifest: Manifest) -> Iterator[Problem]:
    for name, old_entry in old_manifest.configs.items():
        path, old_sha256 = old_entry.jsonl_path, old_entry.jsonl_sha256
        if name not in new_manifest.configs:
            yield Problem(
                "config-removed", f"the published config {name} would be removed", _REPLACE_HINT, path
            )
        elif (new_sha256 := new_manifest.configs[name].jsonl_sha256) != old_sha256:
            message = f"the published config {name} would change"
            yield Problem("config-changed", message, _REPLACE_HINT, path, None, old_sha256, new_sha256)


def _find_unmanaged_file_problems(
    repo: HubRepository, commit: str, unmanaged_paths: list[str], remote_files: FileListing
) -> Iterator[Problem]:
    # Beside other files, even a README that has only a license describes another dataset.
    is_new_repo = all(path == README_FILE or path.startswith(".") for path in remote_files)
    for path in unmanaged_paths:
        if not (is_new_repo and _BLANK_README_PATTERN.fullmatch(repo.read_remote_file(commit, path))):
            message = "this file is not part of a published release, and would be overwritten"
            yield Problem("foreign-file", message, _REPLACE_HINT, path)


def _find_edit_problems(
    repo: HubRepository, commit: str, files: FileListing, published_hashes: Mapping[str, str]
) -> Iterator[Problem]:
    """Yield a problem for each of `files` that no longer has the hash that was published."""
    for path, file in files.items():
        if (file.lfs_sha256 or repo.hash_remote_file(commit, path)) != published_hashes[path]:
            message = "this file was edited on the Hub after it was published, and the edits would be lost"
            yield Problem(
                "edited-file", message, _EDITED_CARD_HINT if path == README_FILE else _REPLACE_HINT, path
            )


def _find_override_problems(repo_name: str, remote_files: FileListing) -> Iterator[Problem]:
    messages = {
        ".huggingface.yaml": "this file overrides the card, so `load_dataset` could return other rows",
        f"{repo_name}.py": "`load_dataset` treats this file as a loading script, and fails",
    }
    hint = "Delete the file from the repo, or publish to another repo."
    for path, message in messages.items():
        if path in remote_files:
            yield Problem("overriding-file", message, hint, path)


def _find_gitignore_problems(gitignore: bytes, paths: list[str]) -> Iterator[Problem]:
    """Yield a problem for each path that `HfApi.create_commit` would silently omit from the commit."""
    spec = GitIgnoreSpec([])
    for line in gitignore.decode("utf-8-sig", "replace").splitlines():
        with suppress(ValueError, re.error):  # Git skips an invalid pattern.
            spec += GitIgnoreSpec.from_lines([line])
    hint = "Remove the matching pattern from .gitignore."
    for path in spec.match_files(paths):
        yield Problem("ignored-file", "the repo's .gitignore matches this file", hint, path)
