import pytest

from tests.html_report.samples import create_sample_curriculum


@pytest.fixture(scope="session")
def curriculum(tmp_path_factory):
    return create_sample_curriculum(tmp_path_factory.mktemp("report"))
