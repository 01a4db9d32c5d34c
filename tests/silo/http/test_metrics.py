import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from farro import AgentError
from harness.web_shop import Add, RunAction


async def test_metrics_count_turns_and_contain_no_agent_key(start_cluster, open_session):
    cluster = await start_cluster()
    await asyncio.gather(*(cluster.client.call("counter/private", Add(1)) for _ in range(500)))
    await cluster.client.tell("unhosted/private", Add(1))
    with pytest.raises(AgentError):
        await cluster.client.call("scripted/private", RunAction("raise"))
    text = await (await open_session(cluster.silos[0]).get("/metrics")).text()
    values = {
        (sample.name, sample.labels.get("agent_type")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["farro_turns_total", "counter"] == 500
    assert 430 < values["farro_turn_seconds_count", "counter"] <= 500
    assert values["farro_turn_failures_total", "scripted"] == 1
    assert values["farro_waiting_messages", "unhosted"] == 1
    assert "private" not in text
