import json
import os
import shutil

import pytest
from huggingface_hub import close_session, constants

import kernel_curriculum as kc
from kernel_curriculum import KcurError, UnavailableError, UsageError
from kernel_curriculum.hub import download as download_module
from kernel_curriculum.utils.files import hash_bytes
from tests.curricula import read_directory_files
from tests.fake_hub.repos import Commit
from tests.fake_hub.server import Response
from tests.hub.releases import REPO_ID, make_kernel_rlm_files, make_tasks
from tests.support import run_kcur

OLD_FILES = make_kernel_rlm_files(easy=make_tasks(1, 2), hard=make_tasks(3))
NEW_FILES = make_kernel_rlm_files(easy=make_tasks(2, 1), hard=make_tasks(3))
JSONL_PATH = "original/easy.jsonl"


@pytest.fixture
def commit(hub):
    """Create two commits, and return the id of the older one."""
    old_commit = hub.create_commit(REPO_ID, {**OLD_FILES, "notes.txt": b"not part of the release"})
    hub.create_commit(REPO_ID, NEW_FILES)
    return old_commit


def download_easy_config(commit, output, **options):
    return kc.download(REPO_ID, revision=commit, config="easy", output=output, **options)


def get_snapshot_directory(hub, commit):
    return hub.home / "hub" / "datasets--ada--tasks" / "snapshots" / commit


def test_download_writes_exact_bytes_of_config(commit, tmp_path):
    output = tmp_path / "deep" / "easy.jsonl"
    result = download_easy_config(commit, output, expected_sha256=hash_bytes(OLD_FILES[JSONL_PATH]).upper())
    assert read_directory_files(tmp_path) == {"deep/easy.jsonl": OLD_FILES[JSONL_PATH]}
    assert (result.changed, result.sha256) == (True, hash_bytes(OLD_FILES[JSONL_PATH]))
    assert not download_easy_config(commit, output).changed


@pytest.mark.parametrize("state", ["missing", "empty", "nonempty"])
def test_download_writes_valid_curriculum_for_release(commit, tmp_path, state):
    output, existing_files = tmp_path / "out", {"existing.txt": b"existing"} if state == "nonempty" else {}
    if state != "missing":
        output.mkdir(mode=0o700)
    for path, content in existing_files.items():
        (output / path).write_bytes(content)
    assert kc.download(REPO_ID, revision=commit, output=output).changed
    assert read_directory_files(output) == OLD_FILES | existing_files
    assert kc.validate(output).ok
    assert state == "missing" or output.stat().st_mode & 0o777 == 0o700
    assert not kc.download(REPO_ID, revision=commit, output=output).changed


