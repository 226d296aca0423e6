"""A fake Hugging Face Hub on a loopback port, for use with the real client libraries.

    with FakeHub() as hub:
        commit = hub.create_commit("ada/tasks", {"tasks.jsonl": b"..."})

Inside the block, this process and its children use the fake Hub, an empty cache and ada's write token.
The `hub` fixture provides the same context.
"""

import os
import shutil
import sys
import tempfile
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from .repos import READ_TOKEN, WRITE_TOKEN, Repo
from .routes import Router
from .server import FAULTS, Server

__all__ = ["FAULTS", "READ_TOKEN", "WRITE_TOKEN", "FakeHub", "hub"]


class FakeHub:
    def __init__(self):
        self.repos = {}
        self.lfs_objects = {}
        self.requests = []
        # Called before each request is served. It may return one of `FAULTS`, a status code or a `Response`.
        self.intercept = lambda request: None
        self.lfs_threshold_bytes = 10_000_000
        self.page_size = 1000
        # Simulates a Xet repo whose listing has no SHA-256 for large files.
        self.omit_lfs_sha256 = False
        # Simulates a gated repo before access is granted: hashes are masked, and downloads are rejected.
        self.is_access_denied = False

    def __enter__(self):
        from huggingface_hub import close_session, constants

        with ExitStack() as stack:
            self.home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hub-")))
            server = stack.enter_context(Server(self, Router(self)))
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(close_session)
            self.url = f"http://127.0.0.1:{server.server_port}"
            self.env = {
                "HF_ENDPOINT": self.url,
                "HF_HOME": str(self.home),
                "HF_TOKEN": WRITE_TOKEN,
                "HF_HUB_DISABLE_XET": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            }
            stack.enter_context(mock.patch.dict(os.environ, self.env))
            # The clients read the environment variables once, on import.
            stack.enter_context(
                mock.patch.multiple(
                    constants,
                    ENDPOINT=self.url,
                    HUGGINGFACE_CO_URL_TEMPLATE=self.url + "/{repo_id}/resolve/{revision}/{filename}",
                    HF_HUB_CACHE=str(self.home / "hub"),
                    HF_ASSETS_CACHE=str(self.home / "assets"),
                    HF_TOKEN_PATH=str(self.home / "token"),
                    HF_HUB_DISABLE_XET=True,
                    HF_HUB_DISABLE_TELEMETRY=True,
                )
            )
            if datasets := sys.modules.get("datasets"):
                stack.enter_context(
                    mock.patch.multiple(
                        datasets.config,
                        HF_ENDPOINT=self.url,
                        HUB_DATASETS_URL=self.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                        HF_DATASETS_CACHE=self.home / "datasets",
                    )
                )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def create_commit(self, repo_id, files, *, branch="main", private=True):
        """Create a commit without a request, and return its id. The repo is created if it does not exist.

        `files` is a directory, or a mapping from each path to its bytes (None deletes the path).
        """
        if isinstance(files, Path):
            paths = (path for path in files.rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        repo = self.repos.setdefault(repo_id, Repo(repo_id, private))
        ref = f"refs/heads/{branch}"
        return repo.create_commit(ref, repo.refs.get(ref, repo.head), files, "Upload files").id

    def get_files(self, repo_id, revision="main"):
        """Return the content of each file at `revision`, by path."""
        return self.repos[repo_id].resolve_revision(revision).files

    def inject_fault(self, route, fault, *, count=1):
        """Fail the next `count` requests to `route`, such as "commit" or "tree", with `fault`."""
        faults = iter([fault] * count)
        self.intercept = lambda request: next(faults, None) if request.route == route else None

    def clear_cache(self):
        shutil.rmtree(self.home)
        self.home.mkdir()


@pytest.fixture
def hub():
    warnings.filterwarnings("ignore", "Use 'content=")  # Emitted by huggingface_hub's uploads.
    with FakeHub() as fake_hub:
        yield fake_hub
