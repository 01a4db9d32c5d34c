from contextlib import AsyncExitStack

import aiohttp
import pytest

from farro_silo.testing import LocalCluster
from harness.web_shop import create_extended_app


@pytest.fixture
async def start_cluster():
    async with AsyncExitStack() as stack:

        async def start_cluster(app=None, silos=1, **settings):
            cluster = LocalCluster(app or create_extended_app(), silos, **settings)
            return await stack.enter_async_context(cluster)

        yield start_cluster


@pytest.fixture
async def open_session(start_cluster):
    """A function that opens an HTTP session with a silo. Sessions close before the clusters do."""
    async with AsyncExitStack() as stack:

        def open_session(silo):
            session = aiohttp.ClientSession(f"http://{silo.address}")
            stack.push_async_callback(session.close)
            return session

        yield open_session


@pytest.fixture
async def cluster(start_cluster):
    return await start_cluster(silos=2)


@pytest.fixture
async def session(cluster, open_session):
    """An HTTP session with the first silo of `cluster`."""
    return open_session(cluster.silos[0])
