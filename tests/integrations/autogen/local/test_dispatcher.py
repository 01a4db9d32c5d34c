"""Dispatch in a runtime that has not been started."""

import asyncio

from harness.autogen_agents import SCRIPTED_A, EchoAgent, Text


async def test_process_next_waits_for_message(create_runtime):
    runtime = create_runtime()
    await EchoAgent.register(runtime, SCRIPTED_A.type, lambda: EchoAgent("Echoes messages"))
    step = asyncio.create_task(runtime.process_next())
    await asyncio.sleep(0)
    assert not step.done()
    assert await runtime.send_message(Text("late"), SCRIPTED_A) == Text("late")
    await step
