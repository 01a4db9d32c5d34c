"""Passes messages and replies through AutoGen's intervention handlers."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from autogen_core import ROOT_LOGGER_NAME, AgentId, DropMessage, InterventionHandler
from autogen_core.exceptions import MessageDroppedException

from farro_autogen.envelope import MessageEnvelope
from farro_autogen.telemetry import Telemetry

log = logging.getLogger(ROOT_LOGGER_NAME)


class InterventionChain:
    """The intervention handlers of one runtime.

    As in AutoGen, every handler receives the original message, and the last handler's result is
    the one that is delivered.
    """

    def __init__(self, handlers: Sequence[InterventionHandler], telemetry: Telemetry) -> None:
        self.handlers = handlers
        self._telemetry = telemetry

    async def intercept_message(self, envelope: MessageEnvelope) -> bool:
        """Replaces the message of `envelope` with the handlers' result, and returns True.

        If a handler drops the message or raises, completes `envelope` and returns False.
        """
        message, target = envelope.message, envelope.target
        result = message
        try:
            for handler in self.handlers:
                handler_name = type(handler).__name__
                with self._telemetry.start_span("intercept", handler_name, envelope.trace_headers):
                    context = envelope.create_message_context()
                    if isinstance(target, AgentId):
                        result = await handler.on_send(
                            message, message_context=context, recipient=target
                        )
                        _check_result(result, "on_send")
                    else:
                        result = await handler.on_publish(message, message_context=context)
                        _check_result(result, "on_publish")
        except BaseException as error:
            if is_dropped := isinstance(error, MessageDroppedException):
                self._telemetry.log_dropped_message(envelope)
            if isinstance(target, AgentId):
                envelope.set_exception(error)
            elif not is_dropped:
                log.exception("An intervention handler failed; dropping an event for %s", target)
            envelope.set_result(None)
            return False
        envelope.message = result
        return True

    async def intercept_reply(self, envelope: MessageEnvelope, reply: Any) -> None:
        """Passes `reply` through the handlers, and completes `envelope` with the outcome."""
        assert isinstance(envelope.target, AgentId)
        result = reply
        try:
            for handler in self.handlers:
                result = await handler.on_response(
                    reply, sender=envelope.target, recipient=envelope.sender
                )
                _check_result(result, "on_response")
        except BaseException as error:
            if isinstance(error, MessageDroppedException):
                self._telemetry.log_dropped_reply(envelope, reply)
            envelope.set_exception(error)
        else:
            self._telemetry.record_reply(envelope, result)
            envelope.set_result(result)


def _check_result(result: Any, method_name: str) -> None:
    if result is DropMessage or isinstance(result, DropMessage):
        raise MessageDroppedException
    if result is None:
        warnings.warn(
            f"Intervention handler {method_name} returned None, which replaces the message; "
            "return the message or DropMessage",
            RuntimeWarning,
            stacklevel=2,
        )
