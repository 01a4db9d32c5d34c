import pytest

from farro import App
from farro_autogen import RemoteTeam, host
from farro_silo.testing import LocalCluster
from harness.hosted_teams import CUSTOM_MESSAGE_TYPES, Script


class TeamCluster(LocalCluster):
    """A cluster whose agent types are named after their team factories."""

    def get_team(self, factory, key="a"):
        address = f"{factory.__name__}/{key}"
        return RemoteTeam(self.client, address, custom_message_types=CUSTOM_MESSAGE_TYPES)

    def get_team_silo(self, factory):
        return self.silo_of(f"{factory.__name__}/a")


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def start_cluster(stack, script):
    """Returns a function that starts a `TeamCluster`, which hosts a type for each factory."""

    async def start_cluster(*factories, silos=1, app=None, **settings):
        app = app or App()
        app.provide("script", script)
        for factory in factories:
            host(app, factory.__name__, lambda key, script, factory=factory: factory(script))
        return await stack.enter_async_context(TeamCluster(app, silos, **settings))

    return start_cluster
