"""Reads of an inbox whose reentrant agent already has messages in flight."""

import asyncio
from dataclasses import dataclass
from unittest.mock import Mock

from farro import Agent, App, handler
from farro_silo.delivery import inbox_reader
from farro_silo.extensions import get_context
from harness.ledgers import Gate
from harness.polling import wait_until


@dataclass
class Item:
    index: int


async def test_pages_behind_nacked_message_are_read_once_and_delivered_in_order(
    start_cluster, monkeypatch
):
    monkeypatch.setattr(inbox_reader, "_PAGE_SIZE", 8)
    create_turn = Mock(wraps=inbox_reader.DeliveryTurn)
    monkeypatch.setattr(inbox_reader, "DeliveryTurn", create_turn)
    app, gate, has_nacked, indexes = App(), Gate(), asyncio.Event(), []

    @app.agent("relay", reentrant=True)
    class Relay(Agent):
        @handler
        async def relay_item(self, message: Item) -> None:
            if message.index == 1 and not has_nacked.is_set():
                get_context().nack()
                has_nacked.set()
                return
            indexes.append(message.index)
            if message.index == 0:
                await gate.wait()

    client = (await start_cluster(app)).client
    for index in range(2):
        await client.tell("relay/a", Item(index))
    await has_nacked.wait()
    await asyncio.gather(*(client.tell("relay/a", Item(index)) for index in range(2, 200)))
    gate.open()
    await wait_until(lambda: len(indexes) == 200, timeout=10)
    assert indexes == list(range(200))
    # A blocked batch that kept reading and skipping its backlog might never finish.
    assert create_turn.call_count <= 201 + 8


async def test_earlier_message_is_retried_while_later_message_runs(start_cluster):
    app, gate, indexes = App(), Gate(), []

    @app.agent("relay", reentrant=True)
    class Relay(Agent):
        @handler
        async def relay_item(self, message: Item) -> None:
            indexes.append(message.index)
            if message.index == 1:
                await gate.wait()
            elif indexes.count(0) == 1:
                await gate.reached.wait()
                raise ConnectionError("the first attempt fails")

    client = (await start_cluster(app)).client
    for index in range(2):
        await client.tell("relay/a", Item(index))
    await wait_until(lambda: indexes == [0, 1, 0])
    gate.open()
