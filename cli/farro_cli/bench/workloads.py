"""The workloads. They run on any target that has the required methods, including other systems."""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import Any

from farro_cli.bench.timing import Measurement, Operation, measure_latency, measure_throughput

CALLER_COUNT = 256
_WARM_UP_FRACTION = 0.2

SMALL_TEXT = secrets.token_hex(50)
LARGE_TEXT = secrets.token_hex(32 * 1024)


@dataclass(frozen=True)
class WorkloadSize:
    """The scale of a workload: its duration, and how many agents it uses."""

    seconds: float = 1.0
    agents: int = 1000
    activations: int = 100_000
    """The maximum number of agents that one run may create."""

    def list_keys(self) -> list[str]:
        return [str(index) for index in range(self.agents)]

    def generate_new_keys(self) -> Iterator[str]:
        return map(f"{secrets.token_hex(4)}-{{}}".format, range(self.activations))


@dataclass(frozen=True)
class Workload:
    """A named measurement that `run` takes of a target."""

    name: str
    required_method: str
    """The name of the target's method that the workload requires."""
    run: Callable[[Any, WorkloadSize], Awaitable[Measurement]]


async def _activate_agents(operation: Operation, keys: list[str]) -> None:
    await measure_throughput(operation, iter(keys), 600, CALLER_COUNT)


async def _run_latency_workload(operation: Operation, size: WorkloadSize) -> Measurement:
    await _activate_agents(operation, size.list_keys())
    await measure_latency(operation, cycle(size.list_keys()), _WARM_UP_FRACTION * size.seconds)
    return await measure_latency(operation, cycle(size.list_keys()), size.seconds)


async def _run_rate_workload(
    operation: Operation, keys: list[str], size: WorkloadSize
) -> Measurement:
    await _activate_agents(operation, keys)
    await measure_throughput(operation, cycle(keys), _WARM_UP_FRACTION * size.seconds, CALLER_COUNT)
    return await measure_throughput(operation, cycle(keys), size.seconds, CALLER_COUNT)


async def _run_tell_workload(target: Any, size: WorkloadSize) -> Measurement:
    """Measures tells from the first send until every agent has committed all of its messages."""

    async def send_tells(tells_per_agent: int) -> Measurement:
        started_at = perf_counter()
        sent = await measure_throughput(
            target.tell, iter(size.list_keys() * tells_per_agent), size.seconds, CALLER_COUNT
        )
        while not await target.has_handled_all():
            await asyncio.sleep(0.005)
        return Measurement(sent.count, sent.count / (perf_counter() - started_at))

    await send_tells(1)
    # On a system whose sends don't block, a longer burst would only grow the backlog.
    return await send_tells(math.ceil(10 * size.seconds))


def _bind_echo(target: Any, text: str = SMALL_TEXT) -> Operation:
    return lambda key: target.echo(key, text)


def _bind_relay(target: Any) -> Operation:
    return partial(target.relay, text=SMALL_TEXT)


WORKLOADS = (
    Workload(
        "call latency", "echo", lambda target, size: _run_latency_workload(_bind_echo(target), size)
    ),
    Workload(
        "calls/s",
        "echo",
        lambda target, size: _run_rate_workload(_bind_echo(target), size.list_keys(), size),
    ),
    Workload(
        "64 KiB call latency",
        "echo",
        lambda target, size: _run_latency_workload(_bind_echo(target, LARGE_TEXT), size),
    ),
    Workload(
        "agent-to-agent latency",
        "relay",
        lambda target, size: _run_latency_workload(_bind_relay(target), size),
    ),
    Workload(
        "agent-to-agent calls/s",
        "relay",
        lambda target, size: _run_rate_workload(_bind_relay(target), size.list_keys(), size),
    ),
    Workload(
        "committing call latency",
        "add",
        lambda target, size: _run_latency_workload(target.add, size),
    ),
    Workload(
        "committing calls/s",
        "add",
        lambda target, size: _run_rate_workload(target.add, size.list_keys(), size),
    ),
    Workload(
        "one agent's committing calls/s",
        "add",
        lambda target, size: _run_rate_workload(target.add, ["0"], size),
    ),
    Workload("tells/s", "tell", _run_tell_workload),
    # These come last, as they leave many activations in memory.
    Workload(
        "activation latency",
        "echo",
        lambda target, size: measure_latency(
            _bind_echo(target), size.generate_new_keys(), size.seconds
        ),
    ),
    Workload(
        "activations/s",
        "echo",
        lambda target, size: measure_throughput(
            _bind_echo(target), size.generate_new_keys(), size.seconds, CALLER_COUNT
        ),
    ),
)
