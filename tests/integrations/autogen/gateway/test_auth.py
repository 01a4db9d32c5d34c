"""The gateway's authentication, TLS and listen address."""

from pathlib import Path

import grpc
import pytest
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.agent_worker_pb2_grpc import AgentRpcStub

from farro import ConfigurationError
from farro_autogen import GrpcHost
from farro_autogen.gateway import auth
from farro_cli.certs import certs
from farro_client.credentials import derive_client_token
from harness.autogen_agents import SCRIPTED_A, Text

SECRET = "a-secret-of-some-length"


async def test_gateway_with_secret_requires_client_token(start_gateway, start_worker):
    host = await start_gateway(secret=SECRET)
    async with grpc.aio.insecure_channel(host.address) as channel:
        get_subscriptions = AgentRpcStub(channel).GetSubscriptions
        for header in ((), [("authorization", "Bearer wrong")]):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                await get_subscriptions(
                    pb.GetSubscriptionsRequest(), metadata=[("client-id", "a"), *header]
                )
        bearer = ("authorization", f"Bearer {derive_client_token(SECRET)}")
        await get_subscriptions(pb.GetSubscriptionsRequest(), metadata=[("client-id", "a"), bearer])
    token = [("grpc.primary_user_agent", derive_client_token(SECRET))]
    runtime = await start_worker(host, "scripted", extra_grpc_config=token)
    assert await runtime.send_message(Text("in"), SCRIPTED_A) == Text("in")


async def test_non_loopback_port_uses_tls(start_gateway, tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "is_loopback", lambda host: False)
    certs(["127.0.0.1"], tmp_path / "certs")
    files = {
        f"tls_{kind}": f"{tmp_path}/certs/127.0.0.1/{kind}.pem" for kind in ("cert", "key", "ca")
    }
    host = await start_gateway(**files)
    credentials = grpc.ssl_channel_credentials(Path(files["tls_ca"]).read_bytes())
    async with grpc.aio.secure_channel(host.address, credentials) as channel:
        get_subscriptions = AgentRpcStub(channel).GetSubscriptions
        response = await get_subscriptions(
            pb.GetSubscriptionsRequest(), metadata=[("client-id", "a")]
        )
    assert list(response.subscriptions) == []


async def test_unsafe_or_occupied_address_is_rejected(start_gateway, standalone_settings):
    for address in ("0.0.0.0:50051", "[::]:50051"):
        with pytest.raises(ConfigurationError, match="FARRO_SECRET"):
            GrpcHost(address, secret=SECRET, **standalone_settings)
    with pytest.raises(ConfigurationError, match="in use"):
        GrpcHost((await start_gateway()).address, **standalone_settings).start()
