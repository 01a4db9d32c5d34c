"""Errors, grouped by what the caller may do next.

FarroError
├── NotDelivered             the message had no effect, so it is safe to send again
│   ├── UnknownAgentType
│   ├── NoHandler
│   ├── InvalidMessage
│   ├── IdempotencyKeyReused
│   ├── TooLarge
│   ├── Overloaded
│   ├── CallCycle
│   ├── Unauthorized
│   ├── RunNotFound
│   ├── RunConflict
│   └── Unavailable          no silo accepted it before its deadline
├── AgentError               the handler raised, and its turn was rolled back
│   └── StepError            a step raised, and has no attempt left
├── RunCancelled
├── OutcomeUnknown           the turn may or may not have committed
│   └── DeadlineExceeded
├── InvalidValue             a value doesn't match its declared type
├── DefinitionError          an agent or app is declared incorrectly
├── ConfigurationError       a silo or client can't start with its configuration
└── TurnEnded                code outlived its turn and tried to act for the agent

Agent code raises `RetryAfter` and `NonRetryableError`, to decide about its next attempt.
"""

import traceback
from contextlib import suppress
from datetime import timedelta
from typing import Self

from farro.durations import convert_to_seconds, parse_retry_after


class RetryAfter(Exception):
    """Sets the delay before the next attempt of a step, a stored message or a run.

    `delay` is seconds, a timedelta, or the value of an HTTP Retry-After header.
    """

    def __init__(self, delay: float | timedelta | str) -> None:
        super().__init__(delay)
        self.seconds = (
            parse_retry_after(delay)
            if isinstance(delay, str)
            else convert_to_seconds(delay, "the delay of RetryAfter")
        )

    def __str__(self) -> str:
        return f"asked for another attempt in {self.seconds:g} s"


class NonRetryableError(Exception):
    """Skips the remaining attempts of a step, and of its stored message or run."""


class FarroError(Exception):
    """The base of everything that Farro raises."""


class NotDelivered(FarroError):
    """The message had no effect."""


class UnknownAgentType(NotDelivered):
    """No silo has ever declared the target's type."""


class NoHandler(NotDelivered):
    """The target's type has no handler for the message."""


class InvalidMessage(NotDelivered, ValueError):
    """The message, or its address, is malformed."""

    def __init__(self, text: str = "", *, path: str = "") -> None:
        super().__init__(text)
        self.path = path
        """The path of the field at fault, such as ``.items[0].name``; empty if there is none."""

    @classmethod
    def from_invalid_value(cls, error: InvalidValue) -> InvalidMessage:
        return cls(str(error), path=error.path)


class IdempotencyKeyReused(NotDelivered, ValueError):
    """A client has already sent a different message body under the same idempotency key."""


class TooLarge(NotDelivered):
    """A value exceeds the size limit."""


class Overloaded(NotDelivered):
    """A mailbox, an inbox or the silo is full."""


class CallCycle(NotDelivered):
    """The call would wait for a turn that is waiting for it."""


class Unauthorized(NotDelivered):
    """The silo rejected the sender's credentials."""


class RunNotFound(NotDelivered, LookupError):
    """No run has the id, or its history has expired."""


class RunConflict(NotDelivered):
    """The state of a run, or of its agent's other runs, doesn't allow the request."""


class Unavailable(NotDelivered, TimeoutError):
    """No silo accepted the message before its deadline."""


class AgentError(FarroError):
    """The handler raised an exception. Its changes since the last checkpoint were rolled back."""

    def __init__(
        self,
        type: str,
        text: str,
        traceback: str = "",
        attributes: bytes = b"",
        *,
        retry_after: float | None = None,
        is_retryable: bool = True,
    ) -> None:
        super().__init__(type, text, traceback)
        self.attributes = attributes
        """The original exception's attributes as JSON, if an integration sends them."""
        self.type = type
        self.text = text
        self.traceback = traceback
        self.retry_after = retry_after
        """The delay in seconds that the original exception asked for."""
        self.is_retryable = is_retryable

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Describes `error`. If that is an `AgentError` itself, its type and text are kept."""
        try:
            text = str(error)
        except Exception:
            text = "(its __str__ failed)"
        traceback_text = "".join(traceback.format_exception(error))
        # A lone surrogate, as from a file name, can't be encoded in JSON.
        text, traceback_text = (
            part.encode(errors="backslashreplace").decode() for part in (text, traceback_text)
        )
        type_name, attributes = type(error).__name__, b""
        if isinstance(error, AgentError):
            type_name, text, attributes = error.type, error.text, error.attributes
            if error.__cause__ is None:
                traceback_text = f"{error.traceback}\n{traceback_text}"
        return cls(
            type_name,
            text,
            traceback_text,
            attributes,
            retry_after=_find_retry_after(error),
            is_retryable=_is_retryable(error),
        )

    def __str__(self) -> str:
        return f"{self.type}: {self.text}" if self.text else self.type


class StepError(AgentError):
    """A step raised an exception of the class `type`. A replay raises the same `StepError`."""


class RunCancelled(FarroError):
    """The run was cancelled, so it has no result."""


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_retryable, error.exceptions))
    return (
        error.is_retryable
        if isinstance(error, AgentError)
        else not isinstance(error, NonRetryableError)
    )


def _find_retry_after(error: BaseException) -> float | None:
    if isinstance(error, RetryAfter):
        return error.seconds
    if isinstance(error, AgentError):
        return error.retry_after
    # The errors of httpx, requests and the providers' SDKs have a `response` with headers.
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return parse_retry_after(getattr(error, "response", error).headers["retry-after"])  # type: ignore[union-attr]
    return None


class OutcomeUnknown(FarroError):
    """The turn may or may not have committed. An idempotency key makes a resend safe."""


class DeadlineExceeded(OutcomeUnknown, TimeoutError):
    """A silo accepted the message, and no reply arrived before the deadline."""


class InvalidValue(FarroError, ValueError):
    """A value doesn't match its declared type. The error message includes the field's path."""

    def __init__(self, text: str = "", *, path: str = "") -> None:
        super().__init__(text)
        self.path = path
        """The path of the field at fault, such as ``.items[0].name``; empty if there is none."""


class DefinitionError(FarroError, TypeError):
    """An agent, a message or an app is declared incorrectly. The error message gives the fix."""


class ConfigurationError(FarroError):
    """A silo or client can't start with its configuration. The error message gives the fix."""


class TurnEnded(FarroError, RuntimeError):
    """Code tried to act for an agent outside a running turn."""
