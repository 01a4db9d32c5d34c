"""The agents of `peers.autogen_grpc`, unchanged, on the other runtimes that can run them."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

from autogen_core import AgentId, BaseAgent, SingleThreadedAgentRuntime

from farro_autogen import FarroRuntime, GrpcHost
from peers import autogen_grpc
from peers.autogen_grpc import Echo, Target
from peers.server_process import run_server_process

AGENT_COUNT = autogen_grpc.AGENT_COUNT
ACTIVATION_COUNT = autogen_grpc.ACTIVATION_COUNT


@dataclass
class Add:
    amount: int


class Counter(BaseAgent):
    """An agent whose saved state is a running total."""

    total = 0

    async def on_message_impl(self, message, ctx):
        self.total += message.amount
        return self.total

    async def save_state(self):
        return {"total": self.total}

    async def load_state(self, state):
        self.total = state["total"]


class DurableTarget(Target):
    """A target that also supports the workloads that commit state."""

    async def add(self, key):
        return await self.runtime.send_message(Add(1), AgentId("counter", key))


@asynccontextmanager
async def _run_runtime(runtime):
    await Echo.register(runtime, "echo", lambda: Echo("Echoes a text"))
    await Counter.register(runtime, "counter", lambda: Counter("Keeps a total"))
    autogen_grpc.add_serializers(runtime, autogen_grpc.Text, Add)
    if start_awaitable := runtime.start():
        await start_awaitable
    try:
        yield Target(runtime)
    finally:
        await runtime.close()


def connect_single_threaded(directory):
    return _run_runtime(SingleThreadedAgentRuntime())


def connect_in_process(directory):
    return _run_runtime(FarroRuntime())


def serve_silo(address, directory):
    return _run_runtime(FarroRuntime(listen=address, store=f"sqlite:///{directory}/state.db"))


@asynccontextmanager
async def connect_to_silo(directory):
    async with run_server_process(__name__, directory, "serve_silo") as address:
        await (runtime := FarroRuntime(connect=address)).start()
        try:
            yield DurableTarget(runtime)
        finally:
            await runtime.close()


def serve_gateway(address, directory):
    host = GrpcHost(address, listen="127.0.0.1:0", store=f"sqlite:///{directory}/state.db")
    return autogen_grpc.run_host_with_worker(host, address)


@asynccontextmanager
async def connect_through_gateway(directory):
    async with (
        run_server_process(__name__, directory, "serve_gateway") as address,
        autogen_grpc.run_worker(address) as runtime,
    ):
        yield Target(runtime)
