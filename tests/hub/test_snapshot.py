import json
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from kernel_curriculum.errors import KcurError, UnavailableError, UsageError
from kernel_curriculum.hub.snapshot import Snapshot
from tests.fake_hub import FAULTS
from tests.fake_hub.repos import compute_blob_id, hash_bytes
from tests.fake_hub.server import Response
from tests.hub.releases import REPO_ID

OLD_FILES = {"level1/a b#1.py": b"old a", "level1/b.py": b"old b", "data/train.parquet": b"old table"}
NEW_FILES = {path: content.replace(b"old", b"new") for path, content in OLD_FILES.items()}


def read_snapshot_files(commit, paths=OLD_FILES):
    return {
        path: local_path.read_bytes()
        for path, local_path in Snapshot(REPO_ID, commit).fetch_files(paths).items()
    }


def test_snapshot_reads_files_of_old_commit(hub, capfd):
    hub.page_size = 2
    old_commit = hub.create_commit(REPO_ID, OLD_FILES)
    hub.create_commit(REPO_ID, NEW_FILES)
    assert set(Snapshot(REPO_ID, old_commit).files) == {".gitattributes", *OLD_FILES}
    assert read_snapshot_files(old_commit.upper()) == OLD_FILES
    assert capfd.readouterr() == ("", "")


def test_snapshot_sends_no_request_when_cached(hub):
    commit = hub.create_commit(REPO_ID, OLD_FILES)
    read_snapshot_files(commit)
    hub.requests.clear()
    assert read_snapshot_files(commit) == OLD_FILES
    assert hub.requests == []


