"""The fake Hub's accounts, repos and commits."""

import hashlib
import secrets
from dataclasses import dataclass

USER = "ada"
NAMESPACES = (USER, "ada-lab")
WRITE_TOKEN = "hf_" + "Write" * 6 + "Tokn"
READ_TOKEN = "hf_" + "Read" * 7 + "Tokens"
ROLES = {WRITE_TOKEN: "write", READ_TOKEN: "read"}
GITATTRIBUTES = b"*.parquet filter=lfs diff=lfs merge=lfs -text\n"


@dataclass
class Commit:
    id: str
    parent: "Commit | None"
    title: str
    files: dict

    def get_history(self):
        return [self, *(self.parent.get_history() if self.parent else [])]


class Repo:
    def __init__(self, repo_id, private):
        self.id = repo_id
        self.private = private
        self.commits = {}
        self.refs = {}
        self.closed_pull_requests = set()
        self.create_commit("refs/heads/main", None, {".gitattributes": GITATTRIBUTES}, "initial commit")

    @property
    def head(self):
        return self.refs["refs/heads/main"]

    def create_commit(self, ref, parent, changes, title):
        files = {**(parent.files if parent else {}), **changes}
        retained_files = {path: content for path, content in files.items() if content is not None}
        commit = Commit(secrets.token_hex(20), parent, title, retained_files)
        self.commits[commit.id] = self.refs[ref] = commit
        return commit

    def resolve_revision(self, revision):
        for ref in (revision, f"refs/tags/{revision}", f"refs/heads/{revision}"):
            if ref in self.refs:
                return self.refs[ref]
        matches = (commit for commit in self.commits.values() if commit.id.startswith(revision))
        return next(matches, None) if len(revision) >= 5 else None

    def get_refs(self, prefix):
        return {
            ref.removeprefix(prefix): commit for ref, commit in self.refs.items() if ref.startswith(prefix)
        }


def compute_blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()


def format_lfs_pointer(content):
    version = "version https://git-lfs.github.com/spec/v1"
    return f"{version}\noid sha256:{hash_bytes(content)}\nsize {len(content)}\n".encode()
