"""Requests that are pending on a worker."""

import asyncio

import grpc
import pytest
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.agent_worker_pb2_grpc import AgentRpcStub

from harness.autogen_agents import SCRIPTED_A, Text


async def test_clients_with_equal_request_ids_get_their_own_replies(start_gateway, start_worker):
    await start_worker(host := await start_gateway(), "scripted")
    clients = [await start_worker(host) for _ in range(3)]
    texts = {(client, f"{id(client)} {index}") for client in clients for index in range(20)}
    replies = await asyncio.gather(
        *(client.send_message(Text(text), SCRIPTED_A) for client, text in texts)
    )
    assert [reply.text for reply in replies] == [text for _, text in texts]


async def test_worker_disconnect_fails_its_pending_requests(start_gateway, start_worker):
    host = await start_gateway()
    async with grpc.aio.insecure_channel(host.address) as channel:
        stub, metadata = AgentRpcStub(channel), [("client-id", "crashing")]
        await stub.RegisterAgent(pb.RegisterAgentTypeRequest(type="scripted"), metadata=metadata)
        call = asyncio.ensure_future((await start_worker(host)).send_message(Text(""), SCRIPTED_A))
        assert (await stub.OpenChannel(metadata=metadata).read()).request.target.key == "a"
    with pytest.raises(Exception, match="disconnected before it responded"):
        await call
