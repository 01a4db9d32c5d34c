"""The demo's agents. Its silos first host `app`, and after their restart `later_app`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from farro import Agent, App, Ask, TopicId, handler

COUNTDOWN_TOPIC = "countdown"


@dataclass
class Modify:
    """Asks the modifier to apply its function to `value`."""

    value: int


@dataclass
class Check:
    """Asks the checker whether `value` ends the countdown."""

    value: int


@dataclass
class Finished:
    """Announces that the countdown ended at `value`."""

    value: int


@dataclass
class GetValues(Ask[list[int]]):
    """Requests every value that the checker has received."""


@dataclass
class CheckerState:
    """The values that the checker has received, in order."""

    values: list[int] = field(default_factory=list)


@dataclass
class AddNote:
    """Asks the archivist to store `text`."""

    text: str


@dataclass
class GetNotes(Ask[list[str]]):
    """Requests every text that the archivist has stored."""


@dataclass
class ArchivistState:
    """The texts that the archivist has stored, in order."""

    texts: list[str] = field(default_factory=list)


app = App()
later_app = App()
for demo_app in (app, later_app):
    demo_app.provide("modify", lambda value: value - 1)
    demo_app.provide("is_done", lambda value: value <= 1)


@later_app.agent("modifier", topics=[COUNTDOWN_TOPIC])
@app.agent("modifier", topics=[COUNTDOWN_TOPIC])
class Modifier(Agent[None]):
    """Applies its injected function to each value."""

    def __init__(self, modify: Callable[[int], int]) -> None:
        self._modify = modify

    @handler
    async def modify(self, message: Modify) -> None:
        await self.publish(
            TopicId(COUNTDOWN_TOPIC, self.id.key), Check(self._modify(message.value))
        )


@later_app.agent("checker", topics=[COUNTDOWN_TOPIC])
@app.agent("checker", topics=[COUNTDOWN_TOPIC])
class Checker(Agent[CheckerState]):
    """Stores each value, and either publishes it for the modifier or ends the countdown."""

    def __init__(self, is_done: Callable[[int], bool]) -> None:
        self._is_done = is_done

    @handler
    async def check(self, message: Check) -> None:
        self.state.values.append(message.value)
        next_message_class = Finished if self._is_done(message.value) else Modify
        await self.publish(TopicId(COUNTDOWN_TOPIC, self.id.key), next_message_class(message.value))

    @handler(readonly=True)
    async def get_values(self, message: GetValues) -> list[int]:
        return self.state.values


@later_app.agent("archivist")
class Archivist(Agent[ArchivistState]):
    """Stores notes, including those sent before any silo hosted it."""

    @handler
    async def add_note(self, message: AddNote) -> None:
        self.state.texts.append(message.text)

    @handler(readonly=True)
    async def get_notes(self, message: GetNotes) -> list[str]:
        return self.state.texts
