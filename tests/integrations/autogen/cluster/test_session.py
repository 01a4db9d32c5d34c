"""The types and subscriptions that a runtime declares in its cluster."""

import pytest
from autogen_core import AgentId, TopicId, TypeSubscription
from autogen_core.exceptions import NotAccessibleError

from harness.autogen_agents import NEWS_TOPIC, Command, ScriptedAgent, Text

KEYS = [str(index) for index in range(40)]


async def test_type_spreads_over_runtimes_that_register_it(
    start_silo_runtime, start_client_runtime
):
    first = await start_silo_runtime("first")
    await start_silo_runtime("second")
    client = start_client_runtime(await start_silo_runtime("third"))
    host_names = {
        key: await client.send_message(Command("get_host_name"), AgentId("scripted", key))
        for key in KEYS
    }
    assert {host_name.text for host_name in host_names.values()} == {"first", "second", "third"}
    remote_key = next(key for key, host_name in host_names.items() if host_name.text != "first")
    with pytest.raises(NotAccessibleError):
        await first.try_get_underlying_agent_instance(AgentId("scripted", remote_key))


async def test_events_are_stored_while_their_type_has_no_host(
    create_runtime, start_silo_runtime, recorder, cluster_settings
):
    await (other := create_runtime(**cluster_settings)).start()
    await (await start_silo_runtime()).stop()
    await other.publish_message(Text("waited"), NEWS_TOPIC)
    await (await start_silo_runtime()).stop_when_idle()
    assert recorder.get_texts("scripted/a") == ["waited"]


async def test_subscription_omitted_at_restart_is_removed(
    create_runtime, standalone_settings, recorder
):
    for topics in (["news", "sport"], ["sport"]):
        runtime = create_runtime(**standalone_settings)
        await ScriptedAgent.register(runtime, "scripted", lambda: ScriptedAgent(recorder))
        for topic in topics:
            await runtime.add_subscription(TypeSubscription(topic, "scripted"))
        runtime.start()
        for topic in ("news", "sport"):
            await runtime.publish_message(Text(topic), TopicId(topic, "a"))
        await runtime.stop_when_idle()
    assert recorder.get_texts("scripted/a") == ["news", "sport", "sport"]
