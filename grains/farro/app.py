"""The `App`, in which an author registers agent types, resources and middleware."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from farro.agent import Agent
from farro.agent_type import DEFAULT_TURN_LIMIT, AgentType, check_async, select_resources
from farro.context import Context
from farro.errors import DefinitionError
from farro.handlers import format_name_conflict
from farro.sender import OutgoingMiddleware
from farro.system_messages import RESERVED_PREFIX

Proceed = Callable[[Any], Awaitable[Any]]
IncomingMiddleware = Callable[[Any, Context, Proceed], Awaitable[Any]]


class App:
    """The agent types that a silo hosts, with their shared resources and middleware."""

    def __init__(self) -> None:
        self.types: dict[str, AgentType] = {}
        self.incoming_middleware: list[IncomingMiddleware] = []
        self.outgoing_middleware: list[OutgoingMiddleware] = []
        self._message_classes: dict[str, type] = {}
        self._resource_factories: dict[str, Callable[..., Any]] = {}
        self._provided_resources: dict[str, Any] = {}

    def agent[A: type[Agent[Any]]](
        self,
        name: str,
        *,
        topics: Sequence[str] = (),
        topic_prefixes: Sequence[str] = (),
        idle: float | None = None,
        group: str | None = None,
        reentrant: bool = False,
        turn_limit: float = DEFAULT_TURN_LIMIT,
        pinned: bool = False,
        local: bool = False,
        attempts: int | None = None,
    ) -> Callable[[A], A]:
        """Registers an agent class under a type name.

        Args:
            topics: Topic types whose events the type receives.
            topic_prefixes: Prefixes of further topic types whose events the type receives.
            idle: Seconds without a message before deactivation. Defaults to the silo's setting.
            group: Agents with the same key, of types in the same group, are placed on one silo.
            reentrant: Lets an agent's turns interleave at their awaits.
            turn_limit: Seconds that a turn may spend on a stored message.
            pinned: An activation is never evicted or moved while its silo runs.
            local: The type stays out of the ring and the registry; only its own silo can call it.
            attempts: Delivery attempts before a stored message becomes a dead letter. Defaults to
                the silo's setting.
        """
        if not isinstance(name, str):
            raise DefinitionError(
                f'the type name must be a str, not {name!r}; write @app.agent("name")'
            )

        def register(cls: A) -> A:
            self.add(
                AgentType(
                    name,
                    cls,
                    topics=topics,
                    topic_prefixes=topic_prefixes,
                    idle=idle,
                    group=group,
                    reentrant=reentrant,
                    turn_limit=turn_limit,
                    pinned=pinned,
                    local=local,
                    attempts=attempts,
                )
            )
            return cls

        return register

    def add(self, agent_type: AgentType) -> None:
        if agent_type.name.startswith(RESERVED_PREFIX):
            raise DefinitionError(
                f"the type name {agent_type.name!r} is reserved: "
                f"types that start with {RESERVED_PREFIX!r} are Farro's own"
            )
        if existing := self.types.get(agent_type.name):
            raise DefinitionError(
                f"{existing.cls.__name__} is already registered as {existing.name!r}; "
                f"give {agent_type.cls.__name__} another name"
            )
        messages = {
            handler.message_class.__name__: handler.message_class
            for handler in agent_type.handlers.values()
        }
        for name, message in messages.items():
            if (existing_class := self._message_classes.get(name, message)) is not message:
                raise DefinitionError(format_name_conflict(message, existing_class))
        self._message_classes.update(messages)
        self.types[agent_type.name] = agent_type

    def provide(self, name: str, value: object) -> None:
        """Passes `value` to every constructor that has a parameter called `name`."""
        self._resource_factories.pop(name, None)
        self._provided_resources[name] = value

    def resource[F: Callable[..., Any]](self, factory: F) -> F:
        """Registers `factory`, which each silo calls once to create the resource of that name.

        `factory` may be async, and may take earlier resources as parameters. If it yields, the code
        after the yield runs when the silo stops.
        """
        if not callable(factory):
            raise DefinitionError(
                "write a bare @app.resource; the function's name is the resource's"
            )
        self._resource_factories[factory.__name__] = factory
        return factory

    def incoming[In: IncomingMiddleware](self, middleware: In) -> In:
        """Registers ``async def (message, ctx, proceed)`` around every handler."""
        check_async(middleware, "incoming middleware", "message", "ctx", "proceed")
        self.incoming_middleware.append(middleware)
        return middleware

    def outgoing[Out: OutgoingMiddleware](self, middleware: Out) -> Out:
        """Registers ``async def (outgoing, proceed)`` around all that agents send."""
        check_async(middleware, "outgoing middleware", "outgoing", "proceed")
        self.outgoing_middleware.append(middleware)
        return middleware

    @asynccontextmanager
    async def open_resources(self) -> AsyncIterator[dict[str, Any]]:
        resources = dict(self._provided_resources)
        async with AsyncExitStack() as stack:
            for name, factory in self._resource_factories.items():
                arguments = select_resources(factory, f"the resource {name}", resources)
                resources[name] = await _open_resource(factory, arguments, stack)
            yield resources


async def _open_resource(
    factory: Callable[..., Any], arguments: dict[str, Any], stack: AsyncExitStack
) -> Any:
    if inspect.isasyncgenfunction(factory):
        factory = asynccontextmanager(factory)
    elif inspect.isgeneratorfunction(factory):
        factory = contextmanager(factory)
    value, unwrapped = factory(**arguments), inspect.unwrap(factory)
    # No exception is thrown into a factory, so the code after its yield needs no `finally`.
    if inspect.isasyncgenfunction(unwrapped):
        resource = await value.__aenter__()
        stack.push_async_callback(value.__aexit__, None, None, None)
    elif inspect.isgeneratorfunction(unwrapped):
        resource = value.__enter__()
        stack.callback(value.__exit__, None, None, None)
    else:
        resource = await value if inspect.iscoroutine(value) else value
    return resource
