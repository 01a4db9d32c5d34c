"""AutoGen's gRPC runtime. The host and the worker share the server process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from autogen_core import (
    AgentId,
    BaseAgent,
    MessageContext,
    TopicId,
    TypeSubscription,
    try_get_known_serializers_for_type,
)
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost

from peers.server_process import run_server_process

AGENT_COUNT = 1000
ACTIVATION_COUNT = 5000


@dataclass
class Text:
    text: str


class Echo(BaseAgent):
    """An echo agent. It is not a RoutedAgent, which searches for handlers at each activation."""

    async def on_message_impl(self, message: Text, ctx: MessageContext) -> Text:
        return message


class EventCounter(BaseAgent):
    """Counts the events of all keys, and replies to a call with that count."""

    event_count = 0

    async def on_message_impl(self, message: Text, ctx: MessageContext) -> Text:
        EventCounter.event_count += not ctx.is_rpc
        return Text(str(EventCounter.event_count))


@dataclass
class Target:
    """The operations of the workloads, on an AutoGen runtime."""

    runtime: GrpcWorkerAgentRuntime
    published_count: int = 0

    async def tell(self, key: str) -> None:
        self.published_count += 1
        await self.runtime.publish_message(Text(""), TopicId("count", key))
        await asyncio.sleep(0)  # publish_message only starts a task, so let that task run.

    async def has_handled_all(self) -> bool:
        reply: Text = await self.runtime.send_message(Text(""), AgentId("count", "0"))
        return int(reply.text) == self.published_count

    async def echo(self, key: str, text: str) -> str:
        reply: Text = await self.runtime.send_message(Text(text), AgentId("echo", key))
        return reply.text


def add_serializers(runtime, *classes: type) -> None:
    for cls in classes:
        runtime.add_message_serializer(try_get_known_serializers_for_type(cls))


@asynccontextmanager
async def run_worker(address: str) -> AsyncIterator[GrpcWorkerAgentRuntime]:
    runtime = GrpcWorkerAgentRuntime(address)
    add_serializers(runtime, Text)
    await runtime.start()
    try:
        yield runtime
    finally:
        await runtime.stop()


@asynccontextmanager
async def run_host_with_worker(host, address: str) -> AsyncIterator[None]:
    host.start()
    try:
        async with run_worker(address) as runtime:
            await Echo.register(runtime, "echo", lambda: Echo("Echoes a text"))
            await EventCounter.register(runtime, "count", lambda: EventCounter("Counts events"))
            await runtime.add_subscription(TypeSubscription("count", "count"))
            yield
    finally:
        await host.stop()


def serve(address: str, directory: Path):
    return run_host_with_worker(GrpcWorkerAgentRuntimeHost(address), address)


@asynccontextmanager
async def connect(directory: Path) -> AsyncIterator[Target]:
    async with run_server_process(__name__, directory) as address, run_worker(address) as runtime:
        yield Target(runtime)
