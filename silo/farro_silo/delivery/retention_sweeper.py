"""Deletes what has expired from the store."""

import asyncio
import logging

from farro.errors import FarroError
from farro.system_messages import MESSAGE_REGISTRY, ExpireMessages
from farro_client import Client
from farro_silo.delivery.inbox_reader import InboxReader
from farro_silo.store import Store

_PERIOD_SECONDS = 5.0
# A run that was resumed just before it expired has committed that by then.
_RUN_GRACE_SECONDS = 60.0

log = logging.getLogger("farro.delivery")


async def sweep_periodically(store: Store, inbox_reader: InboxReader, client: Client) -> None:
    """Sweeps for the whole cluster while this silo runs the message registry."""
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        if inbox_reader.is_local(MESSAGE_REGISTRY):
            try:
                await store.retention.delete_expired()
                await store.runs.delete_expired(store.clock.get_expiry_time() - _RUN_GRACE_SECONDS)
                await client.call(MESSAGE_REGISTRY, ExpireMessages())
            except FarroError as error:
                log.debug("a sweep failed: %s", error)
