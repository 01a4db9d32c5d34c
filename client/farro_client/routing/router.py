"""Routes each call to the silo that owns its target, in order, across handoffs and crashes.

A call is sent at once unless its target is *blocked*. A target is blocked while an earlier call to
it is unsent, or is at a silo that may still redirect it. Whenever the view or a connection changes,
`Router._reroute_calls` recomputes the blocked targets and sends the other unsent calls, in order.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import Context
from time import monotonic
from typing import Any, Protocol

import msgspec

from farro.errors import FarroError, InvalidMessage, Unavailable
from farro.ids import get_address_type
from farro.limits import DEFAULT_TIMEOUT, MAX_TIMEOUT
from farro.messages import encode_message
from farro.system_messages import (
    PRODUCER_TYPE,
    REGISTRY,
    RESERVED_PREFIX,
    SILO_CONTROL_TYPE,
    ListTypes,
    create_unknown_type_error,
)
from farro_client.protocol import frames
from farro_client.protocol.frames import STREAM, Envelope, Frame, FromSilo, Reply, Request
from farro_client.protocol.ids import create_unique_id
from farro_client.routing.cluster_clock import ClusterClock, read_clock
from farro_client.routing.pending_calls import ChunkBuffer, PendingCall, PendingCalls
from farro_client.routing.silo_connection import SiloConnection
from farro_client.transport.connection import COMPRESSION_THRESHOLD_BYTES
from farro_client.transport.connection_factory import ConnectionFactory
from farro_placement import View

_MAX_CACHED_ROUTES = 16_384


class RouterObserver(Protocol):
    """Receives a router's view changes, its connection events, and the frames that no call owns."""

    def on_view_changed(self, view: View, /) -> None: ...

    def on_connection_opened(self, silo: SiloConnection, /) -> None: ...

    def on_connection_failed(self, silo: SiloConnection, error: Exception | None, /) -> None:
        """`error` is why an attempt to connect failed, or None if an open connection closed."""

    def on_frame_received(self, silo: SiloConnection, frame: FromSilo, /) -> None: ...


