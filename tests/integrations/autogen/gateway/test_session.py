"""Responses to a worker's requests."""

import pytest
from autogen_core import AgentId

from farro_autogen.gateway import session
from harness.autogen_agents import SCRIPTED_A, Command, Text
from harness.autogen_gateway import wait_until_unhosted


async def test_every_failed_request_gets_error_response(start_gateway, start_worker, monkeypatch):
    monkeypatch.setattr(session, "HOST_WAIT_SECONDS", 0.3)
    host = await start_gateway(timeout=2)
    await (await start_worker(host, "unhosted")).stop()
    await wait_until_unhosted(host, "unhosted")
    await start_worker(host, "scripted")
    client = await start_worker(host)
    for message, target, expected_error in [
        (Command("raise_error", "value"), SCRIPTED_A, "^invalid value$"),
        (Command("raise_error", "empty"), SCRIPTED_A, "gave no reason"),
        (Command("return_none"), SCRIPTED_A, "DeadlineExceeded"),
        (Text(""), AgentId("unknown", "a"), "UnknownAgentType"),
        (Text(""), AgentId("unhosted", "a"), "no worker or silo hosts the type unhosted"),
        (Text(""), AgentId("scripted", ""), "InvalidMessage"),
        (Text("x" * 5_000_000), SCRIPTED_A, "a gRPC worker's limit"),
        (Text("x" * 5_000_000), AgentId("scripted", "new"), "a gRPC worker's limit"),
        (Command("return_none"), AgentId("scripted", "new"), "DeadlineExceeded"),
        (Text("x" * 17_000_000), AgentId("scripted", "newer"), "TooLarge"),
        (Command("create_text", "5000000"), SCRIPTED_A, "a gRPC worker's limit"),
    ]:
        with pytest.raises(Exception, match=expected_error):
            await client.send_message(message, target)
    assert await client.send_message(Text("still here"), SCRIPTED_A) == Text("still here")
