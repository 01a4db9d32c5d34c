"""Writes the dumps in this directory. It runs only with release 0.1.0 installed:

PYTHONPATH=tests python -m harness.format_1.write_dumps
"""

import asyncio
import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from farro import AgentError
from farro.conversation import StartRun
from farro_autogen import RemoteTeam
from farro_silo import testing
from farro_silo.store import schema
from farro_silo.testing import LocalCluster
from harness.format_1.app import LARGE_TEXT, PROFILE, Append, Order, Remind, SetProfile, create_app
from harness.polling import wait_until
lazy from harness.postgres import Postgres

DIRECTORY = Path(__file__).parent


async def fill_store(url):
    async with LocalCluster(create_app(is_failing=True), 1, store=url) as cluster:
        client = cluster.client
        await client.call("account/profile", SetProfile(PROFILE))
        for text in ("first", LARGE_TEXT):
            await client.call("account/journal", Append(text))
            await client.tell("late/waiting", Append(text))
        await client.call("account/keyed", Append("paid"), idempotency_key="call")
        await client.tell("account/keyed", Append("told"), idempotency_key="tell")
        await client.call("account/clock", Remind("tick"))
        await client.subscribe("news", "late")
        await client.publish("news/event", Append("published"))
        await client.publish("held/held", Append("held"))
        with suppress(AgentError):
            await client.call("account/resumed", Order("account/b", True), idempotency_key="order")
        await client.tell("account/dead", Order("account/a"))
        await wait_until(client.dead_letters)
        await fill_conversations(client)
        await cluster.crash_silo(cluster.silos[0])  # which leaves its row in the store


async def fill_conversations(client):
    def get_team(key):
        return RemoteTeam(client, f"team/{key}")

    async def wait_for_question(team, source):
        async def is_asked():
            question = (await team.status()).question
            return question and question.source == source

        await wait_until(is_asked)

    await get_team("reset").run(task="Before the reset")
    await get_team("reset").reset()
    for key in ("idle", "reset", "failed"):
        with suppress(AgentError):
            await get_team(key).run(task="Go")
    await get_team("article").start("Write")
    await wait_for_question(get_team("article"), "editor")
    await get_team("tool").start("Go")
    await wait_for_question(get_team("tool"), "ann")
    await get_team("tool").answer("first")
    await wait_for_question(get_team("tool"), "bob")
    for agent_type in ("team", "other_team"):
        await client.subscribe("tasks", agent_type)
    await client.publish("tasks/published", StartRun("Go"))
    for agent_type in ("team", "other_team"):
        await wait_for_question(RemoteTeam(client, f"{agent_type}/published"), "editor")
    for task in ("Go", "Next", None):
        await get_team("running").start(task)

    async def is_editor_speaking():
        return len(await get_team("running").transcript()) == 2

    await wait_until(is_editor_speaking)


def write_dump(name, sql):
    (DIRECTORY / f"{name}.sql").write_text(sql)


def main():
    assert schema.FORMAT == 1
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(fill_store(f"sqlite:///{directory}/state.db"))
        with closing(sqlite3.connect(f"{directory}/state.db")) as connection:
            write_dump("sqlite", "\n".join(connection.iterdump()) + "\n")
    testing.find_free_port = testing.free_port  # `Postgres` imports it under its current name
    with Postgres() as server:
        asyncio.run(fill_store(server.get_url()))
        command = ["pg_dump", "--inserts", "--no-owner", "--schema=farro", server.get_url()]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        # Comments, and the commands that only psql understands, are left out.
        write_dump("postgres", re.sub(r"(?m)^(--.*|\\.*)?\n", "", dump))


if __name__ == "__main__":
    main()
