"""The benchmark's grains, which every silo hosts."""

import pytest

from farro import App, InvalidMessage
from farro_silo.system_grains.benchmark import EchoGrain, Relay
from farro_silo.testing import LocalCluster


async def test_relay_reaches_only_its_own_type():
    app = App()
    app.agent("private", local=True)(EchoGrain)
    async with LocalCluster(app, 1) as cluster:
        assert await cluster.client.call("farro.echo/a", Relay("farro.echo/b", "text")) == "text"
        with pytest.raises(InvalidMessage, match="not 'private/a'"):
            await cluster.client.call("farro.echo/a", Relay("private/a", "text"))
