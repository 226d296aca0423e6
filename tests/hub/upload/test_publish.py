import json
import shutil

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

import kernel_curriculum as kc
from kernel_curriculum import KcurError, UnavailableError, UsageError
from kernel_curriculum.hub.upload import publish as publish_module
from kernel_curriculum.hub.upload.secret_scanner import compute_fingerprint
from tests.curricula import read_directory_files
from tests.fake_hub import READ_TOKEN, WRITE_TOKEN
from tests.fake_hub.repos import GITATTRIBUTES
from tests.fake_hub.server import Response, make_error_response
from tests.hub.releases import REPO_ID, build_release, get_requested_routes, make_kernel_rlm_files, make_tasks
from tests.support import run_kcur

WRITE_ROUTES = {"create", "lfs_batch", "lfs_upload", "commit", "tag"}


def assert_publish_rejected(hub, release, match, **options):
    """Assert that `publish` raises an error that matches `match` before any write, and return the error."""
    hub.requests.clear()
    with pytest.raises(KcurError, match=f"(?s){match}") as error:
        kc.publish(release, **{"repo_id": REPO_ID, **options})
    assert not WRITE_ROUTES & set(get_requested_routes(hub))
    return error.value


def run_before_first_request(hub, route, action):
    """Call `action` just before the first request to `route` is served, to simulate another client."""

    def intercept(request):
        if request.route == route and get_requested_routes(hub).count(route) == 1:
            action()

    hub.requests.clear()
    hub.intercept = intercept


def test_publish_commits_only_manifest_files_to_new_private_repo(hub, release, tmp_path, capfd):
    release_copy = shutil.copytree(release, tmp_path / "copy")
    (release_copy / ".env").write_text("SECRET=1")
    (release_copy / "original" / "draft.jsonl").write_text("{}")
    result = kc.publish(release_copy, repo_id=REPO_ID)
    repo = hub.repos[REPO_ID]
    assert (result.commit, result.changed, result.created, result.private) == (repo.head.id, True, True, True)
    assert repo.private
    assert len(repo.commits) == 2
    assert hub.get_files(REPO_ID) == {".gitattributes": GITATTRIBUTES, **read_directory_files(release)}
    assert capfd.readouterr() == ("", "")


def test_publish_creates_no_commit_for_unchanged_release(hub, release):
    first = kc.publish(release, repo_id=REPO_ID)
    hub.requests.clear()
    second = kc.publish(release, repo_id=REPO_ID, revision=first.commit)
    assert (second.commit, second.changed, get_requested_routes(hub)) == (
        first.commit,
        False,
        ["info", "tree"],
    )


def test_dry_run_returns_plan_without_writing(hub, release):
    plan = kc.publish(release, repo_id=REPO_ID, tag="v1", dry_run=True)
    assert (plan.commit, plan.changed, plan.created) == (None, True, True)
    assert plan.added == sorted(read_directory_files(release))
    parent = hub.create_commit(REPO_ID, make_kernel_rlm_files(easy=make_tasks(1), removed=make_tasks(2)))
    plan = kc.publish(release, repo_id=REPO_ID, tag="v1", replace=True, dry_run=True)
    assert (plan.parent, plan.deleted) == (parent, ["data/removed/train.parquet", "original/removed.jsonl"])
    assert {request.method for request in hub.requests} == {"GET", "HEAD"}
    assert read_directory_files(hub.home) == {}


def test_publish_never_changes_repo_visibility(hub, release):
    assert not kc.publish(release, repo_id=REPO_ID, public=True).private
    assert not hub.repos[REPO_ID].private
    assert_publish_rejected(hub, release, "is public.*--public")
    hub.create_commit("ada/secret", {})
    assert kc.publish(release, repo_id="ada/secret", public=True).private
    assert hub.repos["ada/secret"].private


def test_publish_rejects_concurrently_created_public_repo(hub, release):
    run_before_first_request(hub, "create", lambda: hub.create_commit(REPO_ID, {}, private=False))
    with pytest.raises(KcurError, match="is public"):
        kc.publish(release, repo_id=REPO_ID)
    assert (list(hub.get_files(REPO_ID)), hub.lfs_objects) == ([".gitattributes"], {})


def test_publish_checks_content_of_concurrently_created_repo(hub, release):
    run_before_first_request(
        hub, "create", lambda: hub.create_commit(REPO_ID, make_kernel_rlm_files(removed=make_tasks(3)))
    )
    with pytest.raises(KcurError, match="removed would be removed"):
        kc.publish(release, repo_id=REPO_ID)


