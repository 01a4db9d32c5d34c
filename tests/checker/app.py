"""The agents that the checker's silos host."""

import asyncio
import ctypes
import os
import random
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from autogen_core import MessageContext, RoutedAgent, message_handler

from checker import mutations
from farro import (
    Agent,
    AgentError,
    App,
    Ask,
    Journal,
    Run,
    RunContext,
    get_idempotency_key,
    handler,
)
from farro_autogen import FarroRuntime
from farro_autogen.local.agent_registry import Registration

app = App()
mutations.disable_safeguard(os.environ.get("CHECKER_WITHOUT"))


@dataclass
class Append(Ask[int]):
    value: str
    delay: float = 0.0
    should_fail: bool = False


@dataclass
class Forward(Ask[int]):
    """Asks a `Relay` to forward `append`, optionally after a checkpoint."""

    append: Append
    checkpoint: bool = False


@dataclass
class Remove(Ask[None]):
    """Removes `value`. It precedes the value's `Append`, so it is a no-op unless reordered."""

    value: str


@dataclass
class Contains(Ask[bool]):
    value: str


@dataclass
class FlakyAppend(Ask[None]):
    """Appends `value`, or fails with probability 0.5."""

    value: str


@dataclass
class Plan(Ask[None]):
    """Appends a value by nested calls that depend on an earlier call's result."""

    append: Append
    strategy: str
    failure_probability: float = 0.0


class PlannedFailure(Exception):
    """A deliberate handler failure, whose traceback in a silo's log is not a violation."""


@dataclass
class Count(Ask[int]):
    pass


@dataclass
class Read(Ask[list[str]]):
    pass


@dataclass
class LedgerState:
    values: list[str] = field(default_factory=list)


class BaseLedger(Agent[LedgerState]):
    """The readonly handlers of an agent whose state is a list of values."""

    @handler(readonly=True)
    async def count(self, message: Count) -> int:
        return len(self.state.values)

    @handler(readonly=True)
    async def read(self, message: Read) -> list[str]:
        return self.state.values

    @handler(readonly=True)
    async def contains(self, message: Contains) -> bool:
        return message.value in self.state.values


@app.agent("ledger", topics=["values"], idle=2)
class Ledger(BaseLedger):
    """An agent that appends values to its state."""

    @handler
    async def append(self, message: Append) -> int:
        self.state.values.append(message.value)
        if message.delay:
            # The delay varies by attempt, so a turn can outlast its retry on the next owner.
            await asyncio.sleep(message.delay * random.choice((0, 1, 1.5)))
        if message.should_fail:
            await self.tell(f"mirror/{self.id.key}", Append(message.value))
            raise PlannedFailure
        return len(self.state.values)

    @handler
    async def remove(self, message: Remove) -> None:
        if message.value in self.state.values:
            self.state.values.remove(message.value)

    @handler
    async def append_or_fail(self, message: FlakyAppend) -> None:
        if random.random() < 0.5:
            raise PlannedFailure
        self.state.values.append(message.value)


app.agent("reentrant", reentrant=True)(Ledger)
app.agent("planned")(Ledger)


@app.agent("mirror", topics=["values"])
class Mirror(Ledger):
    """A second ledger, which receives values by tell and by publish."""


@app.agent("relay")
class Relay(BaseLedger):
    """Stores each value, and forwards it to the ledger by a call and to the mirror by a tell."""

    @handler
    async def forward(self, message: Forward, ctx) -> int:
        value = message.append.value
        if not ctx.resumed:
            self.state.values.append(value)
            await self.tell(f"mirror/{self.id.key}", Append(value))
            if message.checkpoint:
                await self.checkpoint()
        position = await self.call(f"ledger/{self.id.key}", Append(value))
        await asyncio.sleep(message.append.delay)
        return position


@app.agent("journal", idle=2)
class JournalOnly(Agent):
    """A ledger that has a journal and no state."""

    values = Journal(str)

    @handler
    async def append(self, message: Append) -> int:
        self.values.append(message.value)
        await asyncio.sleep(message.delay)
        return await self.values.length()

    @handler
    async def remove(self, message: Remove) -> None:
        if message.value in await self.values.read():
            self.values.clear()

    @handler(readonly=True)
    async def read(self, message: Read) -> list[str]:
        return await self.values.read()


