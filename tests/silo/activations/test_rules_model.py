"""Runs generated handler programs with generated faults, and compares them with a model.

A program is a list of nested calls. Each attempt at it stops after some of them, by a crash or an
exception, and then other agents' state changes, so a fresh result differs from a replayed one. The
model applies the retry rule and the replay rule as the docs state them.
"""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import pytest

from farro import Agent, AgentError, App, Ask, Journal, handler
from farro_silo.activations.step_log import StepLog
from farro_silo.testing import LocalCluster
from harness.polling import wait_until

PROGRAM_COUNT = 150
TARGET_TYPES = ("stateful", "journal", "reentrant")
ERROR_RESULT = -1


@dataclass(frozen=True)
class Operation(Ask[int]):
    kind: str
    """Either "count", which changes nothing, "append", or "flaky", which fails once."""
    value: int = 0


@dataclass(frozen=True)
class Read(Ask[list[int]]):
    pass


@dataclass(frozen=True)
class Forward(Ask[int]):
    target: str
    operation: Operation


@dataclass(frozen=True)
class Execute(Ask[None]):
    program: int


@dataclass(frozen=True)
class Step:
    """One nested call of a program."""

    kind: str
    target_type: str
    is_relayed: bool
    replay: bool
    uses_results: bool
    """Whether its value is computed from the attempt's earlier results."""

    def create_message(self, results):
        if self.kind == "read":
            return Read()
        value = sum(map(abs, results)) if self.uses_results and self.kind == "append" else 0
        return Operation(self.kind, value)


@dataclass
class Program:
    """A handler's nested calls, the faults to inject, and the results of each attempt so far."""

    steps: list[Step]
    delivery: str
    """Either "call", "tell", or "dead letter" for a tell that is replayed after each failure."""
    faults: list[tuple[int, str]]
    """For each attempt but the last, how many steps it makes, and how it ends."""
    attempts: list[list[int]] = field(default_factory=list)
    is_awaiting_crash: bool = False


def generate_program(random):
    steps = [
        Step(
            kind=random.choice(("read", "read", "count", "append", "append", "flaky")),
            target_type=random.choice(TARGET_TYPES),
            is_relayed=random.random() < 0.3,
            replay=random.random() < 0.85,
            uses_results=random.random() < 0.7,
        )
        for _ in range(random.randint(1, 7))
    ]
    delivery = random.choice(("call", "tell", "dead letter"))
    endings = ["crash", "raise", *["fresh replay"] * (delivery == "dead letter")]
    faults = [
        (random.randint(1, len(steps)), random.choice(endings)) for _ in range(random.randint(1, 3))
    ]
    return Program(steps, delivery, faults)


def predict_results(program):
    """Returns each attempt's results, and each target's final values."""
    values, failed_types, recorded, attempts = defaultdict(list), set(), {}, []
    for step_count, ending in [*program.faults, (len(program.steps), "return")]:
        results, finished, counts = [], {}, Counter()
        for step in program.steps[:step_count]:
            message, target = step.create_message(results), values[step.target_type]
            content = (step.target_type, step.is_relayed and step.kind != "read", message)
            counts[content] += step.replay
            key = (content, counts[content]) if step.replay else object()
            if step.kind != "read":
                recorded |= finished
            if key in recorded:
                results.append(recorded[key])
            elif step.kind == "flaky" and step.target_type not in failed_types:
                failed_types.add(step.target_type)
                results.append(finished.setdefault(key, ERROR_RESULT))
            else:
                if step.kind in ("append", "flaky"):
                    target.append(message.value)
                results.append(len(target))
                (finished if step.kind == "read" else recorded)[key] = len(target)
        attempts.append(results)
        if ending != "return":
            for target_type in TARGET_TYPES:
                values[target_type].append(1000)
        if ending == "fresh replay":
            recorded.clear()
    return attempts, {target_type: values[target_type] for target_type in TARGET_TYPES}


