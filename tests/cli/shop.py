"""The apps that these tests' silos host."""

import asyncio
import gc
import os
import resource
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farro import Agent, App, handler

app = App()
app_with_ledger = App()


@dataclass
class Add:
    amount: int


@dataclass
class GetTotal:
    pass


@dataclass
class GetPid:
    pass


@dataclass
class CounterState:
    total: int = 0


@app_with_ledger.agent("ledger")
@app_with_ledger.agent("counter", topics=["sales"])
@app.agent("counter", topics=["sales"])
class Counter(Agent[CounterState]):
    """Keeps a running total."""

    @handler
    async def add(self, message: Add) -> int:
        self.state.total += message.amount
        return self.state.total

    @handler(readonly=True)
    async def get_total(self, message: GetTotal) -> int:
        return self.state.total

    @handler(readonly=True)
    async def get_pid(self, message: GetPid) -> int:
        return os.getpid()


@dataclass
class Echo:
    value: Any


@dataclass
class StreamCharacters:
    word: str


@dataclass
class RequireFile:
    """Fails until the file exists."""

    file: str


@dataclass
class WaitForFile:
    """Runs until the file exists."""

    file: str


@dataclass
class Hang:
    pass


@dataclass
class GetTuning:
    pass


@app.agent("probe")
class Probe(Agent):
    @handler
    async def echo(self, message: Echo) -> Any:
        return message.value

    @handler
    async def stream_characters(self, message: StreamCharacters) -> AsyncIterator[str]:
        for character in message.word:
            yield character

    @handler
    async def require_file(self, message: RequireFile) -> None:
        if not Path(message.file).exists():
            raise LookupError(message.file)

    @handler
    async def wait_for_file(self, message: WaitForFile) -> str:
        print("waiting")
        while not Path(message.file).exists():
            await asyncio.sleep(0.01)
        return "finished"

    @handler
    def hang(self, message: Hang) -> None:
        print("hanging")
        threading.Event().wait()

    @handler
    async def get_tuning(self, message: GetTuning) -> dict[str, Any]:
        return {
            "loop": type(asyncio.get_running_loop()).__module__,
            "threshold": gc.get_threshold()[0],
            "frozen": gc.get_freeze_count(),
            "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        }
