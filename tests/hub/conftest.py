import time

import pytest

from tests.fake_hub import hub  # noqa: F401
from tests.hub.releases import build_release, make_tasks


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    """Record the delays before retries, in kcur and in huggingface_hub, instead of sleeping."""
    delays, sleep = [], time.sleep
    monkeypatch.setattr(
        time, "sleep", lambda seconds: delays.append(seconds) if seconds > 0.2 else sleep(seconds)
    )
    return delays


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A release that all tests share. Do not modify it."""
    return build_release(tmp_path_factory.mktemp("curriculum"), easy=make_tasks(1, 2))
