"""Events for a client's local agents."""

import pytest
from autogen_core import TypePrefixSubscription, TypeSubscription

from harness.autogen_agents import NEWS_TOPIC, SCRIPTED_A, Command, ScriptedAgent, Text


async def test_local_agents_of_client_receive_each_cluster_event_once(
    start_silo_runtime, start_client_runtime, recorder
):
    client = start_client_runtime(await start_silo_runtime())
    await client.add_subscription(TypeSubscription("news", "local"))
    await ScriptedAgent.register(client, "local", lambda: ScriptedAgent(recorder))
    with pytest.raises(ValueError, match="prefix"):
        await client.add_subscription(TypePrefixSubscription("ne", "local"))
    await client.publish_message(Text("from client"), NEWS_TOPIC)
    await client.send_message(Command("publish_text", "news"), SCRIPTED_A)
    await client.stop_when_idle()
    assert (recorder.get_texts("local/a"), recorder.get_texts("scripted/a")) == (
        ["from client", "announced"],
        ["from client"],
    )
