import asyncio
import uuid
from contextlib import AsyncExitStack, aclosing

from article_team import SCRIPT
from scripted_model import ScriptedModel

from farro import AgentId
from farro.ids import format_agent_address
from farro_autogen import RemoteTeam
from farro_cli.processes import SiloProcess
from farro_client import Client
from harness.polling import wait_until

TASK = "Write a short article about farro."
CONVERSATION = AgentId("article_team", "killed")
REQUESTS_PER_RUN = 10
# The writer's first draft, after two speaker selections and the researcher's tool call.
INTERRUPTED_REQUEST_NUMBER = 4


def normalize_messages(messages):
    # A tool call's id is new with each request, so its events are compared only by type.
    return [
        (
            message.source,
            message.type,
            message.content if isinstance(message.content, str) else None,
        )
        for message in messages
    ]


async def test_a_run_survives_a_killed_silo_and_repeats_only_one_request(
    etcd, examples_directory, tmp_path
):
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(
            ScriptedModel(SCRIPT, stall_at=INTERRUPTED_REQUEST_NUMBER)
        )
        flags = ("--etcd", etcd, "--cluster", uuid.uuid4().hex)
        env = {
            "PYTHONPATH": str(examples_directory),
            "OPENAI_BASE_URL": server.url,
            "OPENAI_API_KEY": "-",
        }

        async def start_silo():
            silo = await SiloProcess.start("article_team:app", *flags, cwd=tmp_path, env=env)
            return await stack.enter_async_context(silo)

        silos = {silo.address: silo for silo in await asyncio.gather(start_silo(), start_silo())}
        async with Client(list(silos)) as client:
            await wait_until(
                lambda: sum("article_team" in member.types for member in client.view.members) == 2
            )
            team = RemoteTeam(client, CONVERSATION)
            started = await team.start(TASK)
            async with aclosing(team.events()) as events:
                while (await anext(events)).text != "Farro":  # This is the draft's first token.
                    pass
            owner = client.view.by_incarnation[
                client.view.get_owner(format_agent_address(CONVERSATION))
            ]
        assert len(server.requests) == INTERRUPTED_REQUEST_NUMBER

        await silos.pop(owner.address).kill()
        await wait_until(lambda: len(server.requests) == REQUESTS_PER_RUN + 1, timeout=60)

        async with Client(list(silos)) as client:
            team = RemoteTeam(client, CONVERSATION)
            *_, result = [item async for item in team.join(started)]
            assert len(server.requests) == REQUESTS_PER_RUN + 1
            assert (
                server.requests[INTERRUPTED_REQUEST_NUMBER]
                == server.requests[INTERRUPTED_REQUEST_NUMBER - 1]
            )

            uninterrupted_result = await RemoteTeam(client, "article_team/undisturbed").run(
                task=TASK
            )
            assert len(server.requests) == 2 * REQUESTS_PER_RUN + 1
            assert normalize_messages(await team.transcript()) == normalize_messages(
                uninterrupted_result.messages
            )
            assert normalize_messages(result.messages) == normalize_messages(
                uninterrupted_result.messages
            )
            assert result.stop_reason == uninterrupted_result.stop_reason
