"""The latency of a sandboxed Python kernel: on its first call (cold), and on later calls (warm)."""

import time
from statistics import median

from farro import App
from farro_kernel import RunCode, add_kernel
from farro_silo.testing import LocalCluster


async def test_cold_and_warm_call_latency(tmp_path, capsys):
    add_kernel(app := App(), folder=tmp_path)
    async with LocalCluster(app, silos=1) as cluster:

        async def time_call_ms(key):
            started_at = time.perf_counter()
            assert (await cluster.client.call(f"kernel/{key}", RunCode("1 + 1"))).values == ["2"]
            return (time.perf_counter() - started_at) * 1000

        cold_ms = median([await time_call_ms(key) for key in range(5)])
        warm_ms = median([await time_call_ms(0) for _ in range(200)])
    with capsys.disabled():
        print(
            f"\nkernel: cold {cold_ms:.0f} ms (median of 5), warm {warm_ms:.1f} ms (median of 200)"
        )
