"""The stored registrations of workers."""

import grpc
import pytest
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.agent_worker_pb2_grpc import AgentRpcStub

from farro_autogen.gateway import worker_records
from farro_autogen.gateway.worker import Worker
from harness.autogen_agents import Text
from harness.polling import wait_until


async def test_second_stream_of_client_replaces_first_and_keeps_its_types(start_gateway):
    host = await start_gateway()
    async with grpc.aio.insecure_channel(host.address) as channel:
        stub, metadata = AgentRpcStub(channel), [("client-id", "reconnecting")]
        await (first := stub.OpenChannel(metadata=metadata)).initial_metadata()
        await stub.RegisterAgent(pb.RegisterAgentTypeRequest(type="scripted"), metadata=metadata)
        second = stub.OpenChannel(metadata=metadata)
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            await first.read()
        await host.silo.client.tell("scripted/a", Text(""))
        assert (await second.read()).request.target.key == "a"


async def test_registrations_expire_after_retention_period(start_gateway, monkeypatch):
    records = worker_records.WorkerRecords((await start_gateway()).silo.client)
    worker = Worker("a/b\n", 1000, None, is_dotnet=False)
    worker.types.add("scripted")
    await records.save_registrations(worker)
    assert (await records.load_registrations(worker)).types == ["scripted"]
    monkeypatch.setattr(worker_records, "_RETENTION_SECONDS", 0.05)
    await records.save_registrations(worker)

    async def is_expired():
        return not (await records.load_registrations(worker)).types

    await wait_until(is_expired)
