import pytest

from kernel_curriculum import Grader


@pytest.fixture(scope="package")
def grader(device):
    with Grader(device) as shared_grader:
        yield shared_grader
