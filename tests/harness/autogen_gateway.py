"""Helpers for tests of the gRPC gateway."""

import asyncio

from autogen_core import AgentId

from farro_silo.store.store import open_store
from harness.autogen_agents import Command
from harness.polling import wait_until

KEYS = [str(index) for index in range(30)]


async def fetch_host_names(runtime, agent_type="scripted"):
    """Returns, for each of `KEYS`, the host name of the worker that runs that agent."""
    replies = (
        runtime.send_message(Command("get_host_name"), AgentId(agent_type, key)) for key in KEYS
    )
    return [reply.text for reply in await asyncio.gather(*replies)]


async def count_unconfirmed(store_url):
    store = await open_store(store_url, create=False)
    try:
        return (await store.database.fetch("SELECT count(*) FROM unconfirmed_messages"))[0][0]
    finally:
        await store.close()


async def wait_until_unhosted(host, agent_type):
    await wait_until(lambda: agent_type not in host.silo.client.view.placements)
