import pytest

from farro_silo.testing import LocalCluster
from harness.runs import Recorder, create_run_app


@pytest.fixture
async def cluster():
    async with LocalCluster(create_run_app(), 2, attempts=2, backoff=0.01) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    return cluster.client


@pytest.fixture
def recorder():
    return Recorder()