def test_snapshot_reads_snapshot_download_cache_offline(hub, monkeypatch):
    commit = hub.create_commit(REPO_ID, OLD_FILES)
    snapshot_download(REPO_ID, repo_type="dataset", revision=commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_snapshot_files(commit) == OLD_FILES


def write_legacy_listing(commit, lfs_sha256):
    """Write the listing of `OLD_FILES`, in the format and at the path that kcur 0.2.0 used."""
    entries = {
        path: {"type": "file", "path": path, "oid": compute_blob_id(content), "size": len(content)}
        for path, content in OLD_FILES.items()
    }
    entries["data/train.parquet"] |= {"oid": "0" * 40, "lfs": {"oid": lfs_sha256}, "xetHash": None}
    directory = Path(constants.HF_HUB_CACHE, "datasets--" + REPO_ID.replace("/", "--"), "kcur")
    directory.mkdir(parents=True)
    (directory / f"{commit}.v1.json").write_text(json.dumps([commit, entries]))


def test_snapshot_reads_cache_of_version_0_2_offline(hub, monkeypatch):
    commit = hub.create_commit(REPO_ID, OLD_FILES)
    for path in OLD_FILES:
        hf_hub_download(REPO_ID, path, repo_type="dataset", revision=commit)
    write_legacy_listing(commit, hash_bytes(OLD_FILES["data/train.parquet"]))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_snapshot_files(commit) == OLD_FILES


@pytest.mark.parametrize("has_masked_legacy_listing", [False, True])
def test_snapshot_reads_gated_repo_once_access_is_granted(hub, has_masked_legacy_listing):
    commit = hub.create_commit(REPO_ID, OLD_FILES)
    if has_masked_legacy_listing:
        write_legacy_listing(commit, "*" * 64)
    hub.is_access_denied = True
    with pytest.raises(KcurError, match="is gated"):
        read_snapshot_files(commit)
    hub.is_access_denied = False
    assert read_snapshot_files(commit) == OLD_FILES


def test_snapshot_cache_is_compatible_with_huggingface_hub(hub):
    commit = hub.create_commit(REPO_ID, OLD_FILES)
    read_snapshot_files(commit)
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []
    for path, content in OLD_FILES.items():
        cached_path = hf_hub_download(
            REPO_ID, path, repo_type="dataset", revision=commit, local_files_only=True
        )
        assert Path(cached_path).read_bytes() == content
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert cache.size_on_disk == sum(map(len, hub.get_files(REPO_ID).values()))
    cache.delete_revisions(commit).execute()
    assert read_snapshot_files(commit) == OLD_FILES


@pytest.mark.parametrize("path", ["../../../../outside.py", "..\\outside.py", "{home}/outside.py"])
def test_snapshot_rejects_path_traversal_in_listing(hub, path):
    commit, path, outside_file = (
        hub.create_commit(REPO_ID, OLD_FILES),
        path.format(home=hub.home),
        hub.home / "outside.py",
    )
    outside_file.write_text("unchanged")
    hub.inject_fault("tree", Response([{"type": "file", "path": path, "oid": "0" * 40, "size": 1}]))
    with pytest.raises(KcurError, match="points outside"):
        read_snapshot_files(commit, [path])
    assert outside_file.read_text() == "unchanged"


def test_snapshot_requests_listing_again_after_mismatch(hub):
    commit, path = hub.create_commit(REPO_ID, OLD_FILES), "level1/b.py"
    entries = [
        {"type": "file", "path": name, "oid": "0" * 40, "size": 1} for name in (".gitattributes", path)
    ]
    hub.inject_fault("tree", Response(entries), count=2)
    with pytest.raises(UnavailableError, match="does not match the listing"):
        read_snapshot_files(commit, [path])
    assert read_snapshot_files(commit, [path]) == {path: OLD_FILES[path]}


def test_snapshot_never_falls_back_to_other_commit_offline(hub, monkeypatch):
    old_commit, new_commit = hub.create_commit(REPO_ID, OLD_FILES), hub.create_commit(REPO_ID, NEW_FILES)
    read_snapshot_files(old_commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE"):
        read_snapshot_files(new_commit)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("path", ["level1/b.py", "data/train.parquet"])
@pytest.mark.parametrize("request_index", range(7))
def test_snapshot_retries_fault_at_each_request(hub, fault, path, request_index):
    commit = hub.create_commit(REPO_ID, OLD_FILES)
    hub.intercept = lambda request: fault if len(hub.requests) == request_index + 1 else None
    assert read_snapshot_files(commit, [path]) == {path: OLD_FILES[path]}
    assert len(hub.requests) > request_index + 1


@pytest.mark.parametrize("revision", ["main", "short", "v1", None])
def test_snapshot_reports_commit_of_unpinned_revision(hub, revision):
    commit = hub.create_commit(REPO_ID, OLD_FILES)
    hub.repos[REPO_ID].refs["refs/tags/v1"] = hub.repos[REPO_ID].head
    with pytest.raises(KcurError, match=f"is now {commit}"):
        Snapshot(REPO_ID, commit[:12] if revision == "short" else revision)


@pytest.mark.parametrize("repo_id", ["tasks", "a/b/c", "../x", "https://huggingface.co/datasets/a/b", ""])
def test_snapshot_raises_usage_error_for_malformed_repo_id(repo_id):
    with pytest.raises(UsageError, match="OWNER/NAME"):
        Snapshot(repo_id, "0" * 40)


def test_progress_reaches_total(hub):
    commit, updates = hub.create_commit(REPO_ID, {"big.jsonl": b"x" * 25_000_000}), []
    Snapshot(REPO_ID, commit).fetch_files(
        ["big.jsonl"], progress=lambda stage, done, total: updates.append((done, total))
    )
    assert 0 < updates[0][0] < 25_000
    assert updates[-1] == (25_000, 25_000)


def test_progress_callback_is_serialized(hub):
    files = {f"{number}.py": b"x" * 1000 for number in range(16)}
    commit, updates = hub.create_commit(REPO_ID, files), []

    def record_progress(stage, done, total):
        updates.append(done)
        time.sleep(0.005)
        updates.append(done)

    Snapshot(REPO_ID, commit).fetch_files(files, progress=record_progress)
    assert updates == sorted([*range(1, 17)] * 2)
