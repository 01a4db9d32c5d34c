"""Ledgers that also execute runs, whose handlers a test writes inline."""

from dataclasses import dataclass
from typing import Any

import farro
from farro import App, RunContext, handler
from harness.ledgers import Ledger, create_inline_message, get_inline_handler
from harness.polling import wait_until


@dataclass
class InlineRun(farro.Run[Any]):
    body: int


class RunLedger(Ledger):
    @handler
    async def execute_run(self, message: InlineRun, run: RunContext) -> Any:
        return await get_inline_handler(message)(self, run)


def create_run_app(cls=RunLedger, **options):
    app = App()
    app.agent("ledger", **options)(cls)
    return app


def start_inline_run(sender, handle, target="ledger/a", **options):
    return sender.start_run(target, create_inline_message(handle, InlineRun), **options)


async def wait_for_state(handle, state):
    async def find_status():
        status = await handle.get_status()
        return status if status.state == state else None

    return await wait_until(find_status)


async def wait_for_request(handle, count=1):
    """Returns the last of the run's pending questions, once it has `count` of them."""

    async def find_request():
        requests = (await handle.get_status()).requests
        return requests[-1] if len(requests) == count else None

    return await wait_until(find_request)


async def wait_until_deactivated(cluster, address="ledger/a"):
    await wait_until(
        lambda: not any(silo._get_runtime().catalog.find(address) for silo in cluster.silos)
    )


async def list_stored_events(handle, after=0):
    return [event async for event in handle.stream_events(after) if event.number]


class Recorder:
    """Step functions that record each real call."""

    def __init__(self):
        self.calls = []

    async def echo(self, value):
        self.calls.append(value)
        return value