class Router:
    """Keeps a connection to each silo in its view, and sends each call to its target's owner."""

    def __init__(self, connection_factory: ConnectionFactory) -> None:
        self.id = create_unique_id()
        self.producer_address = f"{PRODUCER_TYPE}/{self.id}"
        """The one agent that stores all of this router's tells and events, to keep their order."""
        self.view = View()
        self.silos: dict[str, SiloConnection] = {}
        """The members of `view`, by incarnation."""
        self.observers: list[RouterObserver] = []
        self.local_types: dict[str, str] = {}
        """Maps each type outside the ring to the incarnation in this process that hosts it."""
        self.address_overrides: dict[str, str] = {}
        """Maps an advertised address to the address that reaches it, such as a tunnel's."""
        self.clock = ClusterClock()
        self.loop = asyncio.get_running_loop()
        self._connection_factory = connection_factory
        self._pending = PendingCalls(self._describe_routing_failure, self._schedule_reroute)
        # `start_call` and `on_frames_received` run for every call, so they use these directly.
        self._calls = self._pending.by_sequence
        self._deadline_timer = self._pending.deadline_timer
        self._create_future = self.loop.create_future
        self._last_sequence = 0
        self._last_sequences: dict[str, int] = {}
        """By target, its last call. The number is negated if an earlier call was outstanding then.

        After such a call, a target has no outstanding call once all calls up to it have ended.
        """
        self._evicted_sequence = 0
        """Stands for each entry that `_last_sequences` has dropped."""
        self._blocked_targets: set[str] = set()
        self._route_cache: dict[str, SiloConnection] = {}
        self._checked_types: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._routing_changed = asyncio.Event()
        self._last_connection_error = "no silo can be reached"
        self._is_reroute_scheduled = False
        self._is_closed = False

    @property
    def is_connected(self) -> bool:
        """Whether a connection to at least one silo is open."""
        return any(silo.connection for silo in self.silos.values())

    def start_call(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        envelope: Envelope | None = None,
    ) -> PendingCall:
        """Sends the message `name` to `target`, or queues it if `target` is blocked.

        A caller that stops waiting for the returned call must pass it to `cancel_call`.
        """
        if timeout is None:
            timeout = DEFAULT_TIMEOUT
        elif not 0 < timeout <= MAX_TIMEOUT:
            raise InvalidMessage(
                f"timeout= must be over 0 and at most {MAX_TIMEOUT:,.0f} seconds, not {timeout}"
            )
        silo = self._route_cache.get(target) or self._resolve_route(target)
        size = len(body)
        if size > COMPRESSION_THRESHOLD_BYTES and silo is not None and silo.connection is not None:
            body = silo.connection.compress_body(body)
        self._last_sequence = sequence = self._last_sequence + 1
        expires_at = int(read_clock() + self.clock.offset + timeout)
        previous = self._last_sequences.get(target, self._evicted_sequence)
        if previous > 0:
            is_only_call = previous not in self._calls
        else:
            is_only_call = -previous < next(iter(self._calls), sequence)
        self._last_sequences[target] = sequence if is_only_call else -sequence
        request = Request(
            sequence, target, name, body, timeout, expires_at, flags, envelope, is_only_call
        )
        deadline = monotonic() + timeout
        call = self._calls[sequence] = PendingCall(request, deadline, self._create_future(), silo)
        if flags & STREAM:
            call.stream = ChunkBuffer(call.future)
        if deadline < self._deadline_timer.next_deadline:
            self._deadline_timer.schedule(deadline)
        if silo is not None:
            silo.connection.send(request, size)  # type: ignore[union-attr]
        elif self._is_closed:
            del self._calls[sequence]
            raise Unavailable("the client is closed")
        return call

    async def wait_for_reply(self, call: PendingCall) -> bytes:
        """Returns the body of the reply to `call`. Cancelling the wait cancels `call`."""
        try:
            return await call.future
        except asyncio.CancelledError:
            self.cancel_call(call)
            raise

    def receive_chunks(self, call: PendingCall) -> AsyncGenerator[bytes]:
        """Yields the chunks of a streaming `call`. Closing the generator cancels `call`."""
        return self._pending.receive_chunks(call)

    def cancel_call(self, call: PendingCall) -> None:
        """Discards `call`, and asks the silo that has its request to cancel the turn."""
        self._pending.cancel_call(call)

    def send_frame(self, incarnation: str | None, frame: Frame) -> None:
        """Sends `frame` to the silo `incarnation`, or drops it if that silo isn't connected."""
        silo = self.silos.get(incarnation or "")
        if silo is not None and silo.connection is not None:
            silo.connection.send(frame)

    def apply_view(self, view: View, *, from_any_cluster: bool = False) -> None:
        """Routes by `view` if it is newer, or if it is another cluster's and `from_any_cluster`."""
        if view.cluster == self.view.cluster:
            is_accepted = view.version > self.view.version
        else:
            is_accepted = from_any_cluster
        if self._is_closed or not is_accepted:
            return
        self.view = view
        self._checked_types.clear()
        for incarnation in self.silos.keys() - view.by_incarnation.keys():
            departed_silo = self.silos.pop(incarnation)
            self._track_task(departed_silo.stop())
            self._requeue_calls(departed_silo)
        for member in view.members:
            if silo := self.silos.get(member.incarnation):
                silo.member = member
                self.send_frame(member.incarnation, frames.ViewSync(view.version))
            else:
                address = self.address_overrides.get(member.address, member.address)
                self.silos[member.incarnation] = SiloConnection(
                    member, address, self._connection_factory, self
                )
        for observer in self.observers:
            observer.on_view_changed(view)
        self._reroute_calls()

    def apply_handshake(self, handshake: frames.Handshake) -> None:
        """Takes the cluster's time and view from `handshake`, unless it is another cluster's."""
        if handshake.view.cluster == self.view.cluster:
            self.clock.set_time(handshake.clock)
        self.apply_view(handshake.view)

    def add_local_type(self, agent_type: str, incarnation: str) -> None:
        self.local_types[agent_type] = incarnation
        if self._blocked_targets or self._route_cache:
            self._reroute_calls()

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `coroutine` in a background task, which is cancelled when the router closes."""
        self._track_task(task := asyncio.create_task(coroutine, context=Context()))
        return task

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`, which is checked whenever the view or a connection changes."""
        while not condition():
            self._routing_changed.clear()
            await self._routing_changed.wait()

    async def close(self) -> None:
        self._is_closed = True
        self._pending.close()
        self._route_cache.clear()
        for task in self._tasks:
            task.cancel()
        connection_tasks = [silo.stop() for silo in self.silos.values()]
        self.silos.clear()
        await asyncio.gather(*connection_tasks, *self._tasks, return_exceptions=True)
        await self._connection_factory.close()

    # Events from each SiloConnection.

    def on_connection_opened(self, silo: SiloConnection) -> None:
        self.send_frame(silo.member.incarnation, frames.ViewSync(self.view.version))
        for observer in self.observers:
            observer.on_connection_opened(silo)
        self._reroute_calls()

    def on_connection_closed(self, silo: SiloConnection) -> None:
        self._requeue_calls(silo)
        self._reroute_calls()
        for observer in self.observers:
            observer.on_connection_failed(silo, None)

    def on_connect_failed(self, silo: SiloConnection, error: Exception) -> None:
        self._last_connection_error = str(error)
        for observer in self.observers:
            observer.on_connection_failed(silo, error)

    def on_frames_received(self, silo: SiloConnection, batch: list[FromSilo]) -> None:
        calls = self._calls
        for frame in batch:
            if type(frame) is Reply:
                call = calls.pop(frame.sequence, None)
                if call is not None and not call.future.done():
                    call.future.set_result(frame.body)
            else:
                self._dispatch_frame(silo, frame)

    def _dispatch_frame(self, silo: SiloConnection, frame: FromSilo) -> None:
        match frame:
            case frames.CommittedReply() | frames.NotReadonly() | frames.ErrorReply():
                self._pending.complete_call(frame)
            case frames.Chunk():
                if (call := self._calls.get(frame.sequence)) and call.stream and call.silo is silo:
                    call.stream.add_chunk(frame.body)
            case frames.Redirect():
                if (call := self._calls.get(frame.sequence)) and call.silo is silo:
                    self._handle_redirect(call, self.silos.get(frame.holder or ""))
            case frames.NewView():
                self.apply_view(frame.view)
            case frames.ClockSync():
                self.clock.set_time(frame.clock)
            case frames.ViewSyncAck():
                silo.synced_version = frame.version
                self._schedule_reroute()
            case _:
                for observer in self.observers:
                    observer.on_frame_received(silo, frame)

    # Routing.

    def _resolve_route(self, target: str) -> SiloConnection | None:
        """Returns the silo to send calls to `target` to now, or else blocks `target`."""
        if len(self._last_sequences) >= _MAX_CACHED_ROUTES:
            self._last_sequences.clear()
            self._evicted_sequence = -self._last_sequence
        if target in self._blocked_targets:
            return None
        owner = self.view.get_owner(target)
        if self.local_types:
            owner = self.local_types.get(get_address_type(target), owner)
        if owner is None:
            self._check_unhosted_type(get_address_type(target))
        elif (silo := self.silos.get(owner)) is not None and silo.connection is not None:
            if len(self._route_cache) >= _MAX_CACHED_ROUTES:
                self._route_cache.clear()
            self._route_cache[target] = silo
            return silo
        self._blocked_targets.add(target)
        return None

    def _reroute_calls(self) -> None:
        self._is_reroute_scheduled = False
        self._routing_changed.set()
        self._route_cache.clear()
        version = self.view.version
        self._blocked_targets = {
            call.request.target
            for call in self._calls.values()
            if call.silo is not None and call.silo.synced_version != version
        }
        for call in self._calls.values():
            if call.silo is None and (silo := self._resolve_route(call.request.target)):
                self._resend_call(call, silo, direct_flag=0)

    def _schedule_reroute(self) -> None:
        if not self._is_reroute_scheduled:
            self._is_reroute_scheduled = True
            self.loop.call_soon(self._reroute_calls, context=Context())

    def _resend_call(self, call: PendingCall, silo: SiloConnection, direct_flag: int) -> None:
        assert silo.connection is not None
        call.silo = silo
        call.request = msgspec.structs.replace(
            call.request,
            timeout=call.deadline - monotonic(),
            flags=call.request.flags & ~frames.DIRECT | direct_flag,
        )
        silo.connection.send(call.request, len(call.request.body))

    def _handle_redirect(self, call: PendingCall, holder: SiloConnection | None) -> None:
        """Resends `call` to `holder`, which still has the target's activation, or requeues it."""
        target = call.request.target
        if holder and holder.connection is not None and target not in self._blocked_targets:
            self._resend_call(call, holder, direct_flag=frames.DIRECT)
            return
        if holder or call.request.flags & frames.DIRECT:
            self._resync_silos()
        call.silo = None
        self._blocked_targets.add(target)
        self._route_cache.pop(target, None)
        self._schedule_reroute()

    def _requeue_calls(self, silo: SiloConnection) -> None:
        if any(call.request.flags & frames.DIRECT for call in self._pending.requeue_calls(silo)):
            self._resync_silos()

    def _resync_silos(self) -> None:
        """Blocks each target until the calls already sent to it are admitted or redirected."""
        for silo in self.silos.values():
            if silo.connection is not None and silo.synced_version == self.view.version:
                silo.synced_version = None
                silo.connection.send(frames.ViewSync(self.view.version))

    def _describe_routing_failure(self, target: str) -> str:
        if self.view.get_owner(target) is None and self.is_connected:
            return f"no silo hosts the type {get_address_type(target)}"
        return self._last_connection_error

    def _track_task(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Targets that have no owner.

    def _check_unhosted_type(self, agent_type: str) -> None:
        """Lets calls wait for a host of `agent_type` only if the registry knows that type."""
        if agent_type == SILO_CONTROL_TYPE:
            error = Unavailable("the addressed silo has left the cluster")
            self.loop.call_soon(self._fail_unowned_calls, agent_type, error)
        elif agent_type not in self._checked_types and not self._is_closed:
            self._checked_types.add(agent_type)
            if not agent_type.startswith(RESERVED_PREFIX):
                self.spawn_task(self._fail_calls_if_unregistered(agent_type))

    async def _fail_calls_if_unregistered(self, agent_type: str) -> None:
        message_type, body = encode_message(ListTypes())
        assert message_type.reply_codec is not None
        try:
            call = self.start_call(REGISTRY, message_type.name, body, flags=0, timeout=None)
            reply = await self.wait_for_reply(call)
        except FarroError:
            self._checked_types.discard(agent_type)
            return
        registered_types = [record.name for record in message_type.reply_codec.decode(reply)]
        if agent_type not in registered_types:
            self._checked_types.discard(agent_type)
            error = create_unknown_type_error(agent_type, [*registered_types, *self.local_types])
            self._fail_unowned_calls(agent_type, error)

    def _fail_unowned_calls(self, agent_type: str, error: FarroError) -> None:
        def is_unowned(target: str) -> bool:
            return get_address_type(target) == agent_type and not self.view.get_owner(target)

        self._pending.fail_unsent_calls(is_unowned, error)
        self._reroute_calls()
