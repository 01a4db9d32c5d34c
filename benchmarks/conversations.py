"""Measures the cost of durable conversations: `python benchmarks/conversations.py`.

Run it on an idle machine. The store is SQLite in the temporary directory, so TMPDIR selects the
disk. Here a turn is one speaker's reply.
"""

import argparse
import asyncio
import random
import resource
import sys
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter
from unittest.mock import patch

import uvloop
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient

from farro import Agent, App, Ask, Journal, handler
from farro_autogen import RemoteTeam, host
from farro_cli.processes import SiloProcess
from farro_client import Client
from farro_silo.store.sqlite import Sqlite
from farro_silo.testing import LocalCluster
from process_memory import read_peak_rss_bytes

MODEL_SECONDS = 1.0
CHUNK_COUNT = 10
TURN_COUNT = 6
HISTORY_LENGTH = 20
TASK = "Begin."

_random = random.Random(0)
_WORDS = ["".join(_random.choices("etaoinshrdlucmfw", k=5)) for _ in range(2000)]


def generate_chunks():
    """Return a random reply of 300 characters. Repeated text would compress too well."""
    return [" ".join(_random.choices(_WORDS, k=5)) + " " for _ in range(CHUNK_COUNT)]


class FakeModel(ReplayChatCompletionClient):
    """A model whose reply takes `seconds`. A streamed reply's first chunk has no delay."""

    def __init__(self, seconds=0.0, on_call=lambda: None):
        super().__init__([])
        self._seconds = seconds
        self._on_call = on_call

    async def create(self, messages, **options):
        self._on_call()
        await asyncio.sleep(self._seconds)
        return self._create_result(generate_chunks())

    async def create_stream(self, messages, **options):
        for chunk in (reply := generate_chunks()):
            yield chunk
            await asyncio.sleep(self._seconds / CHUNK_COUNT)
        yield self._create_result(reply)

    def _create_result(self, reply):
        usage = RequestUsage(prompt_tokens=0, completion_tokens=CHUNK_COUNT)
        return CreateResult(finish_reason="stop", content="".join(reply), usage=usage, cached=False)


def create_team(model, max_turns, stream=False):
    participants = [
        AssistantAgent(name, model, model_client_stream=stream) for name in ("ann", "bob", "cy")
    ]
    return RoundRobinGroupChat(participants, max_turns=max_turns)


app = App()
host(app, "unstreamed", lambda key: create_team(FakeModel(MODEL_SECONDS), TURN_COUNT))
host(app, "streamed", lambda key: create_team(FakeModel(MODEL_SECONDS), TURN_COUNT, stream=True))
host(app, "instant", lambda key: create_team(FakeModel(), HISTORY_LENGTH, stream=True))


@dataclass
class GetPeakMemory(Ask[int]):
    pass


@dataclass
class AppendText(Ask[None]):
    text: str


@app.agent("memory")
class MemoryProbe(Agent):
    """An agent that reports the peak memory of its silo's process."""

    @handler
    async def get_peak_memory(self, message: GetPeakMemory) -> int:
        if sys.platform == "linux":  # There, getrusage would include the parent's peak.
            return read_peak_rss_bytes("self")
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@app.agent("chat")
class Chat(Agent):
    """A native agent that keeps its history in a journal, to compare with a hosted team."""

    history = Journal(str)

    @handler
    async def append_text(self, message: AppendText) -> None:
        self.history.append(message.text)


@asynccontextmanager
async def connect_to_silo_process(directory):
    env = {"PYTHONPATH": str(Path(__file__).resolve().parent)}
    async with (
        await SiloProcess.start("conversations:app", cwd=directory, env=env) as silo,
        Client(silo.address) as client,
    ):
        yield client


@asynccontextmanager
async def host_team_in_process(team_factory):
    team_app = App()
    host(team_app, "team", team_factory)
    async with LocalCluster(team_app, silos=1) as cluster:
        yield cluster.client


async def time_concurrent_runs(teams):
    started_at = perf_counter()
    results = await asyncio.gather(*(team.run(task=TASK) for team in teams))
    assert {len(result.messages) for result in results} == {TURN_COUNT + 1}
    return perf_counter() - started_at


async def measure_concurrency(team_count):
    print(f"{team_count:,} concurrent three-agent conversations, of {TURN_COUNT} turns each")
    print(f"  ideal: {TURN_COUNT * MODEL_SECONDS:.1f} s")
    for agent_type in ("unstreamed", "streamed"):
        plain_seconds = await time_concurrent_runs(
            create_team(FakeModel(MODEL_SECONDS), TURN_COUNT, stream=agent_type == "streamed")
            for _ in range(team_count)
        )
        with tempfile.TemporaryDirectory() as directory:
            async with connect_to_silo_process(directory) as client:
                initial_bytes = await client.call("memory/silo", GetPeakMemory())
                hosted_seconds = await time_concurrent_runs(
                    RemoteTeam(client, f"{agent_type}/{key}") for key in range(team_count)
                )
                peak_bytes = await client.call("memory/silo", GetPeakMemory())
        print(
            f"  {agent_type} replies: one silo {hosted_seconds:.1f} s,"
            f" plain AgentChat {plain_seconds:.1f} s; the silo's peak memory"
            f" {peak_bytes / 2**20:.0f} MiB, from {initial_bytes / 2**20:.0f} MiB"
        )


