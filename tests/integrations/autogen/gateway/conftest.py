"""Starts gateways, and AutoGen's own gRPC workers."""

from contextlib import suppress

import grpc
import pytest
from autogen_core import TypeSubscription, try_get_known_serializers_for_type
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime
from google.protobuf.wrappers_pb2 import StringValue

from farro_autogen import GrpcHost
from harness.autogen_agents import Add, Command, ScriptedAgent, Text, Total


async def stop_ignoring_errors(stop):
    with suppress(RuntimeError, grpc.RpcError):  # The test has already stopped it or its gateway.
        await stop()


@pytest.fixture
def start_gateway(stack, cluster_settings):
    async def start_gateway(**options):
        await (host := GrpcHost("127.0.0.1:0", **cluster_settings | options)).start()
        stack.push_async_callback(stop_ignoring_errors, lambda: host.stop(0))
        return host

    return start_gateway


@pytest.fixture
def start_worker(stack, recorder):
    async def start_worker(host, *types, host_name="", topics=("news",), **options):
        runtime = GrpcWorkerAgentRuntime(getattr(host, "address", host), **options)
        for cls in (Text, Command, Add, Total, StringValue):
            runtime.add_message_serializer(try_get_known_serializers_for_type(cls))
        await runtime.start()
        stack.push_async_callback(stop_ignoring_errors, runtime.stop)
        stack.callback(recorder.gate.set)
        for name in types:
            await ScriptedAgent.register(runtime, name, lambda: ScriptedAgent(recorder, host_name))
            for topic in topics:
                await runtime.add_subscription(TypeSubscription(topic, name))
        return runtime

    return start_worker
