"""Tests the router with no silo: each test reads and writes the silos' ends of its connections."""

import asyncio
import itertools
import random
import time
from collections import defaultdict, deque

import pytest

from farro import DeadlineExceeded, OutcomeUnknown, Overloaded, Unavailable
from farro_client.protocol import frames
from farro_client.protocol.frames import DIRECT, RETRY, STREAM, Reply, Request
from farro_client.request_sender import ClientTransport
from farro_client.routing import router as router_module
from farro_client.routing.router import Router
from farro_client.transport.connection_factory import ConnectFailed
from farro_client.transport.local import create_local_pair
from farro_placement import Member, View


def create_view(revision, *names):
    """Each name is one silo's incarnation, name and address."""
    members = tuple(Member(name, name, name, {"ledger": None}) for name in names)
    return View("cluster", (1, revision), members)


def find_target(view, owner):
    targets = (f"ledger/{key}" for key in itertools.count())
    return next(target for target in targets if view.get_owner(target) == owner)


VIEW = create_view(1, "a", "b")
TARGET_ON_A, TARGET_ON_B = find_target(VIEW, "a"), find_target(VIEW, "b")


class FakeSilo:
    """The silo's end of one connection."""

    def __init__(self, connection):
        self.connection = connection
        self.send = connection.send
        self._unread_frames = deque()

    async def receive_frame(self):
        if not self._unread_frames:
            self._unread_frames.extend(await self.connection.receive())
        return self._unread_frames.popleft()

    async def receive_request(self):
        request = await self.receive_frame()
        assert isinstance(request, Request)
        return request

    async def acknowledge_view(self):
        sync = await self.receive_frame()
        assert isinstance(sync, frames.ViewSync)
        self.send(frames.ViewSyncAck(sync.version))


class FakeConnectionFactory:
    """Opens in-process connections, and hands their other ends to the test."""

    def __init__(self):
        self.unreachable_addresses = set()
        self._accept_queues = defaultdict(asyncio.Queue)

    async def connect(self, address, router_id):
        if address in self.unreachable_addresses:
            raise ConnectFailed(address, "connection refused", is_refused=True)
        router_end, silo_end = create_local_pair()
        self._accept_queues[address].put_nowait(FakeSilo(silo_end))
        return router_end, frames.Handshake(address, time.time(), VIEW), []

    async def accept_connection(self, address):
        silo = await self._accept_queues[address].get()
        await silo.acknowledge_view()
        return silo

    async def close(self):
        pass


@pytest.fixture
def factory():
    return FakeConnectionFactory()


@pytest.fixture
async def router(factory):
    router = Router(factory)
    router.apply_view(VIEW, from_any_cluster=True)
    yield router
    await router.close()


@pytest.fixture
async def silo_a(factory, router):
    return await factory.accept_connection("a")


@pytest.fixture
async def silo_b(factory, router):
    return await factory.accept_connection("b")


def start_call(router, target, body=b"{}", *, flags=0, timeout=30):
    return router.start_call(target, "Append", body, flags, timeout)


async def disconnect_silo(factory, router, silo, address):
    factory.unreachable_addresses.add(address)
    silo.connection.abort()
    await router.wait_until(lambda: router.silos[address].connection is None)


async def test_call_goes_to_the_owner_of_its_target_and_returns_the_reply(router, silo_a, silo_b):
    calls = [start_call(router, TARGET_ON_A), start_call(router, TARGET_ON_B)]
    for silo, target in ((silo_b, TARGET_ON_B), (silo_a, TARGET_ON_A)):
        request = await silo.receive_request()
        assert (request.target, request.flags) == (target, 0)
        silo.send(Reply(request.sequence, target.encode()))
    replies = [await router.wait_for_reply(call) for call in calls]
    assert replies == [TARGET_ON_A.encode(), TARGET_ON_B.encode()]


async def test_older_view_and_other_clusters_view_are_ignored(router):
    router.apply_view(create_view(0, "a"))
    router.apply_view(View("other cluster", (9, 9)))
    assert router.view is VIEW


async def test_new_call_does_not_overtake_calls_that_are_being_redirected(router, silo_a, silo_b):
    start_call(router, TARGET_ON_A, b"1")
    start_call(router, TARGET_ON_A, b"2")
    first, second = await silo_a.receive_request(), await silo_a.receive_request()

    # Silo a stops hosting the type, so silo b becomes the owner.
    view = View("cluster", (1, 2), (Member("a", "a", "a"), VIEW.by_incarnation["b"]))
    silo_a.send(frames.NewView(view))
    silo_a.send(frames.Redirect(first.sequence))
    await silo_b.acknowledge_view()
    third_call = start_call(router, TARGET_ON_A, b"3")
    assert third_call.silo is None
    silo_a.send(frames.Redirect(second.sequence))
    await silo_a.acknowledge_view()

    requests = [await silo_b.receive_request() for _ in range(3)]
    assert [request.body for request in requests] == [b"1", b"2", b"3"]
    assert [request.flags for request in requests] == [0, 0, 0]


async def test_redirect_that_names_a_holder_resends_directly_to_it(router, silo_a, silo_b):
    start_call(router, TARGET_ON_A)
    request = await silo_a.receive_request()
    silo_a.send(frames.Redirect(request.sequence, holder="b"))
    resent = await silo_b.receive_request()
    assert (resent.sequence, resent.flags) == (request.sequence, DIRECT)


