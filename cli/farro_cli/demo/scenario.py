"""The demo's steps, and the progress that it prints."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

from rich.console import Console

from farro import FarroError, TopicId
from farro_cli.demo import agents
from farro_cli.demo.agents import AddNote, Check, Finished, GetNotes, GetValues
from farro_cli.processes import SiloProcess
from farro_client import Client
from farro_silo.testing import LocalEtcd

_START_VALUE = 10
_SILO_COUNT = 3
_KEY = "demo"
_MODIFIER, _CHECKER, _ARCHIVIST = (
    f"{name}/{_KEY}" for name in ("modifier", "checker", "archivist")
)
_TIMEOUT_SECONDS = 120.0

_print_markup = Console(highlight=False, soft_wrap=True).print


async def run_scenario() -> None:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await _run_steps()
    except TimeoutError as error:
        raise FarroError(
            str(error) or f"the demo didn't finish within {_TIMEOUT_SECONDS:g} s"
        ) from None


async def _run_steps() -> None:
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="farro-demo-"))
        etcd_url = stack.enter_context(LocalEtcd()).url if shutil.which("etcd") else None
        silos_label = f"{_SILO_COUNT} silo processes" if etcd_url else "a silo"

        _print_heading(f"1. Start {'etcd and ' if etcd_url else ''}{silos_label}")
        async with _start_cluster("app", directory, etcd_url) as client:
            if not etcd_url:
                _print_markup("   [dim]With etcd on PATH, the demo runs on several.")
            _print_heading(
                f"2. Two agents count down over the topic {agents.COUNTDOWN_TOPIC}/{_KEY}"
            )
            await _count_down(client)
            _print_heading("3. Leave a note for an agent whose type no silo hosts")
            await client.tell(_ARCHIVIST, AddNote("sent before the restart"))
            message_count = (await client.backlog()).waiting["archivist"]
            archivist = _format_agent(client, _ARCHIVIST)
            _print_markup(f"   {archivist} has {message_count} message waiting in the store")

        _print_heading(f"4. Stop everything, and start {silos_label} again, now with that type")
        async with _start_cluster("later_app", directory, etcd_url) as client:
            _print_heading("5. The state and the note survived")
            await _print_restored_state(client)
    _print_markup("\nNext, host your own agents: [bold]farro silo MODULE:APP")


@asynccontextmanager
async def _start_cluster(
    app_name: str, directory: str, etcd_url: str | None
) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:

        async def start_silo(name: str) -> SiloProcess:
            flags = (f"--name={name}", f"--etcd={etcd_url or ''}")
            silo = await SiloProcess.start(f"{agents.__name__}:{app_name}", *flags, cwd=directory)
            return await stack.enter_async_context(silo)

        names = [f"silo-{index + 1}" for index in range(_SILO_COUNT if etcd_url else 1)]
        results = await asyncio.gather(*map(start_silo, names), return_exceptions=True)
        for name, silo in zip(names, results, strict=True):
            if isinstance(silo, BaseException):
                raise silo
            _print_markup(f"   [green]{name}[/] at {silo.address}, process {silo.pid}")
            seed = silo.address
        # Empty, so that the user's variables for a real cluster don't apply.
        client = await stack.enter_async_context(Client(seed, token="", tls_ca=""))
        # The demo prints each agent's owner, so the view must have all the silos.
        await client.router.wait_until(
            lambda: sum("checker" in member.types for member in client.view.members) >= len(names)
        )
        yield client


async def _count_down(client: Client) -> None:
    topic = TopicId(agents.COUNTDOWN_TOPIC, _KEY)
    modifier, checker = _format_agent(client, _MODIFIER), _format_agent(client, _CHECKER)
    final_value, value = None, _START_VALUE
    async with client.listen(topic, Check, Finished) as events:
        await client.publish(topic, Check(value))
        # Each agent's silo forwards its own events, so Finished can arrive before the last Check.
        while value != final_value:
            event = await anext(events)
            if isinstance(event.message, Finished):
                final_value = event.message.value
            elif isinstance(event.message, Check) and event.sender:
                result = event.message.value
                _print_markup(f"   {checker} passes {value:2}   {modifier} makes it [bold]{result}")
                value = result
    _print_markup(f"   {checker} sees {final_value}, and [bold]ends the countdown")


async def _print_restored_state(client: Client) -> None:
    values = await client.call(_CHECKER, GetValues())
    _print_markup(
        f"   {_format_agent(client, _CHECKER)} remembers [bold]{' '.join(map(str, values))}"
    )
    while not (notes := await client.call(_ARCHIVIST, GetNotes())):
        await asyncio.sleep(0.05)  # a call may overtake a stored message
    _print_markup(f'   {_format_agent(client, _ARCHIVIST)} received [bold]"{notes[0]}"')


def _format_agent(client: Client, agent: str) -> str:
    """Returns markup for `agent`, with the name of its owner if there are several silos."""
    view = client.view
    if (owner := view.get_owner(agent)) and len(view.members) > 1:
        return f"[cyan]{agent}[/] on [green]{view.by_incarnation[owner].name}[/]"
    return f"[cyan]{agent}[/]"


def _print_heading(text: str) -> None:
    _print_markup(f"\n[bold]{text}")
