"""State that another version of the app stored."""

import dataclasses
from dataclasses import dataclass

import pytest

from farro import Agent, AgentError, App, Ask, handler
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    iterate_ledgers_on,
)


@dataclasses.dataclass
class Update(Ask[dict[str, int | str]]):
    changes: dict[str, int | str]


def create_app_version(**fields):
    """Returns an app whose state class has `fields`, which maps field names to defaults."""
    field_specs = [(name, type(default), default) for name, default in fields.items()]
    app = App()

    @app.agent("profile")
    class Profile(Agent[dataclasses.make_dataclass("Fields", field_specs)]):
        @handler
        async def update(self, message: Update):
            self.state = dataclasses.replace(self.state, **message.changes)
            return dataclasses.asdict(self.state)

    return app


async def update_profile(app, store_url, **changes):
    async with LocalCluster(app, 1, store=store_url) as cluster:
        return await cluster.client.call("profile/a", Update(changes))


async def test_older_app_version_preserves_unknown_state_fields(store_url):
    await update_profile(create_app_version(age=0, city=""), store_url, age=1, city="Oslo")
    assert await update_profile(create_app_version(age=0), store_url, age=2) == {"age": 2}
    assert await update_profile(create_app_version(age=0, city=""), store_url) == {
        "age": 2,
        "city": "Oslo",
    }


async def test_undecodable_state_fails_the_call_and_stays_stored(store_url):
    await update_profile(create_app_version(age=""), store_url, age="ten")
    with pytest.raises(AgentError, match=r"profile/a can't be read.*age"):
        await update_profile(create_app_version(age=0), store_url, age=10)
    assert await update_profile(create_app_version(age=""), store_url) == {"age": "ten"}


def create_counter_app(*, has_comments):
    """Returns an app and its message class.

    The newer version, with `has_comments`, adds a field to the message and to the state.
    """
    if has_comments:

        @dataclass
        class Add(Ask[str]):
            amount: int
            comment: str = "none"

        @dataclass
        class CounterState:
            total: int = 0
            comments: str = ""
    else:

        @dataclass
        class Add(Ask[str]):
            amount: int

        @dataclass
        class CounterState:
            total: int = 0

    class Counter(Agent[CounterState]):
        @handler
        async def add(self, message: Add) -> str:
            self.state.total += message.amount
            if has_comments:
                self.state.comments += f" {message.comment}"
            return f"{self.state.total}{getattr(self.state, 'comments', '')}"

    app = App()
    app.agent("ledger")(Counter)
    return app, Add


async def test_agent_moves_between_old_and_new_app_versions_and_loses_no_state(store_url):
    (old_app, old_add), (new_app, new_add) = (
        create_counter_app(has_comments=False),
        create_counter_app(has_comments=True),
    )
    async with LocalCluster(old_app, 1, store=store_url) as cluster:
        client, upgraded_silo = cluster.client, await cluster.add_silo(new_app, name="upgraded")
        agent = next(iterate_ledgers_on(cluster, upgraded_silo))
        assert await client.call(agent, new_add(1, "first")) == "1 first"
        assert await client.call(agent, old_add(1)) == "2 first none"
        await cluster.stop_silo(upgraded_silo)
        assert await client.call(agent, new_add(1, "ignored")) == "3"
        await cluster.add_silo(new_app, name="upgraded")
        assert await client.call(agent, new_add(1, "last")) == "4 first none last"
