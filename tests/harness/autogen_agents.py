"""Plain AutoGen agents and their messages. This module does not import Farro."""

import asyncio
import os
from dataclasses import dataclass, field

from autogen_core import (
    AgentId,
    BaseAgent,
    DefaultTopicId,
    MessageContext,
    RoutedAgent,
    TopicId,
    message_handler,
    type_subscription,
)
from google.protobuf.wrappers_pb2 import StringValue
from pydantic import BaseModel

SCRIPTED_A = AgentId("scripted", "a")
NEWS_TOPIC = TopicId("news", "a")


@dataclass
class Text:
    text: str


@dataclass
class Add:
    amount: int


@dataclass
class Total:
    value: int
    process_id: int


class Item(BaseModel):
    name: str


class Order(BaseModel):
    items: list[Item]


@dataclass
class Command:
    """Makes a `ScriptedAgent` call its method `_<action>` with `argument`."""

    action: str
    argument: str = ""


@dataclass
class OutOfStock(BaseException):
    """Like AutoGen's own tool errors, this is not an `Exception`."""

    item: str


@dataclass
class Recorder:
    """Records what the agents of one test receive, and holds the event that they block on."""

    messages: list = field(default_factory=list)
    contexts: list = field(default_factory=list)
    closed_agents: list = field(default_factory=list)
    gate: asyncio.Event = field(default_factory=asyncio.Event)

    def get_texts(self, address):
        return [message.text for recipient, message in self.messages if recipient == address]


class ScriptedAgent(RoutedAgent):
    """Echoes messages and runs commands. `host_name` identifies the runtime that created it."""

    def __init__(self, recorder, host_name=""):
        super().__init__("Runs commands")
        self.recorder, self.host_name = recorder, host_name

    @message_handler
    async def echo_message(
        self, message: Text | Order | StringValue, ctx: MessageContext
    ) -> Text | Order | StringValue:
        self.recorder.messages.append((str(self.id), message))
        self.recorder.contexts.append(ctx)
        return message

    @message_handler(strict=False)
    async def run_command(self, message: Command, ctx: MessageContext) -> Text | None:
        return await getattr(self, f"_{message.action}")(message.argument, ctx)

    async def close(self):
        self.recorder.closed_agents.append(str(self.id))

    async def _return_none(self, argument, ctx):
        return None

    async def _get_host_name(self, argument, ctx):
        return Text(self.host_name)

    async def _create_text(self, length, ctx):
        return Text("x" * int(length))

    async def _raise_error(self, kind, ctx):
        errors = {
            "value": ValueError("invalid value"),
            "custom": OutOfStock("tea"),
            "empty": TimeoutError(),
        }
        raise errors[kind]

    async def _wait_at_gate(self, name, ctx):
        self._record_text(f"{name} started")
        token = ctx.cancellation_token
        try:
            await token.link_future(asyncio.ensure_future(self.recorder.gate.wait()))
        except asyncio.CancelledError:
            self._record_text(f"{name} cancelled, by token: {token.is_cancelled()}")
            raise
        self._record_text(f"{name} ended")
        return Text(name)

    async def _relay_text(self, target, ctx):
        return await self.send_message(Text("relayed"), AgentId.from_str(target))

    async def _relay_wait(self, target, ctx):
        return await self.send_message(
            Command("wait_at_gate", "inner"),
            AgentId.from_str(target),
            cancellation_token=ctx.cancellation_token,
        )

    async def _publish_text(self, topic_type, ctx):
        await self.publish_message(Text("announced"), DefaultTopicId(topic_type))
        return Text("done")

    async def _publish_text_later(self, topic_type, ctx):
        async def publish_after_gate():
            await self.recorder.gate.wait()
            await self._publish_text(topic_type, ctx)

        self.task = asyncio.create_task(publish_after_gate())

    def _record_text(self, text):
        self.recorder.messages.append((str(self.id), Text(text)))


class EchoAgent(BaseAgent):
    """Replies with the message that it receives, whatever its class."""

    async def on_message_impl(self, message, ctx):
        return message


class VolatileCounter(RoutedAgent):
    """A counter that saves no state. A negative amount is added, and then raises."""

    def __init__(self):
        super().__init__("Sums amounts")
        self.total = 0

    @message_handler
    async def add_amount(self, message: Add, ctx: MessageContext) -> Total:
        self.total += message.amount
        if message.amount < 0:
            raise ValueError("the amount is negative")
        return Total(self.total, os.getpid())


class DurableCounter(VolatileCounter):
    async def save_state(self):
        return {"total": self.total}

    async def load_state(self, state):
        self.total = state["total"]


@type_subscription("countdown")
class Countdown(RoutedAgent):
    """Publishes each amount less 1, so that two such agents count down to 0 together."""

    def __init__(self, recorder):
        super().__init__("Counts down")
        self.recorder = recorder

    @message_handler
    async def count_down(self, message: Add, ctx: MessageContext) -> None:
        self.recorder.messages.append((str(self.id), message))
        if message.amount > 0:
            await self.publish_message(Add(message.amount - 1), DefaultTopicId("countdown"))
