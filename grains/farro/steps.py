"""A request to run a step, and the key that identifies the running one."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, Protocol, get_args, get_origin, get_type_hints

import msgspec

from farro.codec import Codec, get_codec
from farro.errors import DefinitionError, TurnEnded
from farro.retry import DEFAULT_POLICY, RetryPolicy
from farro.runs import HistoryKind


class Step(msgspec.Struct):
    """The arguments of one `run_step`. `function` takes no argument."""

    name: str
    function: Callable[[], Any]
    codec: Codec
    retry: RetryPolicy = DEFAULT_POLICY
    timeout: float | None = None
    is_async: bool = True
    """If False, `function` runs on a thread, and any awaitable that it returns is then awaited."""
    kind: HistoryKind = "step"
    identity: str | bytes | None = None
    """If set, a replay matches the step by this value instead of `name`."""
    replays_error: bool = True
    """If False, a replay calls `function` again if it has raised."""


class RunningStep(Protocol):
    """One attempt at a step."""

    key: str


current_step: ContextVar[RunningStep] = ContextVar("farro.step")


def get_idempotency_key() -> str:
    """Returns a key for the running step, which is the same on each of its attempts."""
    try:
        return current_step.get().key
    except LookupError:
        raise TurnEnded(
            "no step is running: call get_idempotency_key() in the function given to run_step"
        ) from None


def find_result_codec(step_name: str, function: Callable[..., Any]) -> Codec:
    """Returns the codec of the return annotation of `function`, or of plain JSON if it has none."""
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, type):
        return get_codec(function)
    if type(function) is not FunctionType:
        function = function if inspect.isroutine(function) else type(function).__call__
        function = getattr(function, "__func__", function)
    try:
        return _get_return_codec(function)
    except (NameError, DefinitionError) as error:
        raise DefinitionError(
            f"the step {step_name!r} needs result_type=, as its function's return annotation "
            f"can't be used: {error}"
        ) from None


def _get_return_codec(function: Any) -> Codec:
    annotation = get_annotations(function, format=Format.FORWARDREF).get("return", Any)
    if isinstance(annotation, type):
        return get_codec(annotation)
    holder = SimpleNamespace(__annotations__={"return": annotation})
    resolved = get_type_hints(holder, inspect.unwrap(function).__globals__, include_extras=True)[
        "return"
    ]
    is_awaitable = get_origin(resolved) in (Awaitable, Coroutine)
    return get_codec(get_args(resolved)[-1] if is_awaitable else resolved)
