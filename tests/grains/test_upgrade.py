"""Upgrades an app to the example in docs/values.md from that example's earlier version."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from farro import Agent, AgentError, App, Ask, handler, migration
from farro_silo import Silo

DOCS_PAGE_PATH = Path(__file__).parents[2] / "docs" / "values.md"

old_app = App()


@dataclass
class Increase(Ask[int]):
    amount: int


@dataclass
class CounterState:
    count: int = 0
    calls: int = 0


@dataclass
class GetCallCount(Ask[int]):
    pass


@old_app.agent("counter")
class Counter(Agent[CounterState]):
    @handler
    async def increase(self, message: Increase) -> int:
        self.state = CounterState(self.state.count + message.amount, self.state.calls + 1)
        return self.state.count

    @handler
    async def get_call_count(self, message: GetCallCount) -> int:
        return self.state.calls


@pytest.fixture
def call_counter(tmp_path):
    async def call_counter(app, message):
        async with Silo(app, listen="127.0.0.1:0", store=f"sqlite:///{tmp_path}/s.db") as silo:
            return await silo.client.call("counter/alice", message)

    return call_counter


@pytest.fixture
def new_app():
    namespace = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", DOCS_PAGE_PATH.read_text(), re.S)[1], namespace)
    return namespace["app"]


def create_app(state_class):
    class Totals(Agent[state_class]):
        @handler
        async def increase(self, message: Increase) -> int:
            self.state.total += message.amount
            return self.state.total

        @handler
        async def get_call_count(self, message: GetCallCount) -> int:
            return self.state.calls

    (app := App()).agent("counter")(Totals)
    return app


async def test_a_new_version_migrates_state_and_keeps_the_fields_that_it_lacks(
    call_counter, new_app
):
    @dataclass
    class WithoutMigration:
        total: int = 0
        calls: int = 0

    assert await call_counter(old_app, Increase(2)) == 2
    assert await call_counter(new_app, Increase(3)) == 5
    assert await call_counter(create_app(WithoutMigration), GetCallCount()) == 1
    assert await call_counter(create_app(WithoutMigration), Increase(1)) == 6


async def test_older_code_rejects_state_that_a_migration_has_changed(call_counter, new_app):
    assert await call_counter(new_app, Increase(500)) == 500
    with pytest.raises(AgentError, match=r"lacks the fields total, .* migrations rename_count"):
        await call_counter(old_app, Increase(1))
    assert await call_counter(new_app, Increase(1)) == 501


async def test_a_version_that_reads_both_forms_shares_state_with_the_new_version(
    call_counter, new_app
):
    @dataclass
    class ReadsBoth:
        count: int = 0

        @migration
        @staticmethod
        def read_new_form(fields):
            return {"count": fields["total"]} if "total" in fields else fields

        total = property(lambda self: self.count, lambda self, value: setattr(self, "count", value))

    for app, expected in [(new_app, 1), (create_app(ReadsBoth), 2), (new_app, 3)]:
        assert await call_counter(app, Increase(1)) == expected
