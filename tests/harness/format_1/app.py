"""An app that runs unchanged on release 0.1.0 and on this one."""

import datetime
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from farro import Agent, App, Ask, Context, Journal, handler
from farro_autogen import host
from harness.format_1.teams import create_team

LARGE_TEXT = "grain 🌾 " * 2000


@dataclass
class Profile:
    numbers: list[float] = field(default_factory=list)
    by_number: dict[float, int] = field(default_factory=dict)
    price: Decimal = Decimal(0)
    data: bytes = b""
    created_at: datetime.datetime | None = None
    extra: Any = None


PROFILE = Profile(
    [1e16, 1e-7, 0.1, float("inf")],
    {1e22: 2**64 - 1},
    Decimal("1.50"),
    b"\0\xff",
    datetime.datetime(2026, 7, 1, 9, tzinfo=datetime.UTC),
    {"text": LARGE_TEXT, "control": "\x1f\u2028"},
)


@dataclass
class SetProfile(Ask[None]):
    profile: Profile


@dataclass
class GetProfile(Ask[Profile]):
    pass


@dataclass
class Append(Ask[int]):
    text: str


@dataclass
class ReadAll(Ask[list[str]]):
    pass


@dataclass
class Remind(Ask[None]):
    text: str


@dataclass
class Order(Ask[bool]):
    target: str
    checkpoint: bool = False


class Account(Agent[Profile]):
    lines = Journal(str)

    def __init__(self, is_failing: bool) -> None:
        self._is_failing = is_failing

    @handler
    async def set_profile(self, message: SetProfile) -> None:
        self.state = message.profile

    @handler(readonly=True)
    async def get_profile(self, message: GetProfile) -> Profile:
        return self.state

    @handler
    async def append(self, message: Append) -> int:
        self.lines.append(message.text)
        return await self.lines.length()

    @handler(readonly=True)
    async def read_all(self, message: ReadAll) -> list[str]:
        return await self.lines.read()

    @handler
    async def set_reminder(self, message: Remind) -> None:
        await self.remind("daily", Append(message.text), every=86400)

    @handler
    async def order(self, message: Order, ctx: Context) -> bool:
        if message.checkpoint and not ctx.resumed:
            await self.checkpoint()
        position = await self.call(message.target, Append("ordered"))
        if self._is_failing:
            raise ConnectionError("the supplier is down")
        self.lines.append(f"order at {position}")
        return ctx.resumed


def create_app(*, is_failing):
    """The type `late` has a host only once the failures have ended."""
    app = App()
    app.provide("is_failing", is_failing)
    app.agent("account", attempts=1)(Account)
    if not is_failing:
        app.agent("late")(Account)
    host(app, "team", create_team)
    host(app, "other_team", create_team)
    return app