def test_publish_checks_target_branch_when_main_is_empty(hub, release):
    hub.create_commit(REPO_ID, make_kernel_rlm_files(removed=make_tasks(3)), branch="dev")
    assert_publish_rejected(hub, release, "removed would be removed", revision="dev")


def test_publish_rejects_stale_parent_without_changes(hub, release):
    parent = hub.create_commit(REPO_ID, {})
    first = kc.publish(release, repo_id=REPO_ID, revision=parent).commit
    assert_publish_rejected(hub, release, f"stale.*{first}", revision=parent)
    head = hub.create_commit(REPO_ID, {"notes.txt": b"later"})
    assert_publish_rejected(hub, release, f"stale.*{head}", revision=first)


def test_pending_marker_does_not_accept_other_commit(hub, release):
    parent = hub.create_commit(REPO_ID, {})
    hub.inject_fault("commit", 500, count=5)
    with pytest.raises(UnavailableError):
        kc.publish(release, repo_id=REPO_ID, revision=parent)
    hub.create_commit(REPO_ID, {"notes.txt": b"later"})
    assert_publish_rejected(hub, release, "stale", revision=parent)


def test_pending_marker_is_ignored_for_deleted_branch(hub, release):
    parent = hub.create_commit(REPO_ID, {}, branch="dev")
    hub.inject_fault("commit", 500, count=5)
    with pytest.raises(UnavailableError):
        kc.publish(release, repo_id=REPO_ID, revision=parent)
    refs = hub.repos[REPO_ID].refs
    refs["refs/heads/main"] = refs.pop("refs/heads/dev")
    assert kc.publish(release, repo_id=REPO_ID, revision=parent).branch == "main"


@pytest.mark.parametrize("route", ["tree", "preupload", "commit"])
@pytest.mark.parametrize("same_release", [False, True])
def test_publish_reports_stale_parent_after_concurrent_commit(hub, release, route, same_release):
    hub.create_commit(REPO_ID, {"LICENSE": b"existing"})
    run_before_first_request(
        hub, route, lambda: hub.create_commit(REPO_ID, release if same_release else {"notes.txt": b"x"})
    )
    with pytest.raises(KcurError, match="stale"):
        kc.publish(release, repo_id=REPO_ID)
    assert hub.repos[REPO_ID].head.title == "Upload files"


def test_publish_resolves_revision_to_branch(hub, release):
    main = hub.create_commit(REPO_ID, {})
    repo = hub.repos[REPO_ID]
    repo.refs["refs/heads/alias"] = repo.refs["refs/tags/v0"] = repo.head
    dev = hub.create_commit(REPO_ID, {"a": b"a"}, branch="team/dev")
    repo.refs["refs/heads/copy"] = repo.commits[dev]
    assert_publish_rejected(hub, release, "head of team/dev and copy", revision=dev)
    for revision in ("v0", main[:8], "missing"):
        assert_publish_rejected(hub, release, "neither a branch", revision=revision)
    assert_publish_rejected(hub, release, "no dataset ada/new", repo_id="ada/new", revision=main)
    assert kc.publish(release, repo_id=REPO_ID, revision="copy").parent == dev
    assert kc.publish(release, repo_id=REPO_ID, revision=dev).commit == repo.resolve_revision("team/dev").id
    assert repo.head.id == main
    assert kc.publish(release, repo_id=REPO_ID, revision=main).branch == "main"


def test_publish_requires_replace_to_modify_published_config(hub, release, tmp_path):
    existing_files = {
        "notes.txt": b"existing",
        "data/removed/extra.parquet": b"existing",
        ".gitattributes": b"existing",
    }
    old_commit = hub.create_commit(
        REPO_ID, build_release(tmp_path, easy=make_tasks(2, 1), removed=make_tasks(3))
    )
    hub.create_commit(REPO_ID, existing_files)
    error = assert_publish_rejected(hub, release, "--replace")
    assert [problem.code for problem in error.problems] == ["config-changed", "config-removed"]
    kc.publish(release, repo_id=REPO_ID, replace=True)
    assert hub.get_files(REPO_ID) == read_directory_files(release) | existing_files
    assert kc.load(REPO_ID, "easy", revision=old_commit).to_list() == make_tasks(2, 1)