def create_app(programs, get_client):
    app, failed_agents = App(), set()

    def fail_if_flaky(agent, operation):
        if operation.kind == "flaky" and agent.id not in failed_agents:
            failed_agents.add(agent.id)
            raise ConnectionError

    class Stateful(Agent[list[int]]):
        @handler
        async def operate(self, operation: Operation) -> int:
            fail_if_flaky(self, operation)
            if operation.kind != "count":
                self.state.append(operation.value)
            return len(self.state)

        @handler(readonly=True)
        async def read(self, message: Read) -> list[int]:
            return self.state

    @app.agent("journal")
    class JournalOnly(Agent):
        values = Journal(int)

        @handler
        async def operate(self, operation: Operation) -> int:
            fail_if_flaky(self, operation)
            if operation.kind != "count":
                self.values.append(operation.value)
            return await self.values.length()

        @handler(readonly=True)
        async def read(self, message: Read) -> list[int]:
            return await self.values.read()

    @app.agent("relay")
    class Relay(Agent):
        @handler
        async def forward(self, message: Forward) -> int:
            return await self.call(message.target, message.operation)

    class Parent(Agent):
        @handler
        async def execute(self, message: Execute) -> None:
            program, results = programs[message.program], []
            step_count, ending = [*program.faults, (None, "return")][len(program.attempts)]
            for step in program.steps[:step_count]:
                results.append(await self.execute_step(step, results))
            program.attempts.append(results)
            if ending == "return":
                return
            for target_type in TARGET_TYPES:
                await get_client().call(f"{target_type}/{self.id.key}", Operation("append", 1000))
            if ending == "crash":
                program.is_awaiting_crash = True
                await asyncio.Event().wait()
            raise ConnectionError

        async def execute_step(self, step, results):
            target, message = f"{step.target_type}/{self.id.key}", step.create_message(results)
            if step.kind == "read":
                return len(await self.call(target, message, replay=step.replay))
            if step.is_relayed:
                target, message = f"relay/{self.id.key}", Forward(target, message)
            try:
                return await self.call(target, message, replay=step.replay)
            except AgentError:
                return ERROR_RESULT

    app.agent("stateful")(Stateful)
    app.agent("reentrant", reentrant=True)(Stateful)
    app.agent("parent")(Parent)
    app.agent("single_attempt", attempts=1)(Parent)
    return app


async def drive_program(client, index, program):
    """Returns once the program's last attempt has committed."""
    becomes_dead_letter = program.delivery == "dead letter"
    parent = f"{'single_attempt' if becomes_dead_letter else 'parent'}/{index}"
    while program.delivery == "call":
        with suppress(AgentError):
            return await client.call(parent, Execute(index), idempotency_key="k")
    await client.tell(parent, Execute(index))
    for attempt, (_, ending) in enumerate(program.faults):
        if becomes_dead_letter and ending != "crash":
            await wait_until(lambda attempt=attempt: len(program.attempts) > attempt, 60)
            await wait_until(lambda: client.dead_letters(parent), 60)
            await client.replay_dead_letters(parent, fresh=ending == "fresh replay")
    await wait_until(lambda: len(program.attempts) > len(program.faults), 60)
    while (await client.inspect(parent)).waiting_count:
        await asyncio.sleep(0.01)


async def find_mismatches(store_url, seed):
    random = Random(seed)
    programs = [generate_program(random) for _ in range(PROGRAM_COUNT)]
    app = create_app(programs, lambda: cluster.client)
    async with LocalCluster(app, 1, store=store_url, backoff=0.01) as cluster:
        drivers = [
            asyncio.create_task(drive_program(cluster.client, index, program))
            for index, program in enumerate(programs)
        ]

        def is_idle():
            pairs = zip(drivers, programs, strict=True)
            return all(driver.done() or program.is_awaiting_crash for driver, program in pairs)

        while await wait_until(is_idle, 60) and not all(driver.done() for driver in drivers):
            await cluster.crash_silo(cluster.silos[0])
            for program in programs:
                program.is_awaiting_crash = False
            await cluster.add_silo()
        await asyncio.gather(*drivers)
        mismatches = []
        for index, program in enumerate(programs):
            values = {
                target_type: await cluster.client.call(f"{target_type}/{index}", Read())
                for target_type in TARGET_TYPES
            }
            if (program.attempts, values) != (expected := predict_results(program)):
                mismatches.append((program, values, expected))
        return mismatches


@pytest.mark.parametrize("seed", [1, 2])
async def test_generated_programs_follow_both_rules(store_url, seed):
    assert (await find_mismatches(store_url, seed))[:1] == []


async def test_model_finds_mismatches_without_the_step_log(tmp_path, monkeypatch):
    async def return_none(log, store, key):
        return None

    monkeypatch.setattr(StepLog, "pop_recorded", return_none)
    assert len(await find_mismatches(f"sqlite:///{tmp_path}/state.db", 1)) > PROGRAM_COUNT / 5
