"""Calls and events that are sent from an agent's turn."""

import asyncio

import pytest
from autogen_core import AgentId, BaseAgent

from harness.autogen_agents import NEWS_TOPIC, Add, DurableCounter, Text
from harness.polling import wait_until


@pytest.mark.parametrize("counter_type", ["counter", "volatile"])
async def test_reexecuted_turn_repeats_neither_events_nor_calls(
    start_silo_runtime, recorder, counter_type
):
    class BlockingAgent(BaseAgent):
        async def on_message_impl(self, message, ctx):
            await self.publish_message(Text("once"), NEWS_TOPIC)
            total = await self.send_message(Add(1), AgentId(counter_type, "a"))
            recorder.contexts.append(ctx)
            await recorder.gate.wait()
            return total

    survivor = await start_silo_runtime()
    await survivor.send_message(Add(0), AgentId(counter_type, "a"))
    crashing_runtime = await start_silo_runtime()
    await BlockingAgent.register(crashing_runtime, "blocking", lambda: BlockingAgent(""))
    call = asyncio.ensure_future(survivor.send_message(Text(""), AgentId("blocking", "a")))
    await wait_until(lambda: len(recorder.contexts) == 2)
    await crashing_runtime._transport.session.silo.crash()
    await BlockingAgent.register(survivor, "blocking", lambda: BlockingAgent(""))
    recorder.gate.set()
    assert (await call).value == 1
    assert (await survivor.send_message(Add(0), AgentId(counter_type, "a"))).value == 1
    await survivor.stop_when_idle()
    assert len({ctx.message_id for ctx in recorder.contexts if ctx.topic_id}) == 1


async def test_task_can_publish_while_its_handler_ends(start_silo_runtime, recorder):
    class BackgroundPublisher(DurableCounter):
        async def on_message_impl(self, message, ctx):
            self.total += 1
            tasks.append(asyncio.create_task(self.publish_message(Text("publisher"), NEWS_TOPIC)))
            await asyncio.sleep(0)

    tasks, publisher = [], AgentId("publisher", "a")
    await BackgroundPublisher.register(
        runtime := await start_silo_runtime(), "publisher", BackgroundPublisher
    )
    await asyncio.gather(*(runtime.send_message(Add(1), publisher) for _ in range(5)))
    await asyncio.gather(*tasks)
    await runtime.stop_when_idle()
    assert recorder.get_texts("scripted/a") == ["publisher"] * 5
