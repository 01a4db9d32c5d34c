"""Makes a step of each model call, and of each call of a manager's selector function.

Importing this module patches `AssistantAgent`, because a tool may construct one while it runs.
Outside a hosted team, the agent and its model client behave as before.
"""

import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial, wraps
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import ChatCompletionClient, CreateResult

from farro_autogen.teams.agentchat_compat.call_context import (
    find_call_context,
)
from farro_autogen.teams.item_relay import EmitItem, relay_items
from farro_autogen.teams.step_scope import StepScope
from farro_autogen.teams.value_escaping import convert_object, escape_value, unescape_value


def instrument_manager(manager: Any, path: str, get_scope: Callable[[], StepScope]) -> None:
    """Wraps the model client and the selector functions of `manager`, whichever it has."""
    if hasattr(manager, "_model_client"):
        manager._model_client = _ModelClientProxy(manager._model_client, f"{path}:model", get_scope)
    for name in ("selector_func", "candidate_func"):
        if function := getattr(manager, f"_{name}", None):
            wrapper = partial(_call_selector, function, f"{path}:{name}", get_scope)
            setattr(manager, f"_{name}", wrapper)
            setattr(manager, f"_is_{name}_async", True)


def instrument_model_clients(owner: Any) -> None:
    """Wraps each model client that is an attribute of `owner`, which is an agent or a team."""
    attributes = vars(owner)
    for name, value in list(attributes.items()):
        if type(value) is not _ModelClientProxy and isinstance(value, ChatCompletionClient):
            attributes[name] = _ModelClientProxy(value, f"{owner.name}:model", _begin_speaker_call)


def _begin_speaker_call() -> StepScope | None:
    """Returns the scope of a speaker's next model call, which confirms the previous one."""
    if (context := find_call_context()) is None:
        return None
    context.steps.confirm_steps()
    return context.steps


async def _call_selector(
    function: Callable[..., Any], path: str, get_scope: Callable[[], StepScope], message_thread: Any
) -> Any:
    async def call_function() -> Any:
        result = function(message_thread)
        if inspect.isawaitable(result):
            result = await result
        return result if result is None or isinstance(result, str) else list(result)

    return (await get_scope().run_unconfirmed_step(path, call_function)).data


class _ModelClientProxy:
    """A model client whose calls are steps, except where `get_scope` returns None."""

    def __init__(self, client: Any, path: str, get_scope: Callable[[], StepScope | None]) -> None:
        vars(self).update(_farro_client=client, _farro_path=path, _farro_get_scope=get_scope)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` give the same result as for the client."""
        return self._farro_client.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._farro_client, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._farro_client, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._farro_client.__reduce_ex__(protocol)

    async def create(self, *args: Any, **kwargs: Any) -> Any:
        if (scope := self._farro_get_scope()) is None:
            return await self._farro_client.create(*args, **kwargs)
        results: list[CreateResult] = []

        async def call_model() -> Any:
            results.append(await self._farro_client.create(*args, **kwargs))
            return _serialize_result(results[0])

        data, is_replayed = await scope.run_unconfirmed_step(self._farro_path, call_model)
        return CreateResult.model_validate(data) if is_replayed else results[0]

    def create_stream(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        create_stream = partial(self._farro_client.create_stream, *args, **kwargs)
        if (scope := self._farro_get_scope()) is None:
            chunks: AsyncGenerator[Any] = create_stream()
            return chunks
        return relay_items(partial(_stream_model_call, scope, self._farro_path, create_stream))


async def _stream_model_call(
    scope: StepScope,
    path: str,
    create_stream: Callable[[], AsyncGenerator[Any]],
    emit_chunk: EmitItem[Any],
) -> None:
    """Emits the result only once it has committed. A replay emits the text as one token."""
    results: list[CreateResult] = []

    async def call_model() -> Any:
        async with aclosing(create_stream()) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, CreateResult):
                    results.append(chunk)
                else:
                    await emit_chunk(chunk)
        return _serialize_result(results[-1]) if results else None

    data, is_replayed = await scope.run_unconfirmed_step(path, call_model)
    if is_replayed and data is not None:
        results.append(result := CreateResult.model_validate(data))
        if result.content and isinstance(result.content, str):
            await emit_chunk(result.content)
    for result in results:
        await emit_chunk(result)


def _serialize_result(result: CreateResult) -> Any:
    return unescape_value(escape_value(result.model_dump(), convert_object))


_original_on_messages_stream = AssistantAgent.on_messages_stream


@wraps(_original_on_messages_stream)
def _on_messages_stream(self: AssistantAgent, *args: Any, **kwargs: Any) -> Any:
    if find_call_context() is not None:
        instrument_model_clients(self)
    return _original_on_messages_stream(self, *args, **kwargs)


AssistantAgent.on_messages_stream = _on_messages_stream  # type: ignore[method-assign]