async def measure_turn_cost(sample_count):
    """Time each turn from one call of a zero-latency model to the next."""
    call_times, durations_by_mode = [], {"plain AgentChat": [], "hosted": []}

    def create_timed_team(key):
        model = FakeModel(on_call=lambda: call_times.append(perf_counter()))
        return create_team(model, HISTORY_LENGTH + 3)

    async with host_team_in_process(create_timed_team) as client:
        for key in range(sample_count):
            # The two modes alternate, so that a temporary slowdown affects both.
            teams = create_timed_team(key), RemoteTeam(client, f"team/{key}")
            for durations, team in zip(durations_by_mode.values(), teams, strict=True):
                call_times.clear()
                await team.run(task=TASK)
                intervals = pairwise(call_times[HISTORY_LENGTH - 1 :])
                durations += [end - start for start, end in intervals]
    print(f"A turn at {HISTORY_LENGTH} turns of history, with the caller in the silo's process")
    for mode, durations in durations_by_mode.items():
        print(f"  {mode}: {format_percentiles(durations)}")
    overhead = median(durations_by_mode["hosted"]) - median(durations_by_mode["plain AgentChat"])
    print(f"  durability adds {overhead * 1000:.2f} ms; the goal is at most 5 ms")


async def measure_first_token(sample_count):
    async def time_first_token(client, key):
        started_at, latency = perf_counter(), None
        async for item in RemoteTeam(client, f"instant/{key}").run_stream(task=TASK):
            if latency is None and isinstance(item, ModelClientStreamingChunkEvent):
                latency = perf_counter() - started_at
        return latency

    print("Time to the first token, from another process, with a zero-latency model")
    keys = range(2 * sample_count)
    with tempfile.TemporaryDirectory() as directory:
        async with connect_to_silo_process(directory) as client:
            first_latency = await time_first_token(client, "a")
            new_latencies = [await time_first_token(client, key) for key in keys]
            warm_latencies = [await time_first_token(client, key) for key in keys[:sample_count]]
        async with connect_to_silo_process(directory) as client:
            await time_first_token(client, "b")
            cold_latencies = [await time_first_token(client, key) for key in keys[sample_count:]]
    print(f"  a new silo's first conversation: {first_latency * 1000:.1f} ms")
    print(f"  a new conversation: {format_percentiles(new_latencies)}")
    print(f"  cold, with {HISTORY_LENGTH} turns in the store: {format_percentiles(cold_latencies)}")
    print(f"  warm, with {HISTORY_LENGTH} turns in memory: {format_percentiles(warm_latencies)}")


async def measure_bytes_written(lengths):
    """Count every value in the rows of every commit, excluding SQLite's own pages and indexes."""
    total_bytes, totals_by_turn = 0, []
    original_transact = Sqlite.transact

    async def count_and_transact(database, steps):
        nonlocal total_bytes
        total_bytes += sum(get_size(value) for _, rows in steps for row in rows for value in row)
        await original_transact(database, steps)

    def print_and_reset(label):
        cells = []
        for length in lengths:
            # A mean over the second half of the turns includes any occasional rewrite.
            midpoint = length // 2
            mean = (totals_by_turn[length] - totals_by_turn[midpoint]) / (length - midpoint)
            cells.append(f"{mean:,.0f} at {length:,}")
        print(f"  {label}: {', '.join(cells)}")
        totals_by_turn.clear()

    print("Bytes written per turn of 300 characters, by the conversation's length in turns")
    turn_count = max(lengths) + 1
    with patch.object(Sqlite, "transact", count_and_transact):
        model = FakeModel(on_call=lambda: totals_by_turn.append(total_bytes))
        async with host_team_in_process(lambda key: create_team(model, turn_count)) as client:
            await RemoteTeam(client, "team/long").run(task=TASK)
        print_and_reset("a hosted team")
        async with LocalCluster(app, silos=1) as cluster:
            for _ in range(turn_count):
                totals_by_turn.append(total_bytes)
                await cluster.client.call("chat/long", AppendText("".join(generate_chunks())))
        print_and_reset("a native agent's journal")


def get_size(value):
    """Return the size in bytes of a column's value."""
    if isinstance(value, str):
        return len(value.encode())
    return len(value) if isinstance(value, bytes | bytearray | memoryview) else 8


def format_percentiles(durations):
    p95 = quantiles(durations, n=20, method="inclusive")[-1]
    return f"median {median(durations) * 1000:.2f} ms, 95th percentile {p95 * 1000:.2f} ms"


async def main(is_smoke_test):
    sample_count = 3 if is_smoke_test else 50
    await measure_turn_cost(sample_count)
    await measure_first_token(sample_count)
    await measure_bytes_written((10, 100) if is_smoke_test else (10, 100, 1000))
    # This runs last, because collecting its garbage would slow the other measurements.
    await measure_concurrency(10 if is_smoke_test else 1000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use small sizes, as a smoke test")
    uvloop.run(main(parser.parse_args().small))
