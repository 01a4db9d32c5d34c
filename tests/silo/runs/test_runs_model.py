"""Runs generated programs under racing answers, cancels, crashes, handoffs and rejected writes.

`RUN_MODEL_SEEDS=100` runs that many seeds. A seed fixes the programs, but not the interleaving.
"""

import asyncio
import itertools
import os
import random
from collections import Counter, defaultdict

import pytest

from farro import AgentError, OutcomeUnknown, RunCancelled, RunConflict
from farro_silo.commits.group_committer import GroupCommitter
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Read, create_inline_message
from harness.polling import wait_until, wait_until_delivered
from harness.runs import InlineRun, create_run_app, list_stored_events

SEED_COUNT = int(os.environ.get("RUN_MODEL_SEEDS", "2"))
RUN_COUNT, AGENT_COUNT, FAULT_COUNT = 12, 5, 4
OPERATION_KINDS = ("step", "nested", "question", "sleep", "call", "tell", "event")
REJECTION_TEXT = "injected rejection"


class RunModel:
    """One generated program, with what its handler and its callers have observed."""

    def __init__(self, name, rng):
        self.name, self.rng = name, rng
        self.address = f"ledger/{rng.randrange(AGENT_COUNT)}"
        indexes = itertools.count()
        self.stages = [
            [
                (rng.choice(OPERATION_KINDS), f"{name}.{next(indexes)}")
                for _ in range(rng.choice((1, 1, 2, 3)))
            ]
            for _ in range(rng.randint(2, 5))
        ]
        """The operations of one stage run concurrently."""
        self.checkpoint_index = rng.randrange(2 * len(self.stages))
        self.cancel_delay = rng.uniform(0, 0.5) if rng.random() < 0.3 else None
        self.is_cancel_acknowledged = False
        self.steps_after_cancel = []
        self.execution_ids = itertools.count()
        self.observed_results = defaultdict(set)
        self.acknowledged_answers = defaultdict(list)
        self.watched_events = []

    def list_labels(self, *kinds):
        return [label for stage in self.stages for kind, label in stage if kind in kinds]

    # The handler.

    async def execute(self, agent, run):
        for index, stage in enumerate(self.stages):
            if run.resumed and index <= self.checkpoint_index:
                continue
            await asyncio.gather(*(self.execute_operation(agent, run, *item) for item in stage))
            agent.state.values.append(f"{self.name}:{index}")
            if index == self.checkpoint_index:
                await agent.checkpoint()
        return self.name

    async def execute_operation(self, agent, run, kind, label):
        async def call_service():
            if self.is_cancel_acknowledged:
                self.steps_after_cancel.append(label)
            run.emit_token(label, source=label)
            await asyncio.sleep(self.rng.uniform(0, 0.02))
            return next(self.execution_ids)

        result = None
        match kind:
            case "step":
                result = await agent.run_step(label, call_service)
            case "nested":
                result = await agent.run_step(
                    label, agent.run_step, "inner", call_service, result_type=int
                )
            case "question":
                result = await run.wait_for_input(label)
            case "sleep":
                await run.sleep(0.03)
            case "call":
                result = await agent.call("ledger/sink", Append(label))
            case "tell":
                await agent.tell("ledger/sink", Append(label))
            case "event":
                run.emit_event(label)
        self.observed_results[label].add(result)

    # The callers.

    async def drive(self, client):
        message = create_inline_message(self.execute, InlineRun)
        self.handle = await retry_rejected(
            lambda: client.start_run(self.address, message, idempotency_key=self.name)
        )
        async with asyncio.TaskGroup() as tasks:
            if self.cancel_delay is not None:
                tasks.create_task(self.cancel())
            async for event in self.handle.stream_events():
                if event.number:
                    self.watched_events.append(event)
                if event.kind == "question":
                    for value in ("first", "second"):
                        tasks.create_task(self.send_answer(event, value))

    async def send_answer(self, question, value):
        await asyncio.sleep(self.rng.choice((0, 0.005, 0.03)))
        try:
            await retry_rejected(lambda: self.handle.send_input(value, request_id=question.data))
        except RunConflict:
            pass
        except OutcomeUnknown as error:  # a request that was resent after a crash
            assert isinstance(error.__cause__, RunConflict)
        else:
            self.acknowledged_answers[question.text].append(value)

    async def cancel(self):
        await asyncio.sleep(self.cancel_delay)
        self.is_cancel_acknowledged = await retry_rejected(self.handle.cancel)

    # The invariants.

    async def check_invariants(self, client):
        events = await list_stored_events(self.handle)
        assert [event.number for event in events] == list(range(1, len(events) + 1))
        assert list(map(describe_event, self.watched_events)) == list(map(describe_event, events))
        assert not self.steps_after_cancel
        assert all(len(results) == 1 for results in self.observed_results.values())
        for label, answers in self.acknowledged_answers.items():
            assert len(answers) == 1 and self.observed_results[label] <= set(answers)
        event_counts = Counter(
            (event.kind, event.value if event.kind == "event" else event.text)
            for event in events[:-1]
            if event.kind != "answer"
        )
        expected_counts = Counter(
            [("message", label) for label in self.list_labels("step", "nested")]
            + [("question", label) for label in self.list_labels("question")]
            + [("event", label) for label in self.list_labels("event")]
        )
        sink_counts = await self.count_own_values(client, "ledger/sink", ".")
        expected_sink_counts = Counter(self.list_labels("call", "tell"))
        state_counts = await self.count_own_values(client, self.address, ":")
        stage_labels = [f"{self.name}:{index}" for index in range(len(self.stages))]
        try:
            assert await self.handle.get_result() == self.name
        except RunCancelled:
            assert self.cancel_delay is not None
            assert event_counts <= expected_counts and sink_counts <= expected_sink_counts
            assert state_counts in (Counter(), Counter(stage_labels[: self.checkpoint_index + 1]))
        else:
            assert not self.is_cancel_acknowledged
            assert (event_counts, sink_counts) == (expected_counts, expected_sink_counts)
            assert state_counts == Counter(stage_labels)

    async def count_own_values(self, client, address, separator):
        values = await client.call(address, Read())
        return Counter(value for value in values if value.startswith(self.name + separator))


