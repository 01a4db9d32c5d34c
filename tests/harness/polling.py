"""Waits for a condition that no event signals."""

import asyncio
import inspect


async def wait_until(condition, timeout=20):
    """Polls `condition`, a sync or async function, and returns its first truthy result.

    Raises `TimeoutError` after `timeout` seconds.
    """
    async with asyncio.timeout(timeout):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await asyncio.sleep(0.01)


async def wait_until_delivered(client):
    """Waits until no tell or event is left in any inbox."""

    async def is_backlog_empty():
        return not (await client.backlog()).waiting

    await wait_until(is_backlog_empty)


async def wait_until_draining(cluster):
    """Waits until the view of the `LocalCluster`'s client has a draining silo."""
    await wait_until(lambda: any(member.draining for member in cluster.client.view.members))
