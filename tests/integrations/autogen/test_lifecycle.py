"""Starting and stopping a runtime that has a cluster."""

import asyncio
import socket

import pytest
from autogen_core import AgentId, BaseAgent

from farro import Unavailable
from harness.autogen_agents import NEWS_TOPIC, SCRIPTED_A, Command, Text
from harness.autogen_teams import create_round_robin_team
from harness.polling import wait_until


async def test_running_handler_can_use_team_and_cluster_during_stop(start_silo_runtime, recorder):
    class TeamRunner(BaseAgent):
        async def on_message_impl(self, message, ctx):
            recorder.contexts.append(ctx)
            await recorder.gate.wait()
            await self.runtime.agent_metadata(SCRIPTED_A)
            return len((await create_round_robin_team(self.runtime).run(task="Begin")).messages)

    await TeamRunner.register(
        runtime := await start_silo_runtime(), "leader", lambda: TeamRunner("")
    )
    call = asyncio.ensure_future(runtime.send_message(Text(""), AgentId("leader", "a")))
    await wait_until(lambda: recorder.contexts)
    asyncio.get_running_loop().call_later(0.05, recorder.gate.set)
    await runtime.stop()
    assert call.result() == 6


async def test_stop_when_idle_waits_for_pending_reply(
    start_silo_runtime, start_client_runtime, recorder
):
    await (client := start_client_runtime(await start_silo_runtime())).send_message(
        Command("return_none"), SCRIPTED_A
    )
    call = asyncio.ensure_future(client.send_message(Command("wait_at_gate", "slow"), SCRIPTED_A))
    asyncio.get_running_loop().call_later(0.2, recorder.gate.set)
    await client.stop_when_idle()
    assert call.result() == Text("slow")


async def test_unawaited_start_failure_is_raised_by_next_message(create_runtime, stack):
    # A socket that is bound but not listening reserves the port, and refuses connections.
    reserved = stack.enter_context(socket.socket())
    reserved.bind(("127.0.0.1", 0))
    (runtime := create_runtime(connect=f"127.0.0.1:{reserved.getsockname()[1]}")).start()
    for send in (
        runtime.send_message(Text(""), SCRIPTED_A),
        runtime.publish_message(Text(""), NEWS_TOPIC),
    ):
        with pytest.raises(Unavailable, match="connection refused"):
            await send
