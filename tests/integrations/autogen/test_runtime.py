"""The runtime's options, and its interoperation with native agents."""

from dataclasses import dataclass

import pytest
from autogen_core import AgentId, TopicId

from farro import Agent, App, ConfigurationError, Context, handler
from farro_autogen import FarroRuntime
from harness.autogen_agents import SCRIPTED_A, Add, Text, Total


@dataclass
class CallTarget:
    target: str


class NativeAgent(Agent):
    @handler
    async def add_amount(self, message: Add, ctx: Context) -> Total:
        await self.publish(f"news/{self.id.key}", Text(f"{ctx.sender} sent {message.amount}"))
        return Total(message.amount, 0)

    @handler
    async def call_target(self, message: CallTarget) -> int:
        return (await self.call(message.target, Add(3), reply=Total)).value


async def test_native_and_autogen_agents_exchange_calls_and_events(start_silo_runtime, recorder):
    (app := App()).agent("native", topics=["sums"])(NativeAgent)
    runtime, native = await start_silo_runtime(app=app), AgentId("native", "a")
    assert await runtime.send_message(Add(1), native, sender=SCRIPTED_A) == Total(1, 0)
    assert await runtime.send_message(CallTarget("counter/a"), native) == 3
    await runtime.publish_message(Add(2), TopicId("sums", "a"), sender=SCRIPTED_A)
    await runtime.stop_when_idle()
    assert recorder.get_texts("scripted/a") == ["scripted/a sent 1", "scripted/a sent 2"]
    assert recorder.contexts[0].sender == native


def test_constructor_rejects_invalid_options():
    with pytest.raises(TypeError, match="ectd"):
        FarroRuntime(ectd="127.0.0.1:2379")
    with pytest.raises(ConfigurationError, match="FARRO_SECRET"):
        FarroRuntime(listen="192.0.2.1:7420")
    with pytest.raises(ConfigurationError, match="connect="):
        FarroRuntime(connect="127.0.0.1:1", etcd="127.0.0.1:2379")
