import asyncio

from farro_client.transport.busy_poll import BusyPoller


async def count_polls(poller, write_count, *, has_fast_replies):
    poll_count = 0
    for _ in range(write_count):
        poller.start_polling()
        poll_count += bool(poller.deadline)
        if has_fast_replies:
            poller.deadline = 0.0
        while poller._is_polling:
            await asyncio.sleep(0)
    return poll_count


async def test_polling_backs_off_while_replies_are_slow_and_resumes_when_they_are_fast():
    poller = BusyPoller(is_enabled=True)
    assert await count_polls(poller, 100, has_fast_replies=True) == 100
    assert await count_polls(poller, 2000, has_fast_replies=False) < 20
    assert await count_polls(poller, 1000, has_fast_replies=True) > 700


async def test_disabled_poller_never_polls():
    assert await count_polls(BusyPoller(is_enabled=False), 100, has_fast_replies=True) == 0
