"""Gets a view from the seed addresses: at the start, and whenever every connection is down."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from farro.errors import FarroError, Unauthorized, Unavailable
from farro_client.routing.router import Router
from farro_client.transport.connection_factory import ConnectFailed, ConnectionFactory

_RETRY_DELAY_SECONDS = 0.2


async def discover_cluster(
    router: Router, connection_factory: ConnectionFactory, seeds: Sequence[str]
) -> None:
    """Queries all `seeds` concurrently, and gives `router` the first view that arrives."""
    queries = [asyncio.create_task(_query_seed(router, connection_factory, seed)) for seed in seeds]
    errors: list[Exception] = []
    try:
        for query in asyncio.as_completed(queries):
            try:
                return await query
            except (ConnectFailed, Unauthorized) as error:
                errors.append(error)
    finally:
        for task in queries:
            task.cancel()
        await asyncio.gather(*queries, return_exceptions=True)
    auth_errors = [error for error in errors if isinstance(error, Unauthorized)]
    raise auth_errors[0] if auth_errors else Unavailable("; ".join(map(str, errors)))


async def rediscover_cluster(
    router: Router, connection_factory: ConnectionFactory, seeds: Sequence[str]
) -> None:
    """Queries `seeds` again whenever `router` stays disconnected. Runs until it is cancelled."""
    while True:
        await router.wait_until(lambda: not router.is_connected)
        await asyncio.sleep(_RETRY_DELAY_SECONDS)
        if not router.is_connected:
            with suppress(FarroError):
                await discover_cluster(router, connection_factory, seeds)


async def _query_seed(router: Router, connection_factory: ConnectionFactory, seed: str) -> None:
    handshake = await connection_factory.fetch_handshake(seed)
    if member := handshake.view.by_incarnation.get(handshake.incarnation):
        # A seed may be a load balancer, which identifies a silo only if the cluster has just one.
        is_only_member = len(handshake.view.members) == 1
        router.address_overrides = {member.address: seed} if is_only_member else {}
    router.apply_view(handshake.view, from_any_cluster=True)
    router.apply_handshake(handshake)
