"""Lists every request that each command sends. Document the reason for any new request here."""

import pytest

import kernel_curriculum as kc
from tests.curricula import read_directory_files
from tests.hub.releases import REPO_ID, build_release, get_requested_routes, make_tasks

# Read the branch's head and the repo's visibility.
TARGET_ROUTES = ["info"]
# Ask which files use LFS, get their URLs, upload each, and check that the branch has not moved.
UPLOAD_ROUTES = ["preupload", "lfs_batch", "lfs_upload", "lfs_upload", "info"]
# huggingface_hub validates the card before the commit, and kcur verifies the listing afterwards.
COMMIT_ROUTES = ["validate_yaml", "commit", "tree"]
# Check that the Hub is reachable, and get the listing that the manifest is verified against.
# `snapshot_download` requests the listing again, and stores it in HF_HUB_CACHE for offline use.
LISTING_REQUESTS = ["GET info", "GET tree", "GET tree"]


def pop_requests(hub):
    """Return the requests since the last call, sorted, as "METHOD path" or "METHOD route"."""
    requests = [
        f"{request.method} {request.path_parameters.get('path', request.route)}" for request in hub.requests
    ]
    hub.requests.clear()
    return sorted(requests)


def get_expected_requests(*paths):
    """Return the requests for a commit's listing and for `paths`: `hf_hub_download` sends two per file."""
    return sorted([*LISTING_REQUESTS, *(f"{method} {path}" for path in paths for method in ("HEAD", "GET"))])


@pytest.mark.parametrize("task_count", [1, 2000])
@pytest.mark.parametrize("tag", [None, "v1"])
def test_publish_sends_expected_requests_for_new_repo(hub, tmp_path, task_count, tag):
    kc.publish(build_release(tmp_path, easy=make_tasks(*range(task_count))), repo_id=REPO_ID, tag=tag)
    expected_routes = ["info", "create", *TARGET_ROUTES, *UPLOAD_ROUTES, *COMMIT_ROUTES]
    assert get_requested_routes(hub) == expected_routes + (["tag"] if tag else [])


def test_publish_sends_expected_requests_for_update(hub, release, tmp_path):
    hub.create_commit(REPO_ID, release)
    kc.publish(build_release(tmp_path, easy=make_tasks(1, 2), hard=make_tasks(3)), repo_id=REPO_ID, tag="v2")
    # Find the changed files, download the published manifest and card, and check that the tag is unused.
    plan_routes = ["tree", *["resolve"] * 4, "refs"]
    assert get_requested_routes(hub) == [*TARGET_ROUTES, *plan_routes, *UPLOAD_ROUTES, *COMMIT_ROUTES, "tag"]


def test_publish_sends_expected_requests_for_unchanged_release(hub, release):
    kc.publish(release, repo_id=REPO_ID, tag="v1")
    hub.requests.clear()
    kc.publish(release, repo_id=REPO_ID, tag="v1")
    assert get_requested_routes(hub) == [*TARGET_ROUTES, "tree", "refs"]


def test_download_sends_expected_requests_for_release(hub, release, tmp_path):
    commit = hub.create_commit(REPO_ID, release)
    kc.download(REPO_ID, revision=commit, output=tmp_path / "first")
    assert pop_requests(hub) == get_expected_requests(*read_directory_files(release))
    for output in ("first", "second"):
        kc.download(REPO_ID, revision=commit, output=tmp_path / output)
    assert pop_requests(hub) == []


def test_download_sends_expected_requests_for_config(hub, release, tmp_path):
    commit = hub.create_commit(REPO_ID, release)
    for expected_requests in (get_expected_requests("manifest.json", "original/easy.jsonl"), []):
        kc.download(REPO_ID, revision=commit, config="easy", output=tmp_path / "easy.jsonl")
        assert pop_requests(hub) == expected_requests


def test_load_sends_expected_requests(hub, release):
    commit = hub.create_commit(REPO_ID, release)
    for expected_requests in (get_expected_requests("manifest.json", "data/easy/train.parquet"), []):
        kc.load(REPO_ID, "easy", revision=commit)
        assert pop_requests(hub) == expected_requests


def test_download_reuses_file_cached_for_other_commit(hub, release, tmp_path):
    old_commit = hub.create_commit(REPO_ID, release)
    kc.download(REPO_ID, revision=old_commit, config="easy", output=tmp_path / "old.jsonl")
    new_commit = hub.create_commit(REPO_ID, {"notes.txt": b"later"})
    hub.requests.clear()
    kc.download(REPO_ID, revision=new_commit, config="easy", output=tmp_path / "new.jsonl")
    assert pop_requests(hub) == [*LISTING_REQUESTS, "HEAD manifest.json", "HEAD original/easy.jsonl"]
