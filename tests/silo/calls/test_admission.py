"""Admission's decisions, with no store and no socket."""

import time

import pytest

from farro_client.protocol import frames
from farro_client.protocol.frames import RETRY, STREAM, Envelope, Request
from farro_client.transport.connection import Connection
from farro_placement import Member, View
from farro_silo.activations.collector import Collector
from farro_silo.activations.states import ACQUIRING
from farro_silo.calls import admission
from farro_silo.calls.admission import Admission
from farro_silo.calls.caller import Caller
from farro_silo.calls.drain import Drain
from farro_silo.cluster.handoff_announcer import HandoffAnnouncer
from farro_silo.cluster.ownership import OwnershipTracker
from harness.turns import run_ready_tasks

VIEW = View(
    "cluster",
    (0, 1),
    tuple(Member(name, name, name, {"account": None}) for name in ("local", "remote")),
)
LOCAL, REMOTE = (
    next(
        address
        for address in map("account/{}".format, range(100))
        if VIEW.get_owner(address) == name
    )
    for name in ("local", "remote")
)


class RecordingConnection(Connection):
    def __init__(self):
        super().__init__()
        self.sent = []

    def send(self, frame, size=0):
        self.sent.append(frame)


class Frontend:
    """Admission and what it depends on, for the silo "local"."""

    def __init__(self, manual):
        catalog, dispatcher = manual.catalog, manual.dispatcher
        collector = Collector(catalog, dispatcher, 100)
        announcer = HandoffAnnouncer(catalog)
        self.ownership = OwnershipTracker("local", VIEW, catalog, dispatcher, collector, announcer)
        self.ownership.begin([])
        self.drain = Drain(catalog, dispatcher, collector, self.ownership)
        self.admission = Admission(catalog, dispatcher, self.ownership, self.drain)
        self.set_remote_busy({})

    def set_remote_busy(self, busy):
        self.ownership.on_handoff_started(
            "remote", frames.HandoffStarted(VIEW.version, busy, 0, False)
        )

    async def admit(
        self, sequence=1, target=LOCAL, name="Update", timeout=30.0, is_silo=False, **fields
    ):
        """Sends a request on a new connection, and returns the frames that are sent on it."""
        caller = Caller("router", RecordingConnection(), is_silo)
        request = Request(sequence, target, name, b"{}", timeout, 0, **fields)
        self.admission.admit(request, caller, time.monotonic())
        await run_ready_tasks()
        return caller.connection.sent


@pytest.fixture
async def frontend(manual):
    return Frontend(manual)


def get_error_name(sent):
    (frame,) = sent
    return type(frame.error.to_error()).__name__


async def test_call_to_an_owned_agent_creates_its_activation_and_starts(frontend, manual):
    assert await frontend.admit() == []
    assert (manual.catalog.count, manual.events) == (1, ["start update"])


@pytest.mark.parametrize("target", [REMOTE, "unhosted/a"])
async def test_call_to_another_silos_agent_is_redirected(frontend, manual, target):
    assert await frontend.admit(target=target) == [frames.Redirect(1)]
    assert manual.catalog.count == 0


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"name": "Unknown"}, "NoHandler"),
        ({"timeout": 0.0}, "Unavailable"),
        ({"timeout": float("nan")}, "Unavailable"),
        ({"flags": STREAM}, "InvalidMessage"),
        ({"envelope": Envelope(key="")}, "InvalidMessage"),
        ({"envelope": Envelope("account/forged")}, "Unauthorized"),
        ({"envelope": Envelope(LOCAL, (LOCAL,)), "is_silo": True}, "CallCycle"),
    ],
)
async def test_invalid_call_is_rejected_and_creates_no_activation(
    frontend, manual, fields, expected
):
    assert get_error_name(await frontend.admit(**fields)) == expected
    assert (manual.catalog.count, manual.dispatcher.in_flight_bytes) == (0, 0)


async def test_full_mailbox_rejects_all_but_readonly_calls(frontend, monkeypatch):
    monkeypatch.setattr(admission, "MAX_MAILBOX_LENGTH", 2)
    assert [await frontend.admit(sequence) for sequence in (1, 2, 3)] == [[], [], []]
    assert get_error_name(await frontend.admit(4)) == "Overloaded"
    assert await frontend.admit(5, name="Query") == []


async def test_retry_joins_its_first_attempt_and_gets_the_reply(frontend, manual):
    first_frames, retry_frames = await frontend.admit(), await frontend.admit(flags=RETRY)
    await manual.finish(manual.catalog.find(LOCAL).exclusive_turn)
    await manual.report()
    assert (first_frames, retry_frames) == ([], [frames.Reply(1, b"null")])
    assert manual.events.count("start update") == 1


async def test_agent_with_a_holder_queues_updates_and_redirects_reads(frontend, manual):
    frontend.set_remote_busy({LOCAL: False})
    assert await frontend.admit(1) == []
    assert await frontend.admit(2, name="Query") == [frames.Redirect(2, "remote")]
    assert (manual.catalog.find(LOCAL).ownership, manual.events) == (ACQUIRING, [])
    frontend.ownership.on_handoff_completed("remote", [LOCAL])
    await run_ready_tasks()
    assert manual.events == ["start update"]


async def test_draining_silo_defers_a_call_until_the_view_changes(frontend, manual):
    manual.dispatcher.begin_drain()
    sent = await frontend.admit()
    assert (sent, manual.catalog.count) == ([], 0)
    frontend.drain.redirect_deferred_calls()
    assert sent == [frames.Redirect(1)]
