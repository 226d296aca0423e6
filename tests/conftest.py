import os
from pathlib import Path

import pytest

from tests import offline


def pytest_configure():
    offline.isolate_from_network()


@pytest.fixture(scope="session")
def test_data():
    """The directory with `ops6k.parquet` and `v1_release`, which this repository cannot redistribute."""
    data_directory = os.environ.get("KCUR_TEST_DATA")
    if not data_directory:
        pytest.skip("KCUR_TEST_DATA is not set")
    return Path(data_directory).resolve()


@pytest.fixture(scope="session")
def device():
    """The device that runs tasks: `cpu`, unless KCUR_TEST_DEVICE is `cuda`."""
    return os.environ.get("KCUR_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def gpu(device):
    """Skip the test unless it runs on a GPU."""
    if device != "cuda":
        pytest.skip("KCUR_TEST_DEVICE is not cuda")
