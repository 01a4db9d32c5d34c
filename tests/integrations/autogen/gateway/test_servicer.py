"""The subscription and control RPCs."""

import grpc
import pytest
from autogen_core import TypeSubscription
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.agent_worker_pb2_grpc import AgentRpcStub


async def test_subscriptions_keep_ids_and_control_messages_reach_their_client(
    start_gateway, start_worker
):
    runtime = await start_worker(host := await start_gateway(), "scripted", topics=())
    await runtime.add_subscription(TypeSubscription("news", "scripted", id="custom-id"))
    async with grpc.aio.insecure_channel(host.address) as channel:
        stub, metadata = AgentRpcStub(channel), [("client-id", "raw-client")]

        async def list_subscription_ids():
            response = await stub.GetSubscriptions(pb.GetSubscriptionsRequest(), metadata=metadata)
            return {subscription.id for subscription in response.subscriptions}

        assert "custom-id" in await list_subscription_ids()
        await runtime.remove_subscription("custom-id")
        assert len(await list_subscription_ids()) == 1
        with pytest.raises(grpc.RpcError, match="client-id"):
            await stub.GetSubscriptions(pb.GetSubscriptionsRequest())
        with pytest.raises(grpc.RpcError, match="Farro's own"):
            await stub.RegisterAgent(pb.RegisterAgentTypeRequest(type="farro.x"), metadata=metadata)
        control = stub.OpenControlChannel(metadata=metadata)
        await control.write(pb.ControlMessage(rpc_id="1", destination="clientid=raw-client"))
        assert (await control.read()).rpc_id == "1"
