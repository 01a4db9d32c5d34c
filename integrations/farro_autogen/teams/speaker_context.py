"""The information about a conversation that is available to code inside a speaker's turn."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class SpeakerContext:
    """Identifies one turn of one speaker, so that calls from the turn can be made idempotent."""

    conversation_id: str
    """The conversation's address, a space, and its generation, which changes at each reset."""
    step_id: str
    """Identifies the speaker's turn, and is the same when that turn is executed again."""
    may_be_retry: bool
    """Whether an earlier attempt may have started this turn."""
    retract_tokens: Callable[[str], object] = lambda source: None
    """Takes a source's name, and invalidates the tokens that the source has streamed so far."""


current_speaker_context: ContextVar[SpeakerContext] = ContextVar("farro.speaker")
