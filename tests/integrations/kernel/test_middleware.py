from dataclasses import dataclass

import pytest
import pytest_asyncio

from farro import Agent, App, Ask, handler
from farro_kernel import add_kernel, incoming_execution, run_incoming_blocks
from farro_silo.testing import LocalCluster

pytestmark = pytest.mark.asyncio(loop_scope="module")


@dataclass(frozen=True)
class Prompt(Ask[tuple[str, list[str] | None]]):
    text: str


class EchoAgent(Agent):
    @handler
    async def echo_prompt(self, message: Prompt) -> tuple[str, list[str] | None]:
        execution = incoming_execution()
        return message.text, execution and execution.values


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(root_directory):
    app = App()
    add_kernel(app, folder=root_directory)
    app.agent("analyst")(EchoAgent)
    app.agent("other")(EchoAgent)
    run_incoming_blocks(app, "analyst", Prompt)
    async with LocalCluster(app, silos=1) as cluster:
        yield cluster.client


async def test_the_middleware_runs_blocks_only_for_its_agent_type(client):
    text = "What is\n```python\n6 * 7\n```"
    assert await client.call("analyst/a", Prompt(text)) == (
        f"{text}\n\nOutput of the code:\n42",
        ["42"],
    )
    assert await client.call("analyst/a", Prompt("Thanks")) == ("Thanks", None)
    assert await client.call("other/a", Prompt(text)) == (text, None)
