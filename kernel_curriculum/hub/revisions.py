"""Rules for branch names, tag names and commit ids. The CLI imports this module at startup."""

import re

from ..errors import UsageError

DEFAULT_BRANCH = "main"

_COMMIT_ID = re.compile(r"[0-9a-fA-F]{40}|[0-9a-fA-F]{64}")
# The rules of `git check-ref-format`.
_INVALID_REF_NAME = re.compile(r"[ ~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|^[-/]|[./]$|^(@|HEAD)?$|^refs/")


def is_commit_id(revision: str) -> bool:
    """Return whether `revision` is a full SHA-1 or SHA-256 commit id."""
    return bool(_COMMIT_ID.fullmatch(revision))


def check_tag_name(tag: str) -> None:
    """Raise `UsageError` if git rejects `tag`, or if it looks like a commit id or the default branch."""
    if _INVALID_REF_NAME.search(tag) or not tag.isprintable() or tag == DEFAULT_BRANCH or is_commit_id(tag):
        raise UsageError(f"{tag!r} is not a valid tag name. Choose a name such as v1.0.")
