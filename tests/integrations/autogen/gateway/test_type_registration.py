"""The registration of workers' types in the cluster."""

import grpc
import pytest

from harness.autogen_gateway import fetch_host_names, wait_until_unhosted


async def test_exclusive_mode_rejects_second_worker_until_first_disconnects(
    start_gateway, start_worker
):
    first, second = await start_gateway(exclusive=True), await start_gateway(exclusive=True)
    owner = await start_worker(first, "scripted")
    for host in (first, second):
        with pytest.raises(grpc.RpcError, match="already registered"):
            await start_worker(host, "scripted")
    await owner.stop()
    await wait_until_unhosted(second, "scripted")
    assert set(
        await fetch_host_names(await start_worker(second, "scripted", host_name="next"))
    ) == {"next"}
