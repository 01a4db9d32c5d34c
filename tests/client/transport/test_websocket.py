import sys

import pytest

from farro_client import Client
from farro_client.transport import websocket
from farro_silo import Silo
from harness.ledgers import Append, Read, create_ledger_app

TEXT = "the same words again " * 20_000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a second loopback address")
@pytest.mark.parametrize(("host", "is_compressed"), [("127.0.0.1", False), ("127.0.0.2", True)])
async def test_large_bodies_are_compressed_only_between_hosts(
    host, is_compressed, tmp_path, monkeypatch
):
    sizes, encode = [], websocket.encode_frames

    def encode_and_record_size(batch):
        sizes.append(len(data := encode(batch)))
        return data

    monkeypatch.setattr(websocket, "encode_frames", encode_and_record_size)
    silo = Silo(create_ledger_app(), listen=f"{host}:0", store=f"sqlite:///{tmp_path}/state.db")
    async with silo, Client(silo.address) as client:
        await client.call("ledger/a", Append(""))
        await client.call("ledger/a", Append(TEXT))
        assert await client.call("ledger/a", Read()) == ["", TEXT]
    assert sum(size > len(TEXT) for size in sizes) == (0 if is_compressed else 2)
