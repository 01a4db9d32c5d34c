"""The placement of agents on workers."""

import asyncio

from harness.autogen_gateway import fetch_host_names
from harness.polling import wait_until


async def test_workers_share_type_by_key_across_gateways(start_gateway, start_worker):
    first, second = await start_gateway(), await start_gateway()
    for index, host in enumerate((first, first, second)):
        await start_worker(host, "scripted", host_name=str(index))
    client = await start_worker(second)
    await asyncio.sleep(0.2)  # A worker is assigned keys only after its ready delay.
    expected = await fetch_host_names(client)
    assert set(expected) == {"0", "1", "2"}
    await start_worker(await start_gateway(), "scripted", host_name="late")
    await start_worker(first, "scripted", host_name="late")
    await asyncio.sleep(0.2)
    assert await fetch_host_names(client) == expected


async def test_keys_of_disconnected_worker_move_to_another_gateway(start_gateway, start_worker):
    first, second = await start_gateway(), await start_gateway()
    leaving_worker = await start_worker(first, "scripted", host_name="leaving")
    await start_worker(second, "scripted", host_name="remaining")
    client = await start_worker(first)
    assert set(await fetch_host_names(client)) == {"leaving", "remaining"}
    await leaving_worker.stop()
    silo_client = first.silo.client
    await wait_until(
        lambda: sum("scripted" in member.types for member in silo_client.view.members) == 1
    )
    assert set(await fetch_host_names(client)) == {"remaining"}
