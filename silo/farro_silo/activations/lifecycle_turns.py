"""The handlers that every agent has: its `on_deactivate` hook, and deletion on request."""

import logging
import time
from collections.abc import Awaitable
from typing import Any

from farro.agent import Agent
from farro.codec import PLAIN_CODEC
from farro.errors import AgentError, FarroError
from farro.handlers import Handler
from farro.limits import IDEMPOTENCY_SECONDS
from farro.messages import RawMessage
from farro_client.protocol.ids import create_unique_id
from farro_silo.activations.activation import SKIP_HANDLER, Activation, Turn, TurnIO
from farro_silo.activations.states import DELETED
from farro_silo.activations.step_log import Scope

DEACTIVATION_TIMEOUT_SECONDS = 30.0

log = logging.getLogger("farro.turns")


def on_deactivate(agent: Agent[Any], message: None) -> Awaitable[None]:
    return agent.on_deactivate()


async def delete(agent: Agent[Any], message: RawMessage) -> None:
    await agent.delete()


DEACTIVATION_HANDLER = Handler(on_deactivate, type(None), PLAIN_CODEC, PLAIN_CODEC)
DELETE_HANDLER = Handler(delete, RawMessage, PLAIN_CODEC, PLAIN_CODEC, is_catch_all=True)
"""For a call, the runner uses `delete_stored_agent` instead, and never activates the agent."""


class DeactivationTurn(Turn, kw_only=True):
    """The last turn of an activation, which runs its `on_deactivate`."""

    id: str

    @classmethod
    def create(cls, activation: Activation) -> DeactivationTurn:
        now = time.monotonic()
        return cls(
            id=create_unique_id(),
            activation=activation,
            handler=DEACTIVATION_HANDLER,
            deadline=now + DEACTIVATION_TIMEOUT_SECONDS,
            arrived_at=now,
            needs_prepare=True,
            discards_state=activation.lifecycle is DELETED,
        )

    @property
    def message_id(self) -> str:
        return self.id

    def get_scope(self) -> Scope:
        now = self.activation.type_context.get_time()
        return Scope(self.id, int(now + DEACTIVATION_TIMEOUT_SECONDS))

    def may_have_run(self) -> bool:
        return self.is_reexecution

    def may_have_crashed(self, last_crash_at: float) -> bool:
        """No record shows which hooks were running, so each is a suspect while markers last."""
        return self.activation.type_context.get_time() < last_crash_at + IDEMPOTENCY_SECONDS

    async def prepare(self, io: TurnIO) -> bytes | None:
        return SKIP_HANDLER if self.activation.agent is None else None

    def decode_message(self) -> None:
        return None

    def send_error(self, error: FarroError) -> None:
        trace = error.traceback if isinstance(error, AgentError) else ""
        log.error("on_deactivate of %s failed: %s\n%s", self.activation.address, error, trace)


async def delete_stored_agent(turn: Turn, io: TurnIO) -> bytes:
    """Deletes the turn's agent without loading its state, which may be unreadable.

    Returns the reply, which says whether anything was stored.
    """
    address, cache = turn.activation.address, turn.activation.state_cache
    await io.flush_writes(turn)
    existed = await io.store.agents.exists(address)
    if cache.submitted is None:
        cache.set_version((await io.store.get_versions([address])).get(address, 0))
    turn.bind(turn.activation.agent)
    turn.request_deletion()
    return PLAIN_CODEC.encode(existed)