def test_publish_uploads_only_changed_files_for_new_config(hub, release, tmp_path):
    kc.publish(release, repo_id=REPO_ID)
    extended_release = build_release(tmp_path, easy=make_tasks(1, 2), hard=make_tasks(3))
    result = kc.publish(extended_release, repo_id=REPO_ID)
    assert result.added == ["data/hard/train.parquet", "original/hard.jsonl"]
    assert result.updated == ["README.md", "data/task_index/train.parquet", "manifest.json"]
    assert read_directory_files(extended_release).items() <= hub.get_files(REPO_ID).items()


@pytest.mark.parametrize(
    "existing_files",
    [
        {"data/easy/train.parquet": b"existing"},
        {"manifest.json": b'{"name": "a web app"}'},
        {"README.md": b"---\nconfigs:\n- config_name: existing\n---\n"},
        {"README.md": b"# Survey\n", "train.csv": b"a,b"},
        {"README.md": b"---\nlicense: mit\n---\n", "train.csv": b"a,b"},
        {"README.md": b"---\nlicense: mit\n---\nA draft.\n"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_publish_requires_replace_to_overwrite_unmanaged_file(hub, release, existing_files):
    hub.create_commit(REPO_ID, existing_files)
    assert_publish_rejected(
        hub, release, f"{next(iter(existing_files))}: this file is not part of a published release"
    )
    assert kc.publish(release, repo_id=REPO_ID, replace=True).overwritten == [next(iter(existing_files))]
    assert read_directory_files(release).items() <= hub.get_files(REPO_ID).items()


@pytest.mark.parametrize("path", ["README.md", "dataset_card/card.yaml", "data/easy/train.parquet"])
@pytest.mark.parametrize("has_new_config", [False, True])
def test_publish_requires_replace_to_overwrite_file_edited_on_hub(
    hub, release, tmp_path, path, has_new_config
):
    hub.create_commit(REPO_ID, release)
    hub.create_commit(REPO_ID, {path: (release / path).read_bytes() + b"\n# Edited\n"})
    if has_new_config:
        release = build_release(tmp_path, easy=make_tasks(1, 2), hard=make_tasks(3))
    assert_publish_rejected(hub, release, f"{path}: this file was edited on the Hub")
    assert kc.publish(release, repo_id=REPO_ID, replace=True).overwritten == [path]
    assert read_directory_files(release).items() <= hub.get_files(REPO_ID).items()


def test_publish_explains_xet_403_without_retry(hub, release, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(hub.home / "xet"))
    with pytest.raises(KcurError, match=r"HTTP 403.*token with write access.*Nothing was committed") as error:
        kc.publish(release, repo_id=REPO_ID)
    assert (error.value.exit_code, get_requested_routes(hub).count("xet_token")) == (1, 1)


def test_publish_restores_progress_bar_settings(hub, release):
    with disable_progress_bars("trainer"):
        kc.publish(release, repo_id=REPO_ID)
        assert (are_progress_bars_disabled(), are_progress_bars_disabled("trainer")) == (False, True)


def test_publish_accepts_repo_created_on_website(hub, release):
    hub.create_commit(REPO_ID, {"README.md": b"---\nlicense: mit\n---\n", ".gitignore": b"*.log\n"})
    assert kc.publish(release, repo_id=REPO_ID).updated == ["README.md"]


@pytest.mark.parametrize(
    ("existing_files", "expected_message"),
    [
        ({".gitignore": b"*.jsonl\n"}, "original/easy.jsonl: the repo's .gitignore"),
        ({".gitignore": b"!\ndata/\n"}, "data/easy/train.parquet: the repo's .gitignore"),
        ({".huggingface.yaml": b"configs: []"}, "overrides the card"),
        ({"tasks.py": b""}, "loading script"),
        ({"manifest.json": b'{"schema_version": 2}'}, "Upgrade"),
    ],
)
def test_publish_rejects_repo_with_incompatible_file(hub, release, existing_files, expected_message):
    hub.create_commit(REPO_ID, existing_files)
    assert_publish_rejected(hub, release, expected_message, replace=True)


@pytest.mark.parametrize("omit_lfs_sha256", [False, True])
@pytest.mark.parametrize("path", ["original/easy.jsonl", "data/easy/train.parquet"])
def test_publish_detects_corrupt_commit(hub, release, path, omit_lfs_sha256):
    hub.omit_lfs_sha256 = omit_lfs_sha256

    def corrupt_committed_file(request):
        if request.route == "tree" and "commit" in get_requested_routes(hub):
            hub.get_files(REPO_ID)[path] = (release / path).read_bytes()[::-1]

    hub.intercept = corrupt_committed_file
    with pytest.raises(KcurError, match=f"(?s)does not match the release.*{path}"):
        kc.publish(release, repo_id=REPO_ID)
    hub.intercept = lambda request: None
    assert kc.publish(release, repo_id=REPO_ID).updated == [path]
    assert not kc.publish(release, repo_id=REPO_ID).changed


def test_publish_rejects_file_modified_during_upload(hub, release, tmp_path):
    release_copy = shutil.copytree(release, tmp_path / "copy")
    run_before_first_request(
        hub, "preupload", lambda: (release_copy / "original" / "easy.jsonl").write_text("not checked")
    )
    with pytest.raises(KcurError, match="changed while"):
        kc.publish(release_copy, repo_id=REPO_ID)
    assert "commit" not in get_requested_routes(hub)


def test_publish_never_moves_existing_tag(hub, release, tmp_path):
    first = kc.publish(release, repo_id=REPO_ID, tag="v1").commit
    assert kc.publish(release, repo_id=REPO_ID, tag="v1").commit == first
    assert not kc.publish(release, repo_id=REPO_ID, tag="stable/1").changed
    extended_release = build_release(tmp_path, easy=make_tasks(1, 2), hard=make_tasks(3))
    assert_publish_rejected(hub, extended_release, f"v1 points to {first}", tag="v1")
    hub.create_commit(REPO_ID, {"notes.txt": b"later"})
    assert_publish_rejected(hub, release, f"v1 points to {first}", tag="v1")
    hub.create_commit(REPO_ID, {}, branch="dev")
    assert_publish_rejected(hub, release, "is a branch", tag="dev")
    assert {tag: commit.id for tag, commit in hub.repos[REPO_ID].get_refs("refs/tags/").items()} == {
        "v1": first,
        "stable/1": first,
    }


def test_publish_reports_concurrently_created_tag(hub, release):
    old_commit = hub.create_commit(REPO_ID, {})
    repo = hub.repos[REPO_ID]
    run_before_first_request(hub, "tag", lambda: repo.refs.update({"refs/tags/v1": repo.commits[old_commit]}))
    with pytest.raises(KcurError, match=f"v1 points to {old_commit}") as error:
        kc.publish(release, repo_id=REPO_ID, tag="v1")
    assert f"commit {repo.head.id}" in str(error.value)


@pytest.mark.parametrize("tag", ["", "v 1", "a..b", "v1.lock", "-v", "main", "a" * 40, "v1/", "\udcff"])
def test_publish_raises_usage_error_for_invalid_tag(hub, release, tag):
    assert isinstance(assert_publish_rejected(hub, release, "not a valid tag name", tag=tag), UsageError)


def test_create_pr_reuses_open_pull_request(hub, release):
    head = hub.create_commit("grace/tasks", {})
    repo, options = hub.repos["grace/tasks"], {"repo_id": "grace/tasks", "create_pr": True}
    first, second = kc.publish(release, **options), kc.publish(release, **options)
    assert first.pull_request == second.pull_request == f"{hub.url}/datasets/grace/tasks/discussions/1"
    assert (first.commit, second.commit, second.changed) == (
        repo.resolve_revision("refs/pr/1").id,
        first.commit,
        False,
    )
    assert repo.head.id == head
    repo.closed_pull_requests.add(1)
    assert kc.publish(release, **options).pull_request.endswith("/2")
    assert_publish_rejected(hub, release, "cannot be tagged", tag="v1", **options)


def test_publish_rejects_credential_unless_allowed(hub, tmp_path):
    token = "ghp_" + "a1" * 18
    release = build_release(
        tmp_path, easy=[*make_tasks(1), {**make_tasks(2)[0], "note": f"pushed with {token}"}]
    )
    error = assert_publish_rejected(hub, release, "original/easy.jsonl:2: 'note' .* GitHub")
    assert token not in str(error)
    assert hub.requests == []
    assert kc.publish(release, repo_id=REPO_ID, allow_secrets=[compute_fingerprint(token)]).changed


def test_publish_rejects_outdated_release_before_any_request(hub, tmp_path):
    release = build_release(tmp_path, easy=make_tasks(1))
    with (tmp_path / "dataset_card" / "card.yaml").open("a") as card:
        card.write("description: New.\n")
    assert_publish_rejected(hub, release, "kcur build")
    kc.build(tmp_path)
    (release / "data" / "easy" / "train.parquet").write_bytes(b"")
    assert_publish_rejected(hub, release, "data/easy/train.parquet")
    assert hub.requests == []


@pytest.mark.parametrize("repo_exists", [False, True])
@pytest.mark.parametrize(
    ("token", "repo_id", "expected_message"),
    [
        ("", REPO_ID, "none was found.*hf auth login"),
        (READ_TOKEN, REPO_ID, "read-only.*write access"),
        (WRITE_TOKEN, "grace/tasks", "cannot write to the namespace grace.*ada or ada-lab"),
        ("hf_expired", REPO_ID, "rejected the token.*hf auth login"),
        ("hf_sécret", REPO_ID, "invalid characters"),
        ("hf_bad\x0cvalue", REPO_ID, "invalid characters"),
    ],
    ids=["missing", "read-only", "namespace", "expired", "accent", "control"],
)
def test_publish_reports_hint_for_each_permission_error(
    hub, release, monkeypatch, token, repo_id, expected_message, repo_exists
):
    if repo_exists:
        hub.create_commit(repo_id, {})
    monkeypatch.setenv("HF_TOKEN", token)
    for dry_run in (True, False):
        with pytest.raises(KcurError, match=expected_message) as error:
            kc.publish(release, repo_id=repo_id, dry_run=dry_run)
        assert not token or token[3:] not in str(error.value)
    assert (len(hub.repos), hub.lfs_objects) == (repo_exists, {})


@pytest.mark.parametrize("omit_lfs_sha256", [False, True])
def test_publish_sends_token_when_implicit_token_is_disabled(hub, release, monkeypatch, omit_lfs_sha256):
    hub.omit_lfs_sha256 = omit_lfs_sha256
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert kc.publish(release, repo_id=REPO_ID).commit == hub.repos[REPO_ID].head.id


def test_publish_redacts_token_in_server_message(hub, release):
    hub.inject_fault("create", make_error_response(400, f"Bad header: Bearer {WRITE_TOKEN}"))
    with pytest.raises(KcurError, match="Bad header: Bearer <token>"):
        kc.publish(release, repo_id=REPO_ID)


def test_publish_raises_unavailable_error_without_network(release, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    with pytest.raises(UnavailableError, match=r"Cannot reach the Hub.*HF_ENDPOINT.*Nothing was committed"):
        kc.publish(release, repo_id=REPO_ID)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE"):
        kc.publish(release, repo_id=REPO_ID)


def test_publish_names_card_file_when_hub_rejects_card(hub, release):
    hub.inject_fault("validate_yaml", Response({"errors": [{"message": "no such license"}]}, 400))
    with pytest.raises(KcurError, match=r"no such license.*card\.yaml.*Nothing was committed"):
        kc.publish(release, repo_id=REPO_ID)


def test_large_upload_shows_progress_bar_only_with_callback(hub, release, monkeypatch, capsys):
    monkeypatch.setattr(publish_module, "_MIN_PROGRESS_BAR_BYTES", 1000)
    kc.publish(release, repo_id=REPO_ID)
    assert capsys.readouterr().err == ""
    hub.lfs_objects.clear()
    kc.publish(release, repo_id="ada/other", progress=lambda *update: None)
    assert "train.parquet: 100%" in capsys.readouterr().err


def test_publish_command_prints_checked_load_call_first(hub, release):
    process = run_kcur("publish", "--repo-id", REPO_ID, cwd=release.parent)
    commit = hub.repos[REPO_ID].head.id
    assert (process.returncode, process.stderr) == (0, "")
    assert [line.strip() for line in process.stdout.splitlines() if commit in line] == [
        f"Commit: {commit}",
        f'kernel_curriculum.load("{REPO_ID}", "easy", revision="{commit}")',
        f'datasets.load_dataset("{REPO_ID}", name="easy", split="train", revision="{commit}")',
    ]
    second = json.loads(run_kcur("publish", release, "--repo-id", REPO_ID, "--json").stdout)
    assert (second["commit"], second["changed"]) == (commit, False)


def test_create_pr_reports_stale_parent_when_release_is_committed_concurrently(hub, release):
    hub.create_commit(REPO_ID, {})
    run_before_first_request(hub, "preupload", lambda: hub.create_commit(REPO_ID, release))
    with pytest.raises(KcurError, match="stale"):
        kc.publish(release, repo_id=REPO_ID, create_pr=True)
    assert hub.repos[REPO_ID].get_refs("refs/pr/") == {}


def test_publish_accepts_file_that_gitignore_negates(hub, release):
    hub.create_commit(REPO_ID, {".gitignore": b"*.jsonl\n!original/*.jsonl\n"})
    assert kc.publish(release, repo_id=REPO_ID, dry_run=True).changed
