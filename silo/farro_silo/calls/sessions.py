"""Reads frames from a silo's connections, and passes each to the component that handles it.

A connection's requests are admitted only while its router has this silo's view. The others are
redirected, so that a router can restore the order of an agent's calls after a handoff.

A router's new connection ends its old one, so a first attempt never arrives after its retry.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from farro_client.protocol import frames
from farro_client.protocol.frames import BATCH_FRAMES, Request, ToSilo
from farro_client.transport.connection import ConnectionClosed
from farro_placement import Version, View
from farro_silo.calls.admission import Admission
from farro_silo.calls.caller import Caller
from farro_silo.calls.deadlock_detector import DeadlockDetector
from farro_silo.cluster.handoff_announcer import HandoffAnnouncer
from farro_silo.cluster.ownership import OwnershipTracker
from farro_silo.delivery.inbox_reader import InboxReader
from farro_silo.delivery.topic_listeners import TopicListeners
from farro_silo.store.clock import StoreClock

_VIEW_TIMEOUT_SECONDS = 5.0
_CLOCK_SYNC_INTERVAL_SECONDS = 30.0


@dataclass(eq=False, slots=True)
class _Session:
    """The state of one connection."""

    caller: Caller
    has_current_view: bool = False
    is_ended: bool = False


class Sessions:
    """Serves the connections of clients and of silos, this silo's own included."""

    def __init__(
        self,
        admission: Admission,
        ownership: OwnershipTracker,
        announcer: HandoffAnnouncer,
        inbox_reader: InboxReader,
        topic_listeners: TopicListeners,
        deadlock_detector: DeadlockDetector,
        clock: StoreClock,
    ) -> None:
        self._clock = clock
        self._admission = admission
        self._ownership = ownership
        self._announcer = announcer
        self._inbox_reader = inbox_reader
        self._topic_listeners = topic_listeners
        self._deadlock_detector = deadlock_detector
        self._sessions: dict[str, _Session] = {}
        self._view_changed = asyncio.Event()
        self._is_closed = False

    async def serve(self, caller: Caller) -> None:
        """Returns when the connection has closed or been replaced, or the silo stops reading."""
        if self._is_closed:
            return
        session, previous = _Session(caller), self._sessions.get(caller.id)
        self._sessions[caller.id] = session
        connection, view = caller.connection, self._ownership.view
        connection.send(frames.Handshake(self._ownership.incarnation, self._clock.get_time(), view))
        if caller.is_silo:
            self._announcer.add_connection(connection, view.version)
        if previous is not None:
            previous.is_ended = True
            previous.caller.connection.abort()
        try:
            with suppress(ConnectionClosed):
                await self._read_frames(session)
        finally:
            caller.disconnected.set_result(None)
            self._announcer.remove_connection(connection)
            self._topic_listeners.remove_connection(connection)
            if self._sessions.get(caller.id) is session:
                del self._sessions[caller.id]

    async def send_time_periodically(self) -> None:
        """Corrects each router's clock, which may drift for as long as its connection lasts."""
        while True:
            await asyncio.sleep(_CLOCK_SYNC_INTERVAL_SECONDS)
            frame = frames.ClockSync(self._clock.get_time())
            for session in self._sessions.values():
                session.caller.connection.send(frame)

    def announce_view(self, view: View) -> None:
        for session in self._sessions.values():
            session.has_current_view = False
            session.caller.connection.send(frames.NewView(view))
        self._view_changed.set()
        self._view_changed.clear()

    def stop_reading(self) -> None:
        self._is_closed = True
        for session in self._sessions.values():
            session.is_ended = True
        self._view_changed.set()

    async def close(self) -> None:
        self.stop_reading()
        await asyncio.gather(
            *(session.caller.connection.close() for session in self._sessions.values())
        )

    async def _read_frames(self, session: _Session) -> None:
        caller, connection, admit = session.caller, session.caller.connection, self._admission.admit
        while True:
            batch = await connection.receive()
            now = monotonic()
            for frame in batch:
                if session.is_ended:
                    return
                if type(frame) is not Request:
                    await self._handle_control_frame(session, frame)
                elif session.has_current_view:
                    admit(frame, caller, now)
                else:
                    caller.send_redirect(frame.sequence)
            if connection.unsent_bytes:
                await connection.drain()
            if len(batch) >= BATCH_FRAMES:
                await asyncio.sleep(0)  # these are answered while the sender prepares the next

    async def _handle_control_frame(self, session: _Session, frame: ToSilo) -> None:
        caller = session.caller
        match frame:
            case frames.ViewSync():
                await self._wait_for_view(frame.version, session)
                session.has_current_view = frame.version == self._ownership.view.version
                if session.has_current_view:
                    caller.connection.send(frames.ViewSyncAck(frame.version))
            case frames.Cancel():
                self._admission.cancel_call(frame.target, (caller.id, frame.sequence))
            case frames.Credit():
                turn = self._admission.find_turn(frame.target, (caller.id, frame.sequence))
                if turn is not None and turn.window is not None:
                    turn.window.record_credit(frame.chunk_count, frame.byte_count)
            case frames.Listen():
                self._topic_listeners.update_listener(caller.connection, frame)
            case frames.InboxNotification() if caller.is_silo:
                self._inbox_reader.notify(frame.targets, frame.hop_count)
            case frames.Probe() if caller.is_silo:
                self._deadlock_detector.on_probe(frame, caller.id)

    async def _wait_for_view(self, version: Version, session: _Session) -> None:
        try:
            async with asyncio.timeout(_VIEW_TIMEOUT_SECONDS):
                while self._ownership.view.version < version and not session.is_ended:
                    await self._view_changed.wait()
        except TimeoutError:
            raise ConnectionClosed(
                f"this silo did not get view {version} within {_VIEW_TIMEOUT_SECONDS:g} s"
            ) from None
