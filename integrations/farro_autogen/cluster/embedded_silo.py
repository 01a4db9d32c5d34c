"""Starts the silo inside a runtime or a gateway."""

import os
from collections.abc import Mapping
from typing import Any

from farro import App
from farro.subscriptions import Subscription
from farro_client import Client
from farro_silo import Silo
from farro_silo.extensions import AddressInUse


async def start_silo(app: App, settings: Mapping[str, Any]) -> Silo:
    """Starts a silo. If the default port is in use and no address is set, uses any free port."""
    try:
        return await Silo(app, **settings).start()
    except AddressInUse:
        if "listen" in settings or os.environ.get("FARRO_LISTEN"):
            raise
    return await Silo(app, **settings, listen="127.0.0.1:0").start()


async def fetch_declared_subscriptions(client: Client, agent_type: str) -> list[Subscription]:
    """Returns the subscriptions with which `agent_type` was last declared in the cluster.

    A silo that hosts a type before it knows the type's subscriptions must declare these again.
    Otherwise the declaration would remove them, and the type's other hosts would miss events.
    """
    return [
        subscription
        for record in await client.agent_types()
        if record.name == agent_type
        for subscription in record.subscriptions
    ]
