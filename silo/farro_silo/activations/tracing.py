"""Gives each turn a span, as a child of the span of its message's sender, and each step one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from farro import Context, Proceed
from farro.steps import Step
from farro_silo.activations.context import get_turn_handle
from farro_silo.activations.step_attempt import StepAttempt
from farro_silo.activations.suspension import Suspended

_extract_parent = TraceContextTextMapPropagator().extract


async def trace_turn(message: Any, ctx: Context, proceed: Proceed) -> Any:
    turn = get_turn_handle().turn
    attributes = {
        "farro.agent.type": ctx.agent.type,
        "farro.agent.key": ctx.agent.key,
        "messaging.system": "farro",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.message.id": ctx.message_id,
        **({"messaging.destination.name": str(ctx.topic)} if ctx.topic else {}),
    }
    message_name = message.name if turn.handler.is_catch_all else type(message).__name__
    with trace.get_tracer("farro").start_as_current_span(
        f"{ctx.agent.type} {message_name}",
        _extract_parent(turn.headers or {}),
        trace.SpanKind.SERVER if turn.is_call else trace.SpanKind.CONSUMER,
        attributes,
    ) as span:
        try:
            return await proceed(message)
        except BaseException as error:
            if not isinstance(turn.cancel_reason, Suspended):
                _set_error_type(span, error)
            raise


@contextmanager
def trace_step(step: Step, attempt: StepAttempt) -> Iterator[None]:
    """Gives one attempt at a step a span. A replayed step has none."""
    attributes: dict[str, str | int] = {
        "farro.step.name": step.name,
        "farro.step.attempt": attempt.number,
        "farro.step.key": attempt.key,
    }
    # The name of an input is its prompt, which is users' text.
    if step.kind != "step":
        del attributes["farro.step.name"]
    name = f"step {step.name}" if step.kind == "step" else step.kind
    with trace.get_tracer("farro").start_as_current_span(name, attributes=attributes) as span:
        try:
            yield
        except Exception as error:
            _set_error_type(span, error)
            raise


def _set_error_type(span: trace.Span, error: BaseException) -> None:
    error_type = f"{type(error).__module__}.{type(error).__qualname__}"
    span.set_attribute("error.type", error_type.removeprefix("builtins."))
