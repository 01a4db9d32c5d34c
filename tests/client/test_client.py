from farro_client import Client
from harness.ledgers import Append


async def test_client_connects_if_only_one_seed_is_reachable(cluster, unreachable_address):
    async with Client(unreachable_address, cluster.silos[1].address) as client:
        assert await client.call("ledger/a", Append(0)) == 1


async def test_client_accepts_the_same_seed_several_times(cluster):
    async with Client([cluster.silos[0].address] * 8) as client:
        assert await client.call("ledger/a", Append(0)) == 1
