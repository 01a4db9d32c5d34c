"""Calls a team's factory, and records what it opens so that it can be closed with the team.

AgentChat's agents don't stop their workbenches and code executors, and nothing in a finished team
tells those that the factory constructed from those that conversations share. So importing this
module patches both base classes to report their construction during a factory's call.
"""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from autogen_core.code_executor import CodeExecutor
from autogen_core.tools import Workbench

_CLOSE_TIMEOUT = 10.0

log = logging.getLogger("farro.conversations")

_constructed_components: ContextVar[list[Workbench | CodeExecutor]] = ContextVar("farro.components")


class FactoryScope:
    """What one call of a factory has opened."""

    def __init__(self) -> None:
        self._components: list[Workbench | CodeExecutor] = []
        self._generator_stack = AsyncExitStack()

    async def call_factory(
        self, factory: Callable[..., Any], key: str, resources: Mapping[str, Any]
    ) -> Any:
        """Returns what `factory` returns or yields. Call `close` later, even if this raises."""
        token = _constructed_components.set(self._components)
        try:
            result = factory(key, **resources)
            if inspect.isasyncgen(result):
                manager = asynccontextmanager(lambda: result)()
                return await self._generator_stack.enter_async_context(manager)
            if inspect.isgenerator(result):
                return self._generator_stack.enter_context(contextmanager(lambda: result)())
            return await result if inspect.isawaitable(result) else result
        finally:
            _constructed_components.reset(token)

    async def close(self) -> None:
        await close_safely(self._generator_stack.aclose, "the code after the factory's yield")
        while self._components:
            component = self._components.pop()
            await close_safely(partial(_stop_component, component), type(component).__name__)


async def close_safely(close: Callable[[], Awaitable[object]], label: str) -> None:
    """Logs a failure or a timeout of `close`, so that the remaining objects are closed too."""
    try:
        async with asyncio.timeout(_CLOSE_TIMEOUT):
            await close()
    except Exception:
        log.exception("closing a team: %s failed, or took over %g s", label, _CLOSE_TIMEOUT)


async def _stop_component(component: Workbench | CodeExecutor) -> None:
    # An McpWorkbench that isn't running has no actor, and its `stop` would raise.
    if getattr(component, "_actor", True) is not None:
        await component.stop()


def _construct_component(cls: type[Any], /, *args: Any, **kwargs: Any) -> Any:
    component = object.__new__(cls)
    if (components := _constructed_components.get(None)) is not None:
        components.append(component)
    return component


for _base_class in (Workbench, CodeExecutor):
    type.__setattr__(_base_class, "__new__", staticmethod(_construct_component))
