from farro_silo.http import sse
from harness.ledgers import Gate, RunStream, create_inline_message, create_ledger_app


async def test_keepalive_is_sent_before_slow_first_chunk(start_cluster, open_session, monkeypatch):
    monkeypatch.setattr(sse, "_KEEPALIVE_INTERVAL", 0.01)
    cluster, gate = await start_cluster(create_ledger_app()), Gate()

    async def yield_after_gate(agent, ctx):
        await gate.wait()
        yield 1

    body = {"body": create_inline_message(yield_after_gate, RunStream).body}
    session = open_session(cluster.silos[0])
    async with session.post("/v1/agents/ledger/a/RunStream", json=body) as response:
        assert await response.content.readuntil(b"\n\n") == b":\n\n"
        gate.open()
        assert b"data: 1\n" in await response.read()
