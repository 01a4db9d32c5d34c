"""The synchronous client, for scripts and notebooks, which runs a Client on its own thread."""

import os
import ssl
from collections.abc import (
    Callable,
    Coroutine,
    Generator,
    Iterator,
    Sequence,
)
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, Self, overload

from farro.codec.generics import UNDECLARED
from farro.errors import Unavailable
from farro.ids import AgentId, TopicId
from farro.messages import Ask, RawMessage, Run, Stream
from farro.runs import BusyPolicy
from farro_client.blocking_run_handle import BlockingRunHandle
from farro_client.client import Client
from farro_client.loop_thread import LoopThread
from farro_client.topic_listener import Event, Listener
from farro_placement import View


def _wrap_blocking[**P, R](
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[BlockingClient, P], R]:
    @wraps(method)
    def call_and_wait(self: BlockingClient, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._thread.run(lambda: method(self._client, *args, **kwargs))

    return call_and_wait


class BlockingListener[R]:
    """A blocking iterator of a topic's events, which starts listening when it is constructed."""

    def __init__(self, thread: LoopThread, listener: Listener[R]) -> None:
        self._thread = thread
        self._listener = listener
        thread.run(listener.__aenter__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Event[R]]:
        return self

    def __next__(self) -> Event[R]:
        event = self._thread.run(lambda: anext(self._listener, None))
        if event is None:
            raise StopIteration
        return event

    def close(self) -> None:
        with suppress(Unavailable):  # closing the client has already closed the listener
            self._thread.run(self._listener.__aexit__)


class BlockingClient:
    """`Client` without ``await``. The constructor connects, and threads may share the instance."""

    def __init__(
        self,
        *seeds: str | Sequence[str],
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | ssl.SSLContext | None = None,
        network_is_encrypted: bool = False,
    ) -> None:
        self._client = Client(
            *seeds, token=token, tls_ca=tls_ca, network_is_encrypted=network_is_encrypted
        )
        self._thread = LoopThread()
        try:
            self._thread.run(self._client.connect)
        except BaseException:
            self.close()
            raise

    tell = _wrap_blocking(Client.tell)
    publish = _wrap_blocking(Client.publish)
    list_runs = _wrap_blocking(Client.list_runs)
    subscribe = _wrap_blocking(Client.subscribe)
    unsubscribe = _wrap_blocking(Client.unsubscribe)
    agent_types = _wrap_blocking(Client.agent_types)
    subscriptions = _wrap_blocking(Client.subscriptions)
    forget = _wrap_blocking(Client.forget)
    agents = _wrap_blocking(Client.agents)
    inspect = _wrap_blocking(Client.inspect)
    delete = _wrap_blocking(Client.delete)
    list_waiting_messages = _wrap_blocking(Client.list_waiting_messages)
    remove_waiting_message = _wrap_blocking(Client.remove_waiting_message)
    backlog = _wrap_blocking(Client.backlog)
    dead_letters = _wrap_blocking(Client.dead_letters)
    replay_dead_letters = _wrap_blocking(Client.replay_dead_letters)
    purge_dead_letters = _wrap_blocking(Client.purge_dead_letters)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._thread.stop(self._client.close)

    @property
    def view(self) -> View:
        return self._client.view

    @overload
    def call[R](
        self,
        target: AgentId | str,
        message: Ask[R],
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> R: ...
    @overload
    def call[R](
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: type[R],
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> R: ...
    @overload
    def call(
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: Any = ...,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> Any: ...
    def call(
        self, target: AgentId | str, message: object, *, reply: Any = UNDECLARED, **options: Any
    ) -> Any:
        return self._thread.run(lambda: self._client.call(target, message, reply=reply, **options))

    @overload
    def stream[R](
        self,
        target: AgentId | str,
        message: Stream[R],
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> Generator[R]: ...
    @overload
    def stream[R](
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: type[R],
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> Generator[R]: ...
    @overload
    def stream(
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: Any = ...,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> Generator[Any]: ...
    def stream(self, target: AgentId | str, message: object, **options: Any) -> Generator[Any]:
        yield from self._thread.iterate(self._client.stream(target, message, **options))

    @overload
    def start_run[R](
        self,
        target: AgentId | str,
        message: Run[R],
        *,
        if_busy: BusyPolicy = "enqueue",
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> BlockingRunHandle[R]: ...
    @overload
    def start_run(
        self,
        target: AgentId | str,
        message: RawMessage,
        *,
        if_busy: BusyPolicy = "enqueue",
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> BlockingRunHandle[Any]: ...
    def start_run(
        self, target: AgentId | str, message: Any, **options: Any
    ) -> BlockingRunHandle[Any]:
        """Returns once the run is stored. See `Client.start_run`."""
        handle = self._thread.run(lambda: self._client.start_run(target, message, **options))
        return BlockingRunHandle(self._thread, handle)

    @overload
    def get_run[R](self, run_id: str, *, result_type: type[R]) -> BlockingRunHandle[R]: ...
    @overload
    def get_run(self, run_id: str, *, result_type: Any = ...) -> BlockingRunHandle[Any]: ...
    def get_run(self, run_id: str, *, result_type: Any = Any) -> BlockingRunHandle[Any]:
        """Returns a handle, and sends nothing. Without `result_type`, the result is plain JSON."""
        handle = self._client.get_run(run_id, result_type=result_type)
        return BlockingRunHandle(self._thread, handle)

    @overload
    def listen(self, topic: TopicId | str, /) -> BlockingListener[RawMessage]: ...
    @overload
    def listen[R](self, topic: TopicId | str, /, *classes: type[R]) -> BlockingListener[R]: ...
    def listen(self, topic: TopicId | str, /, *classes: type[Any]) -> BlockingListener[Any]:
        return BlockingListener(self._thread, self._client.listen(topic, *classes))