def test_download_does_not_replace_working_directory(commit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kc.download(REPO_ID, revision=commit, output=".")
    assert "manifest.json" in os.listdir()  # noqa: PTH208


def test_download_never_overwrites_different_file(hub, commit, tmp_path):
    kc.download(REPO_ID, revision=hub.repos[REPO_ID].head.id, output=tmp_path)
    (tmp_path / "README.md").unlink()
    original_files = read_directory_files(tmp_path)
    with pytest.raises(KcurError) as release_error:
        kc.download(REPO_ID, revision=commit, output=tmp_path)
    assert {problem.file for problem in release_error.value.problems} == {
        JSONL_PATH,
        "data/easy/train.parquet",
        "manifest.json",
    }
    with pytest.raises(
        KcurError,
        match=f"(?s)overwrite.*{hash_bytes(OLD_FILES[JSONL_PATH])}.*{hash_bytes(NEW_FILES[JSONL_PATH])}",
    ):
        download_easy_config(commit, tmp_path / JSONL_PATH)
    assert read_directory_files(tmp_path) == original_files


def test_download_writes_nothing_when_parent_path_is_file(commit, tmp_path):
    (tmp_path / "data").write_bytes(b"existing")
    with pytest.raises(KcurError, match="data: this is a file"):
        kc.download(REPO_ID, revision=commit, output=tmp_path)
    assert read_directory_files(tmp_path) == {"data": b"existing"}


@pytest.mark.parametrize(
    "concurrent_content", [b"something else", OLD_FILES[JSONL_PATH]], ids=["other", "same"]
)
def test_download_preserves_concurrently_created_file(hub, commit, tmp_path, concurrent_content):
    output = tmp_path / "easy.jsonl"
    hub.intercept = lambda request: output.write_bytes(concurrent_content) and None
    if concurrent_content == OLD_FILES[JSONL_PATH]:
        download_easy_config(commit, output)
    else:
        with pytest.raises(KcurError, match="overwrite"):
            download_easy_config(commit, output)
    assert read_directory_files(tmp_path) == {"easy.jsonl": concurrent_content}


def test_concurrent_downloads_share_output_directory(hub, commit, tmp_path, monkeypatch):
    output, fsync_file = tmp_path / "out", download_module.fsync_file

    def run_concurrent_download(path):
        monkeypatch.setattr(download_module, "fsync_file", fsync_file)
        kc.download(REPO_ID, revision=commit, output=output)

    monkeypatch.setattr(download_module, "fsync_file", run_concurrent_download)
    kc.download(REPO_ID, revision=commit, output=output)
    assert read_directory_files(tmp_path) == {f"out/{path}": content for path, content in OLD_FILES.items()}


def test_download_succeeds_without_hard_link_support(commit, tmp_path, monkeypatch):
    def raise_permission_error(*args):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(download_module.os, "link", raise_permission_error)
    download_easy_config(commit, tmp_path / "easy.jsonl")
    assert read_directory_files(tmp_path) == {"easy.jsonl": OLD_FILES[JSONL_PATH]}


def test_download_never_writes_through_symlink(commit, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "out" / "original").symlink_to(tmp_path / "outside")
    (tmp_path / "dangling").symlink_to(tmp_path / "outside" / "file")
    with pytest.raises(KcurError, match="points outside"):
        kc.download(REPO_ID, revision=commit, output=tmp_path / "out")
    with pytest.raises(KcurError, match="overwrite"):
        download_easy_config(commit, tmp_path / "dangling")
    assert read_directory_files(tmp_path) == {}


def test_download_rejects_path_traversal_in_manifest(hub, tmp_path):
    manifest = json.loads(OLD_FILES["manifest.json"]) | {"files": {"../escaped": hash_bytes(b"x")}}
    commit = hub.create_commit(REPO_ID, {**OLD_FILES, "manifest.json": json.dumps(manifest).encode()})
    with pytest.raises(KcurError, match="is not allowed in a release"):
        kc.download(REPO_ID, revision=commit, output=tmp_path / "out")
    assert read_directory_files(tmp_path) == {}


def test_download_rejects_manifest_mismatch_when_output_has_expected_sha256(commit, tmp_path):
    output = tmp_path / "easy.jsonl"
    output.write_bytes(NEW_FILES[JSONL_PATH])
    with pytest.raises(
        KcurError, match=f"(?s){hash_bytes(NEW_FILES[JSONL_PATH])}.*{hash_bytes(OLD_FILES[JSONL_PATH])}"
    ):
        download_easy_config(commit, output, expected_sha256=hash_bytes(NEW_FILES[JSONL_PATH]))


@pytest.mark.parametrize("fault", ["dropped", 401])
def test_download_accepts_output_with_expected_sha256_when_hub_fails(
    hub, commit, tmp_path, retry_delays, fault
):
    output = tmp_path / "easy.jsonl"
    output.write_bytes(OLD_FILES[JSONL_PATH])
    hub.intercept = lambda request: fault
    result = download_easy_config(commit, output, expected_sha256=hash_bytes(OLD_FILES[JSONL_PATH]))
    assert (result.changed, result.manifest_checked, retry_delays) == (False, False, [])
    with pytest.raises(KcurError):
        download_easy_config(commit, output)


def test_download_writes_nothing_when_commit_differs_from_manifest(hub, tmp_path):
    commit = hub.create_commit(REPO_ID, NEW_FILES | {"manifest.json": OLD_FILES["manifest.json"]})
    with pytest.raises(KcurError, match="does not match its own manifest") as error:
        kc.download(REPO_ID, revision=commit, output=tmp_path / "out")
    assert {problem.file for problem in error.value.problems} == {JSONL_PATH, "data/easy/train.parquet"}
    with pytest.raises(KcurError, match="does not match its own manifest"):
        kc.load(REPO_ID, "easy", revision=commit)
    assert read_directory_files(tmp_path) == {}


@pytest.mark.parametrize(
    ("parquet_bytes", "expected_message"),
    [
        (b"text", "is not a valid Parquet file"),
        (b"PAR1" + b"\xff" * 40 + OLD_FILES["data/easy/train.parquet"][44:], "is not a valid Parquet file"),
        (OLD_FILES["data/hard/train.parquet"], "has 1 rows"),
    ],
    ids=["text", "corrupt", "short"],
)
def test_load_rejects_invalid_pinned_parquet(hub, parquet_bytes, expected_message):
    manifest = json.loads(OLD_FILES["manifest.json"])
    manifest["configs"]["easy"]["parquet_sha256"] = hash_bytes(parquet_bytes)
    commit = hub.create_commit(
        REPO_ID, {"data/easy/train.parquet": parquet_bytes, "manifest.json": json.dumps(manifest).encode()}
    )
    with pytest.raises(KcurError, match=expected_message):
        kc.load(REPO_ID, "easy", revision=commit)


@pytest.mark.parametrize("reports_served_commit", [True, False])
def test_download_rejects_files_of_other_commit(hub, commit, tmp_path, reports_served_commit):
    repo = hub.repos[REPO_ID]
    requested_commit, served_commit = (
        repo.commits[commit],
        Commit(repo.head.id if reports_served_commit else commit, None, "", repo.head.files),
    )
    repo.resolve_revision = lambda revision: (
        served_commit if hub.requests[-1].route == "resolve" else requested_commit
    )
    with pytest.raises(UnavailableError, match="does not match the listing"):
        download_easy_config(commit, tmp_path / "easy.jsonl")
    with pytest.raises(UnavailableError, match="does not match the listing"):
        kc.load(REPO_ID, "easy", revision=commit)
    assert not (get_snapshot_directory(hub, commit) / "manifest.json").exists()
    del repo.resolve_revision
    download_easy_config(commit, tmp_path / "easy.jsonl")
    assert read_directory_files(tmp_path) == {"easy.jsonl": OLD_FILES[JSONL_PATH]}


@pytest.mark.parametrize("omit_lfs_sha256", [False, True])
@pytest.mark.parametrize("corruption", ["edited", "swapped"])
def test_corrupt_cache_is_repaired_only_online(
    hub, commit, tmp_path, monkeypatch, corruption, omit_lfs_sha256
):
    hub.omit_lfs_sha256, head = omit_lfs_sha256, hub.repos[REPO_ID].head.id
    for revision in (commit, head):
        kc.download(REPO_ID, revision=revision, output=tmp_path / revision)
    if corruption == "swapped":
        shutil.rmtree(get_snapshot_directory(hub, commit))
        shutil.copytree(get_snapshot_directory(hub, head), get_snapshot_directory(hub, commit), symlinks=True)
    else:
        for path, content in NEW_FILES.items():
            (get_snapshot_directory(hub, commit) / path).write_bytes(content)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="cached copy"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        kc.load(REPO_ID, "easy", revision=commit)
    assert kc.load(REPO_ID, "easy", revision=commit).to_list() == make_tasks(1, 2)
    kc.download(REPO_ID, revision=commit, output=tmp_path / "again")
    assert read_directory_files(tmp_path / "again") == OLD_FILES


@pytest.mark.parametrize("fault", ["dropped", 401, 404, 500])
def test_load_returns_only_cached_commit_when_hub_fails(hub, commit, fault):
    kc.load(REPO_ID, "easy", revision=commit)
    hub.intercept = lambda request: fault
    assert kc.load(REPO_ID, "easy", revision=commit).to_list() == make_tasks(1, 2)
    with pytest.raises(KcurError):
        kc.load(REPO_ID, "easy", revision=hub.repos[REPO_ID].head.id)


def test_load_succeeds_offline_with_only_hf_hub_cache(hub, commit, monkeypatch):
    kc.load(REPO_ID, "easy", revision=commit)
    shutil.rmtree(constants.HF_ASSETS_CACHE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert kc.load(REPO_ID, "easy", revision=commit).to_list() == make_tasks(1, 2)


def test_download_rejects_corrupt_copy(commit, tmp_path, monkeypatch):
    def copy_reversed(source, destination):
        destination.write_bytes(source.read_bytes()[::-1])
        return destination

    monkeypatch.setattr(shutil, "copyfile", copy_reversed)
    with pytest.raises(UnavailableError):
        download_easy_config(commit, tmp_path / "easy.jsonl")
    assert read_directory_files(tmp_path) == {}


def test_editing_output_does_not_modify_cache(hub, commit, tmp_path):
    download_easy_config(commit, tmp_path / "easy.jsonl")
    (tmp_path / "easy.jsonl").write_text("edited")
    assert (get_snapshot_directory(hub, commit) / JSONL_PATH).read_bytes() == OLD_FILES[JSONL_PATH]


def test_download_reports_cause_of_each_invalid_request(hub, commit, tmp_path, monkeypatch):
    output = tmp_path / "x"
    with pytest.raises(KcurError, match="Choose from: easy, hard"):
        kc.download(REPO_ID, revision=commit, config="missing", output=output)
    with pytest.raises(KcurError, match="no such revision"):
        download_easy_config("0" * 40, output)
    with pytest.raises(KcurError, match="not a release"):
        download_easy_config(hub.repos[REPO_ID].head.get_history()[-1].id, output)
    with pytest.raises(KcurError, match="is a directory"):
        download_easy_config(commit, tmp_path)
    with pytest.raises(UsageError, match="64"):
        download_easy_config(commit, output, expected_sha256="abc")
    with pytest.raises(UsageError, match="--config"):
        kc.download(REPO_ID, revision=commit, output=output, expected_sha256="0" * 64)
    with pytest.raises(KcurError, match="no dataset ada/other"):
        kc.download("ada/other", revision=commit, output=output)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with pytest.raises(KcurError, match="Unset HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        download_easy_config(commit, output)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(KcurError, match="no Hub token"):
        download_easy_config(commit, output)
    assert read_directory_files(tmp_path) == {}


def test_download_command_respects_hf_hub_offline(hub, commit, tmp_path):
    arguments = [
        "download",
        "--repo-id",
        REPO_ID,
        "--revision",
        commit,
        "--config",
        "easy",
        "--json",
        "--output",
    ]
    offline_env = {"HF_HUB_OFFLINE": "1"}
    uncached_process = run_kcur(*arguments, tmp_path / "a", env=offline_env)
    assert (uncached_process.returncode, json.loads(uncached_process.stdout)["ok"], hub.requests) == (
        3,
        False,
        [],
    )
    online_process = run_kcur(*arguments, tmp_path / "a")
    assert (json.loads(online_process.stdout)["output"], online_process.stderr) == (str(tmp_path / "a"), "")
    assert run_kcur(*arguments, tmp_path / "b", env=offline_env).returncode == 0
    assert read_directory_files(tmp_path) == {"a": OLD_FILES[JSONL_PATH], "b": OLD_FILES[JSONL_PATH]}


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_download_error_omits_mirror_password(hub, commit, tmp_path, scheme):
    def simulate_broken_mirror(request):
        del request.headers["Authorization"]
        return Response() if request.method == "HEAD" else None

    hub.repos[REPO_ID].private, hub.intercept = False, simulate_broken_mirror
    host = hub.url.removeprefix("http://")
    env = {"HF_ENDPOINT": f"{scheme}ada:hunter2@{host}"}
    process = run_kcur("download", "--repo-id", REPO_ID, "--revision", commit, "--output", tmp_path, env=env)
    assert (process.returncode, host in process.stderr, "hunter2" in process.stderr) == (3, True, False)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "ALL_PROXY"])
def test_invalid_network_variable_fails_only_uncached_download(hub, commit, tmp_path, monkeypatch, variable):
    download_easy_config(commit, tmp_path / "first")
    close_session()
    monkeypatch.setenv(variable, hub.url.replace("http", "invalid"))
    download_easy_config(commit, tmp_path / "second")
    with pytest.raises(UnavailableError, match="SSL_CERT_FILE and the proxy"):
        download_easy_config(hub.repos[REPO_ID].head.id, tmp_path / "third")


def test_download_sends_mirror_password_without_logging_it(hub, commit, tmp_path):
    authorization_headers, faults = set(), {"tree": 500, "resolve": 500}

    def simulate_mirror(request):
        authorization_headers.add(request.headers["Authorization"])
        del request.headers["Authorization"]
        return faults.pop(request.route, None) if request.method == "GET" else None

    hub.repos[REPO_ID].private, hub.intercept = False, simulate_mirror
    env = {"HF_ENDPOINT": hub.url.replace("//", "//ada:hunter2@")}
    process = run_kcur("download", "--repo-id", REPO_ID, "--revision", commit, "--output", tmp_path, env=env)
    assert (process.returncode, faults, "hunter2" in process.stderr) == (0, {}, False)
    assert authorization_headers == {"Basic YWRhOmh1bnRlcjI="}
