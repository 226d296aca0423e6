import pytest

from kernel_curriculum.pool.worker_pool import open_pools


@pytest.fixture(scope="session")
def pool(device):
    with open_pools(device, 2, sandbox=True, use_standby_workers=True) as pools:
        yield pools[0]