async def test_closed_connection_resends_only_its_sent_calls_as_retries(factory, router, silo_a):
    sent_call = start_call(router, TARGET_ON_A, b"1")
    original = await silo_a.receive_request()
    await disconnect_silo(factory, router, silo_a, "a")
    start_call(router, TARGET_ON_A, b"2")

    factory.unreachable_addresses.clear()
    silo_a = await factory.accept_connection("a")
    retry, first_attempt = await silo_a.receive_request(), await silo_a.receive_request()
    assert (retry.sequence, retry.body, retry.flags) == (original.sequence, b"1", RETRY)
    assert retry.timeout < original.timeout and retry.expires_at == original.expires_at
    assert (first_attempt.body, first_attempt.flags) == (b"2", 0)
    silo_a.send(Reply(retry.sequence, b"done"))
    assert await router.wait_for_reply(sent_call) == b"done"


async def test_rejected_retry_at_a_new_owner_has_an_unknown_outcome(router, silo_a, silo_b):
    call = start_call(router, TARGET_ON_A)
    await silo_a.receive_request()
    router.apply_view(create_view(2, "b"))
    await silo_b.acknowledge_view()
    retry = await silo_b.receive_request()
    assert retry.flags == RETRY
    silo_b.send(frames.ErrorReply(retry.sequence, frames.ErrorInfo.from_error(Overloaded("full"))))
    with pytest.raises(OutcomeUnknown, match="an attempt may have run"):
        await router.wait_for_reply(call)


async def test_stream_with_a_received_chunk_fails_when_its_connection_closes(router, silo_a):
    chunks = router.receive_chunks(start_call(router, TARGET_ON_A, flags=STREAM))
    silo_a.send(frames.Chunk((await silo_a.receive_request()).sequence, b"1"))
    assert await anext(chunks) == b"1"
    silo_a.connection.abort()
    with pytest.raises(OutcomeUnknown, match=TARGET_ON_A):
        await anext(chunks)


async def test_sent_call_expires_and_is_cancelled_at_its_silo(router, silo_a):
    later_call = start_call(router, TARGET_ON_A)
    expiring_call = start_call(router, TARGET_ON_A, timeout=0.01)
    with pytest.raises(DeadlineExceeded, match=f"Append to {TARGET_ON_A}"):
        await router.wait_for_reply(expiring_call)
    received_frames = [await silo_a.receive_frame() for _ in range(3)]
    assert received_frames[-1] == frames.Cancel(expiring_call.request.sequence, TARGET_ON_A)
    silo_a.send(Reply(later_call.request.sequence, b"done"))
    assert await router.wait_for_reply(later_call) == b"done"


async def test_unsent_call_expires_as_unavailable_with_the_connection_error(
    factory, router, silo_a
):
    await disconnect_silo(factory, router, silo_a, "a")
    with pytest.raises(Unavailable, match=r"not delivered.*at a: connection refused"):
        await router.wait_for_reply(start_call(router, TARGET_ON_A, timeout=0.3))


async def test_retry_that_expires_unsent_is_not_reported_as_undelivered(factory, router, silo_a):
    call = start_call(router, TARGET_ON_A, timeout=0.3)
    await disconnect_silo(factory, router, silo_a, "a")
    with pytest.raises(DeadlineExceeded, match="awaiting a retry"):
        await router.wait_for_reply(call)


async def test_cancelling_a_clients_call_cancels_it_at_its_silo(router, silo_a):
    transport = ClientTransport(router)
    task = asyncio.create_task(transport.call(TARGET_ON_A, "Append", b"{}", 0, 30, None))
    request = await silo_a.receive_request()
    task.cancel()
    assert await silo_a.receive_frame() == frames.Cancel(request.sequence, TARGET_ON_A)


async def test_router_is_connected_until_every_connection_closes(factory, router, silo_a, silo_b):
    waiter = asyncio.create_task(router.wait_until(lambda: not router.is_connected))
    await disconnect_silo(factory, router, silo_a, "a")
    assert not waiter.done()
    await disconnect_silo(factory, router, silo_b, "b")
    await waiter


async def test_closing_the_router_fails_sent_and_unsent_calls(factory, router, silo_a, silo_b):
    await disconnect_silo(factory, router, silo_b, "b")
    sent_call, unsent_call = start_call(router, TARGET_ON_A), start_call(router, TARGET_ON_B)
    await router.close()
    assert type(sent_call.future.exception()) is OutcomeUnknown
    assert type(unsent_call.future.exception()) is Unavailable
    with pytest.raises(Unavailable, match="the client is closed"):
        start_call(router, TARGET_ON_A)


@pytest.mark.parametrize("max_cached_routes", [2, 100])
async def test_only_call_is_never_claimed_while_an_earlier_call_to_its_target_is_outstanding(
    router, monkeypatch, max_cached_routes
):
    monkeypatch.setattr(router_module, "_MAX_CACHED_ROUTES", max_cached_routes)
    generator, calls, concurrent_claim_count = random.Random(0), [], 0
    for _ in range(2000):
        target = f"ledger/{generator.randrange(8)}"
        call = start_call(router, target)
        if call.request.is_only_call:
            assert target not in [other.request.target for other in calls]
            concurrent_claim_count += bool(calls)
        else:
            assert calls
        calls.append(call)
        while calls and generator.random() < 0.55:
            router.cancel_call(calls.pop(generator.randrange(len(calls))))
    assert concurrent_claim_count > 0 or max_cached_routes == 2
    for call in calls:
        router.cancel_call(call)
