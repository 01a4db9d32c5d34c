"""The agents that the failure cases call."""

import asyncio
import time
from dataclasses import dataclass

from farro import Agent, App, Ask, handler
from farro_silo.system_grains.benchmark import Add, CounterGrain, CounterState


@dataclass
class RunJob(Ask[int]):
    sleep_seconds: float = 0.0
    blocking_seconds: float = 0.0


@dataclass
class Scatter(Ask[None]):
    key_count: int


class Worker(Agent[CounterState]):
    """An agent that counts its jobs, which may sleep or block the event loop, and sends tells."""

    @handler
    async def run_job(self, message: RunJob) -> int:
        self.state.value += 1
        if message.blocking_seconds:
            time.sleep(message.blocking_seconds)
        await asyncio.sleep(message.sleep_seconds)
        return self.state.value

    @handler
    async def scatter_tells(self, message: Scatter) -> None:
        for key in range(message.key_count):
            await self.tell(f"consumer/{key}", Add(1))


app = App()
app.agent("counter")(CounterGrain)
app.agent("worker")(Worker)

app_with_consumer = App()
app_with_consumer.agent("counter")(CounterGrain)
app_with_consumer.agent("worker")(Worker)
app_with_consumer.agent("consumer")(CounterGrain)
