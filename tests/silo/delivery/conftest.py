from contextlib import AsyncExitStack

import pytest

from farro_silo.delivery import retention_sweeper
from farro_silo.store import open_store
from farro_silo.testing import LocalCluster
from harness.log_agents import SharedTestState


@pytest.fixture
def shared_state():
    return SharedTestState()


@pytest.fixture
async def start_cluster(store_url, shared_state):
    """Yields a function that starts a cluster, which runs until the test ends.

    The cluster's agents can take `shared_state` as a resource.
    """
    async with AsyncExitStack() as stack:

        async def start_cluster(app, silos=1, **settings):
            app.provide("shared_state", shared_state)
            settings = {"backoff": 0.02, "attempts": 3, "store": store_url, **settings}
            return await stack.enter_async_context(LocalCluster(app, silos, **settings))

        yield start_cluster


@pytest.fixture
async def store(store_url):
    store = await open_store(store_url)
    yield store
    await store.close()


@pytest.fixture
def short_sweep_interval(monkeypatch):
    monkeypatch.setattr(retention_sweeper, "_PERIOD_SECONDS", 0.02)
