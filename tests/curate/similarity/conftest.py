import pytest

from kernel_curriculum.sources.reader import read_source


@pytest.fixture(scope="session")
def ops6k_programs(test_data):
    return [task.code for task in read_source(test_data / "ops6k.parquet").tasks]