@app.agent("stateless")
class Stateless(Agent):
    """Appends to the ledger `planned` by nested calls.

    The suffix after "@" in a value differs between executions if a re-execution diverges.
    """

    @handler
    async def remove(self, message: Remove) -> None:
        if await self.call(f"planned/{self.id.key}", Contains(message.value)):
            await self.call(f"planned/{self.id.key}", message)

    @handler
    async def plan(self, message: Plan) -> None:
        ledger, value = f"planned/{self.id.key}", message.append.value
        if message.strategy == "read then write":
            await self.call(ledger, Append(f"{value}@{await self.call(ledger, Count())}"))
        elif message.strategy == "fallback":
            try:
                await self.call(ledger, FlakyAppend(value))
            except AgentError:
                await self.call(ledger, Append(f"{value}@fallback"))
        else:
            await self.call(ledger, Remove(value))
            await self.call(ledger, Append(value))
        await asyncio.sleep(message.append.delay)
        if random.random() < message.failure_probability:
            raise PlannedFailure


app.agent("single_attempt", attempts=1)(Stateless)


@dataclass
class Workflow(Run[str]):
    """Starts a run, whose steps each append a line to the file `step_log` when they start."""

    step_log: str
    step_seconds: float
    sleep_seconds: float
    question_timeout: float | None
    should_fail_once: bool


@dataclass
class Milestone:
    """An event that a run emits outside its steps."""

    text: str


app.agent("run_ledger")(Ledger)
app.agent("run_mirror")(Ledger)


@app.agent("workflow", idle=2)
class WorkflowAgent(BaseLedger):
    """Executes runs. A step returns a new nonce each time, so any repeat changes the result."""

    @handler
    async def execute_run(self, message: Workflow, run: RunContext) -> str:
        async def generate_nonce(name: str) -> str:
            line = f"{run.message_id} {name} {get_idempotency_key()} {time.monotonic()}\n"
            with Path(message.step_log).open("a") as step_log:
                step_log.write(line)
            run.emit_token(nonce := secrets.token_hex(4), source=name)
            await asyncio.sleep(message.step_seconds)
            return nonce

        run.emit_event(Milestone("started"))
        first = await self.run_step("first", generate_nonce, "first")
        await self.call(f"run_ledger/{self.id.key}", Append(f"{run.message_id}@{first}"))
        await run.sleep(message.sleep_seconds)
        answer = await run.wait_for_input(first, timeout=message.question_timeout)
        run.emit_event(Milestone(f"got {answer}"))
        left, right = await asyncio.gather(
            *(self.run_step(name, generate_nonce, name) for name in ("left", "right"))
        )
        result = f"{first} {answer} {left} {right}"
        self.state.values.append(value := f"{run.message_id}@{result}")
        await self.tell(f"run_mirror/{self.id.key}", Append(value))
        if message.should_fail_once and run.attempt == 1:
            raise PlannedFailure
        return result


@dataclass
class WaitForFile(Ask[None]):
    """Appends a line to `start_log`, and keeps its turn running until `release_path` exists."""

    release_path: str
    start_log: str


@dataclass
class HoldGil(Ask[None]):
    seconds: int


@dataclass
class Crash(Ask[None]):
    pass


@app.agent("poison")
class Poison(Agent):
    """Kills the process of each silo that runs it."""

    @handler
    async def crash(self, message: Crash) -> None:
        os._exit(1)


@app.agent("probe")
class Probe(Agent):
    """Runs the turns whose restarts the checker counts, and the turns that stall a silo."""

    @handler
    async def wait_for_file(self, message: WaitForFile) -> None:
        with Path(message.start_log).open("a") as start_log:
            start_log.write(f"{os.getpid()}\n")
        while not Path(message.release_path).exists():
            await asyncio.sleep(0.2)

    @handler
    def hold_gil(self, message: HoldGil) -> None:
        ctypes.PyDLL(None).sleep(message.seconds)


class AutoGenLedger(RoutedAgent):
    """A ledger that is a durable AutoGen agent."""

    def __init__(self):
        super().__init__("A durable AutoGen agent that changes its state before an await")
        self.values = []

    @message_handler
    async def append(self, message: Append, ctx: MessageContext) -> int:
        self.values.append(message.value)
        await asyncio.sleep(message.delay)
        return len(self.values)

    @message_handler
    async def read(self, message: Read, ctx: MessageContext) -> list:
        return self.values

    async def save_state(self):
        return {"values": self.values}

    async def load_state(self, state):
        self.values = state["values"]


# `farro silo` hosts an app and not a runtime, so this runtime only builds the agent's type.
_adapter_types = FarroRuntime(app=App())._transport.session._adapter_types
_adapter_types.agents.register_type("autogen", Registration(AutoGenLedger, AutoGenLedger))
app.add(_adapter_types.create_type("autogen", []))