def describe_event(event):
    return event.number, event.kind, event.text, event.value


async def retry_rejected(send_request):
    while True:
        try:
            return await send_request()
        except AgentError as error:
            if REJECTION_TEXT not in str(error):
                raise


class CommitFaults:
    """Delays commits, and rejects writes of the agents that execute runs."""

    def __init__(self, rng, monkeypatch):
        self.pending_rejection_count = 0
        commit = GroupCommitter._commit

        async def commit_with_faults(committer, writes):
            await asyncio.sleep(rng.choice((0, 0, 0, 0.002, 0.01)))
            if self.pending_rejection_count and any(map(can_reject, writes)):
                # The committer repeats a failed batch one write at a time.
                if len(writes) > 1:
                    raise ValueError(REJECTION_TEXT)
                if rng.random() < 0.3:
                    self.pending_rejection_count -= 1
                    raise ValueError(REJECTION_TEXT)
            return await commit(committer, writes)

        monkeypatch.setattr(GroupCommitter, "_commit", commit_with_faults)


def can_reject(write):
    has_changes = write.records or write.effects or write.state
    is_run_agent = write.agent.address.removeprefix("ledger/").isdigit()
    is_eligible = is_run_agent and not (write.is_aborted or write.turn.handler.is_readonly)
    return has_changes and is_eligible


async def inject_faults(cluster, commit_faults, rng):
    for _ in range(FAULT_COUNT):
        await asyncio.sleep(rng.uniform(0.01, 0.15))
        fault = rng.choice(("crash", "drain", "reject"))
        if fault == "reject":
            commit_faults.pending_rejection_count += 3
        else:
            silo = rng.choice(cluster.silos)
            await (cluster.crash_silo(silo) if fault == "crash" else cluster.stop_silo(silo))
            await cluster.add_silo()


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_generated_runs_keep_their_guarantees_under_faults(seed, monkeypatch, store_url):
    rng = random.Random(seed)
    models = [RunModel(f"r{index}", random.Random(rng.random())) for index in range(RUN_COUNT)]
    commit_faults = CommitFaults(random.Random(rng.random()), monkeypatch)
    settings = {"store": store_url, "attempts": 100, "backoff": 0.01}
    async with LocalCluster(create_run_app(), 2, **settings) as cluster:
        client = cluster.client
        async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
            tasks.create_task(inject_faults(cluster, commit_faults, rng))
            for model in models:
                tasks.create_task(model.drive(client))
        commit_faults.pending_rejection_count = 0
        await wait_until_delivered(client)
        for model in models:
            await model.check_invariants(client)
        assert len(await client.list_runs()) == RUN_COUNT
        for silo in cluster.silos:
            dispatcher = silo._get_runtime().dispatcher
            await wait_until(lambda dispatcher=dispatcher: not dispatcher.in_flight_bytes)
