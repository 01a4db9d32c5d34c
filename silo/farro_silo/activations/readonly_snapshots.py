"""Gives a readonly handler a copy of its agent, and checks that the handler left it unchanged.

Decoding a state and checking it both take time in proportion to its size. So the concurrent readers
of one large state share one decoded copy, and those that finish together share one check.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import cached_property
from operator import is_
from time import monotonic
from typing import Any

from farro.agent import Agent
from farro.codec import Codec
from farro.errors import DefinitionError, FarroError
from farro_silo.activations.state_cache import StateCache

MIN_SHARED_STATE_BYTES = 64 * 1024
_MIN_CHECK_DELAY_SECONDS = 0.001
_MISSING = object()


class _SharedSnapshot:
    """One decoded copy of a committed state, and the readers that are using it."""

    def __init__(self, codec: Codec, body: bytes) -> None:
        started_at = monotonic()
        self.state = codec.decode(body)
        self.reader_count = 0
        self.handler_names: set[str] = set()
        self.is_changed = False
        self._codec = codec
        self._body = body
        self._check_delay = max((monotonic() - started_at) / 10, _MIN_CHECK_DELAY_SECONDS)
        self._next_check: asyncio.Event | None = None

    async def wait_for_check(self) -> None:
        """Waits until `is_changed` reflects every change that was made before this call."""
        if self._next_check is None:
            self._next_check = asyncio.Event()
            asyncio.get_running_loop().call_later(
                self._check_delay, self._check_state, self._next_check, context=Context()
            )
        await self._next_check.wait()

    def _check_state(self, checked: asyncio.Event) -> None:
        self._next_check = None
        checked.set()
        was_changed, self.is_changed = self.is_changed, True  # it stays True if the check raises
        self.is_changed = was_changed or _is_state_changed(self._codec, self.state, self._body)


class ReadonlySnapshots:
    """Runs readonly handlers on the last committed state."""

    def __init__(self) -> None:
        self._shared: dict[tuple[StateCache, int], _SharedSnapshot] = {}
        """By the cache and the identity of the encoded state, which the snapshot keeps alive."""

    async def run(
        self,
        agent_copy: Agent[Any],
        cache: StateCache,
        handler_name: str,
        call_handler: Callable[[], Awaitable[Any]],
    ) -> Any:
        """Returns the reply. Raises `DefinitionError` if `agent_copy` or its state has changed."""
        if cache.state_type is None:
            return await _call_and_check_attributes(agent_copy, handler_name, call_handler)
        codec, body = cache.state_type.codec, cache.committed
        if len(body) < MIN_SHARED_STATE_BYTES:
            agent_copy.state = codec.decode(body)
            reply = await _call_and_check_attributes(agent_copy, handler_name, call_handler)
            if _is_state_changed(codec, agent_copy.state, body):
                raise _create_change_error(handler_name, "the state")
            return reply
        key = (cache, id(body))
        snapshot = self._shared.get(key)
        if snapshot is None or snapshot.is_changed:
            snapshot = self._shared[key] = _SharedSnapshot(codec, body)
        snapshot.reader_count += 1
        snapshot.handler_names.add(handler_name)
        try:
            agent_copy.state = snapshot.state
            reply = await _call_and_check_attributes(agent_copy, handler_name, call_handler)
            await snapshot.wait_for_check()
        finally:
            snapshot.reader_count -= 1
            if not snapshot.reader_count and self._shared.get(key) is snapshot:
                del self._shared[key]
        if snapshot.is_changed:
            raise _create_change_error(" or ".join(sorted(snapshot.handler_names)), "the state")
        return reply


def copy_agent(agent: Agent[Any]) -> Agent[Any]:
    """Returns a shallow copy, in a fraction of the time that `copy.copy` takes."""
    agent_copy = type(agent).__new__(type(agent))
    for name, value in _copy_attributes(agent).items():
        object.__setattr__(agent_copy, name, value)
    return agent_copy


async def _call_and_check_attributes(
    agent: Agent[Any], handler_name: str, call_handler: Callable[[], Awaitable[Any]]
) -> Any:
    before = _copy_attributes(agent)
    reply = await call_handler()
    after = _copy_attributes(agent)
    if list(before) == list(after) and all(map(is_, before.values(), after.values(), strict=True)):
        return reply
    for name in before | after:
        if before.get(name, _MISSING) is not after.get(name, _MISSING) and not isinstance(
            getattr(type(agent), name, None), cached_property
        ):
            raise _create_change_error(
                handler_name, "the state" if name == "state" else f"self.{name}"
            )
    return reply


def _copy_attributes(agent: Agent[Any]) -> dict[str, Any]:
    """Returns the attributes in the agent's `__dict__` and in its `__slots__`."""
    attributes: Any = object.__getstate__(agent)
    if isinstance(attributes, tuple):
        return {**(attributes[0] or {}), **attributes[1]}
    return dict(attributes or {})


def _is_state_changed(codec: Codec, state: Any, body: bytes) -> bool:
    try:
        encoded = codec.encode(state)
    except FarroError:
        return True
    # `body` may have fields that the state's class lacks.
    return encoded != body and encoded != codec.encode(codec.decode(body))


def _create_change_error(handler_name: str, target: str) -> DefinitionError:
    return DefinitionError(
        f"{handler_name} is readonly, and changed {target}; "
        f"drop readonly=True, or leave {target} as it is"
    )
