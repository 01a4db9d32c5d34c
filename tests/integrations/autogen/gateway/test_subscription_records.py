"""A subscription that workers on several gateways have."""

from autogen_core import TypeSubscription

from farro.subscriptions import Subscription


async def test_subscription_ends_once_workers_of_every_gateway_remove_it(
    start_gateway, start_worker
):
    hosts = [await start_gateway(), await start_gateway()]
    workers = [await start_worker(host, "scripted", topics=()) for host in hosts]
    for worker in workers:
        await worker.add_subscription(TypeSubscription("news", "scripted", id="news"))
    for worker, is_expected in zip(workers, (True, False), strict=True):
        await worker.remove_subscription("news")
        subscriptions = await hosts[0].silo.client.subscriptions()
        assert (Subscription("news", "scripted") in subscriptions) == is_expected
