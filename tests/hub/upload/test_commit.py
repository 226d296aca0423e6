"""With a fault at any of its requests, a publish creates one commit of the entire release, or none."""

import itertools
import threading

import pytest
from huggingface_hub import get_session

import kernel_curriculum as kc
from kernel_curriculum import KcurError, UnavailableError
from kernel_curriculum.hub.upload import commit as commit_module
from tests.curricula import read_directory_files
from tests.fake_hub import FAULTS
from tests.fake_hub.repos import GITATTRIBUTES
from tests.fake_hub.routes import Router
from tests.fake_hub.server import Response
from tests.hub.releases import REPO_ID, get_requested_routes, make_kernel_rlm_files, make_tasks

PUBLISHED_FILES = make_kernel_rlm_files(removed=make_tasks(3))
UNMANAGED_FILES = {".gitattributes": GITATTRIBUTES, ".gitignore": b"*.log"}
SCENARIOS = {
    "new repo": {},
    "update and tag": {"replace": True, "tag": "v1"},
    "pull request": {"replace": True, "create_pr": True},
}


def get_publish_commits(hub):
    commits = (commit for repo in hub.repos.values() for commit in repo.commits.values())
    return [commit for commit in commits if commit.title.startswith("Publish")]


@pytest.mark.parametrize("is_persistent", [False, True], ids=["once", "persistent"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_publish_creates_one_commit_with_fault_at_each_request(hub, release, scenario, fault, is_persistent):
    options = dict(SCENARIOS[scenario])
    expected_files = read_directory_files(release) | (
        UNMANAGED_FILES if options else {".gitattributes": GITATTRIBUTES}
    )
    for request_number in itertools.count(1):
        for state in (hub.repos, hub.lfs_objects, hub.requests):
            state.clear()
        if options:
            options["revision"] = hub.create_commit(REPO_ID, PUBLISHED_FILES | UNMANAGED_FILES)
        hub.intercept = lambda request, request_number=request_number: (
            fault
            if len(hub.requests) == request_number or (is_persistent and len(hub.requests) > request_number)
            else None
        )
        try:
            result = kc.publish(release, repo_id=REPO_ID, **options)
        except UnavailableError as error:
            commits, message = get_publish_commits(hub), str(error)
            assert [commit.files for commit in commits] in ([], [expected_files]), message
            if commits:
                assert commits[0].id in message or "unknown whether the commit exists" in message
            else:
                outcomes = (
                    "Nothing was committed",
                    "No commit has appeared",
                    "unknown whether the commit exists",
                )
                assert any(outcome in message for outcome in outcomes), message
            # A single fault is retried, unless a pull request may have been opened. A non-JSON response to
            # the card validation raises the same exception as a non-JSON response to the commit.
            route = hub.requests[request_number - 1].route
            may_have_committed = route == "commit" or (route == "validate_yaml" and fault in (429, 500))
            assert is_persistent or (scenario == "pull request" and may_have_committed), message
            hub.intercept = lambda request: None
            result = kc.publish(release, repo_id=REPO_ID, **options)
        [commit] = get_publish_commits(hub)
        assert (commit.id, commit.files) == (result.commit, expected_files), request_number
        assert hub.repos[REPO_ID].resolve_revision(options.get("tag", commit.id)) is commit
        if len(hub.requests) < request_number:
            break
    assert request_number > 10


def test_publish_finds_commit_after_lost_response_with_newer_commits(hub, release):
    def intercept(request):
        if request.route == "commits":
            hub.create_commit(REPO_ID, {"README.md": b"edited since"})
        return "lost" if request.route == "commit" else None

    hub.intercept = intercept
    result = kc.publish(release, repo_id=REPO_ID)
    assert (
        [commit.id for commit in get_publish_commits(hub)] == [result.commit] != [hub.repos[REPO_ID].head.id]
    )
    assert get_requested_routes(hub).count("commit") == 1


def test_publish_recognizes_commit_applied_late(hub, release):
    def intercept(request):
        first_request, *retries = [received for received in hub.requests if received.route == "commit"] or [
            None
        ]
        if request in retries:
            Router(hub).serve_request(first_request)
        return 504 if request is first_request else None

    hub.intercept = intercept
    result = kc.publish(release, repo_id=REPO_ID)
    assert [commit.id for commit in get_publish_commits(hub)] == [result.commit]


def test_publish_rejects_other_commit_after_dropped_request(hub, release):
    def intercept(request):
        if request.route == "commit" and "notes.txt" not in hub.get_files(REPO_ID):
            hub.create_commit(REPO_ID, {"notes.txt": b"concurrent"})
            return "dropped"
        return None

    hub.intercept = intercept
    with pytest.raises(KcurError, match="stale"):
        kc.publish(release, repo_id=REPO_ID)
    assert get_publish_commits(hub) == []


def test_publish_finds_commit_after_timeout(hub, release, monkeypatch):
    monkeypatch.setattr(commit_module, "REQUEST_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(commit_module, "_MIN_UPLOAD_BYTES_PER_SECOND", float("inf"))

    def intercept(request):
        if request.route == "commit":
            threading.Event().wait(0.6)

    hub.intercept = intercept
    result = kc.publish(release, repo_id=REPO_ID)
    assert [commit.id for commit in get_publish_commits(hub)] == [result.commit]
    assert "commits" in get_requested_routes(hub)


@pytest.mark.parametrize("route", ["info", "create", "validate_yaml", "commit"])
@pytest.mark.parametrize(
    "header", [{"RateLimit": '"api";r=0;t=41'}, {"Retry-After": "42"}], ids=["hub", "http"]
)
def test_publish_waits_for_rate_limit_reset(hub, release, retry_delays, route, header):
    # huggingface_hub parses the response to the card validation before it checks the status code.
    body = {"error": "Too many requests"} if route == "validate_yaml" else b"Too many requests"
    hub.inject_fault(route, Response(body, 429, header))
    kc.publish(release, repo_id=REPO_ID)
    assert retry_delays == [42]


def test_publish_fails_immediately_for_long_rate_limit(hub, release, retry_delays):
    hub.inject_fault("commit", Response(b"", 429, {"Retry-After": "3600"}))
    with pytest.raises(UnavailableError, match="in 3600 s"):
        kc.publish(release, repo_id=REPO_ID)
    assert (retry_delays, get_publish_commits(hub)) == ([], [])


@pytest.mark.parametrize("route", ["info", "create", "tree", "preupload", "lfs_batch", "commit"])
@pytest.mark.parametrize("body", [b"<html>Sign in to the network</html>", {}], ids=["page", "empty"])
def test_publish_raises_kcur_error_for_malformed_response(hub, release, route, body):
    hub.inject_fault(route, Response(body), count=100)
    with pytest.raises(KcurError):
        kc.publish(release, repo_id=REPO_ID)


def test_publish_sends_requests_without_session_hooks(hub, release):
    def count_hooks():
        return sum(map(len, get_session().event_hooks.values()))

    expected_count, hook_counts = count_hooks(), set()
    hub.intercept = lambda request: hook_counts.add(count_hooks())
    kc.publish(release, repo_id=REPO_ID)
    assert hook_counts == {expected_count}
