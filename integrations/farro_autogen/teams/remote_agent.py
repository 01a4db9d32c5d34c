"""A team participant that runs as a separate agent in the cluster."""

import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, cast

from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.base import Response, TaskResult
from autogen_agentchat.messages import (
    BaseChatMessage,
    HandoffMessage,
    ModelClientStreamingChunkEvent,
    TextMessage,
)
from autogen_core import CancellationToken

from farro import NoHandler, this_agent
from farro.conversation import Message, Started, StartRun, YourTurn
from farro.sender import Sender
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.event_conversion import MessageDecoder, convert_task, serialize_message
from farro_autogen.teams.remote_team import RemoteTeam, RetractionEvent
from farro_autogen.teams.speaker_context import current_speaker_context
from farro_client.protocol.idempotency import compute_digest

_CALL_TIMEOUT = 3600.0


class RemoteAgent(BaseChatAgent):
    """A proxy for a hosted agent or team, or for a native agent that handles `YourTurn`.

    Args:
        agent: ``type/key`` for an agent that conversations share, or only a type, which gives
            each conversation a private agent.
        client: The `Client` that makes the calls, which only a team that is not hosted needs.
    """

    def __init__(
        self,
        name: str,
        agent: str,
        description: str = "An agent.",
        *,
        client: Sender = this_agent,
        custom_message_types: Sequence[type[ChatItem]] | None = None,
    ) -> None:
        super().__init__(name, description)
        self._address_or_type = agent
        self._client = client
        self._custom_message_types = custom_message_types
        self._reset_count = 0
        self._fallback_conversation_id = secrets.token_hex(8)
        """Identifies the conversation if this participant's team is not hosted."""
        self._is_native = False

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        custom_types = (
            message_type
            for message_type in self._custom_message_types or ()
            if issubclass(message_type, BaseChatMessage)
        )
        return (TextMessage, HandoffMessage, *custom_types)

    async def on_messages(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> Response:
        items = [
            item
            async for item in RemoteAgent.on_messages_stream(self, messages, cancellation_token)
        ]
        assert isinstance(items[-1], Response)
        return items[-1]

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncGenerator[ChatItem | Response]:
        context = current_speaker_context.get(None)
        task = convert_task(list(messages)) or None
        conversation_id = context.conversation_id if context else self._fallback_conversation_id
        idempotency_key = compute_digest(context.step_id if context else secrets.token_hex(8))
        address = self._resolve_address(conversation_id)
        started = await self._start_run(address, StartRun(task), idempotency_key)
        if started is None:
            conversation_address = conversation_id.rpartition(" ")[0] or conversation_id
            request = YourTurn(conversation_address, task or [])
            reply = await self._client.call(
                address,
                request,
                idempotency_key=idempotency_key,
                timeout=_CALL_TIMEOUT,
                replay=False,
            )
            yield Response(chat_message=self._replace_source(self._decode_reply(reply)))
            return
        input_ids = {message.id for message in messages}
        team = RemoteTeam(self._client, address, custom_message_types=self._custom_message_types)
        # The same idempotency key gives the same run. If that run's failure is what failed an
        # earlier attempt at this turn, the run is resumed.
        event_count = (await team.status()).events if context and context.may_be_retry else 0
        while failure_number := await _find_failure_event(team, started, event_count):
            resume_request = StartRun(task, resumes=started.run)
            resume_key = f"{idempotency_key} {failure_number}"
            started = await self._start_run(address, resume_request, resume_key) or started
        async with aclosing(team.stream_run(started)) as stream:
            async for item in stream:
                if isinstance(item, ModelClientStreamingChunkEvent):
                    yield self._replace_source(item)
                elif isinstance(item, RetractionEvent) and context is not None:
                    context.retract_tokens(self.name)
                elif isinstance(item, TaskResult):
                    outputs = [message for message in item.messages if message.id not in input_ids]
        if not outputs or not isinstance(chat_message := outputs.pop(), BaseChatMessage):
            raise RuntimeError(f"{address} ended the run {started.run} without a chat message")
        inner_messages = [self._replace_source(message) for message in outputs]
        for message in inner_messages:
            yield message
        yield Response(
            chat_message=self._replace_source(chat_message), inner_messages=inner_messages
        )

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        """Switches to a new private agent. A shared agent is not reset."""
        self._reset_count += 1

    async def save_state(self) -> Mapping[str, Any]:
        return {"resets": self._reset_count}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._reset_count = state.get("resets", 0)

    def _resolve_address(self, conversation_id: str) -> str:
        if "/" in self._address_or_type:
            return self._address_or_type
        private_key = compute_digest(conversation_id, self.name, str(self._reset_count))
        return f"{self._address_or_type}/{private_key}"

    async def _start_run(
        self, address: str, request: StartRun, idempotency_key: str
    ) -> Started | None:
        """Returns None if `address` is a native agent, which has no handler for `StartRun`."""
        try:
            if not self._is_native:
                return await self._client.call(
                    address,
                    request,
                    idempotency_key=idempotency_key,
                    timeout=_CALL_TIMEOUT,
                    replay=False,
                )
        except NoHandler:
            self._is_native = True
        return None

    def _decode_reply(self, reply: Message) -> BaseChatMessage:
        item = MessageDecoder(self._custom_message_types).decode_message(serialize_message(reply))
        if not isinstance(item, BaseChatMessage):
            raise RuntimeError(
                f"{self._address_or_type} replied to YourTurn with the event "
                f"{type(item).__name__}; the reply must be a chat message"
            )
        return item

    def _replace_source[T: ChatItem](self, item: T) -> T:
        """Returns a copy of `item` whose source is this participant."""
        return cast(T, item.model_copy(update={"source": self.name}))


async def _find_failure_event(team: RemoteTeam, started: Started, until: int) -> int | None:
    """Returns the number of the `failure` event of `started.run`, if it is at most `until`."""
    if started.after < until:
        async with aclosing(team.events(started.after)) as events:
            async for event in events:
                if event.run == started.run and event.kind in ("end", "failure"):
                    return event.number if event.kind == "failure" else None
                if event.number >= until:
                    break
    return None
