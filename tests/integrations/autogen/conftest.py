import secrets
from contextlib import AsyncExitStack

import pytest
from autogen_core import TypeSubscription

from farro import App
from farro_autogen import FarroRuntime
from farro_silo import Silo
from harness.autogen_agents import (
    DurableCounter,
    EchoAgent,
    Recorder,
    ScriptedAgent,
    VolatileCounter,
)


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def standalone_settings(tmp_path):
    return {"store": f"sqlite:///{tmp_path}/state.db", "listen": "127.0.0.1:0", "drain_timeout": 5}


@pytest.fixture
def cluster_settings(standalone_settings, etcd):
    return {**standalone_settings, "etcd": etcd, "cluster": f"test-{secrets.token_hex(4)}"}


@pytest.fixture
async def stack():
    async with AsyncExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def create_runtime(stack):
    """Creates a `FarroRuntime` that is closed when the test ends."""

    def create_runtime(**options):
        runtime = FarroRuntime(**options)
        stack.push_async_callback(runtime.close)
        return runtime

    return create_runtime


@pytest.fixture
async def create_runtime_in_mode(stack, standalone_settings, create_runtime):
    """Creates a runtime in the mode "memory", "silo" or "client"."""

    async def create_runtime_in_mode(mode, **options):
        if mode == "client":
            silo = await stack.enter_async_context(Silo(App(), **standalone_settings))
            return create_runtime(connect=silo.address, **options)
        return create_runtime(**options, **(standalone_settings if mode == "silo" else {}))

    return create_runtime_in_mode


@pytest.fixture
def start_silo_runtime(create_runtime, cluster_settings, recorder):
    """Starts a runtime that joins the test's cluster as a silo, with the common agent types."""

    async def start_silo_runtime(host_name="", **options):
        runtime = create_runtime(**cluster_settings, **options)
        await ScriptedAgent.register(
            runtime, "scripted", lambda: ScriptedAgent(recorder, host_name)
        )
        await runtime.add_subscription(TypeSubscription("news", "scripted"))
        await DurableCounter.register(runtime, "counter", DurableCounter)
        await VolatileCounter.register(runtime, "volatile", VolatileCounter)
        await EchoAgent.register(runtime, "echo", lambda: EchoAgent("Echoes messages"))
        await runtime.start()
        return runtime

    return start_silo_runtime


@pytest.fixture
def start_client_runtime(create_runtime):
    """Starts a runtime that is a client of `silo_runtime`, without awaiting the start."""

    def start_client_runtime(silo_runtime, **options):
        runtime = create_runtime(connect=silo_runtime.address, **options)
        runtime.start()
        return runtime

    return start_client_runtime
