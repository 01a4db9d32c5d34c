"""Farro with its default settings, in each of the configurations that users deploy."""

from contextlib import asynccontextmanager

from farro_cli.bench.app import app
from farro_cli.bench.target import FarroTarget
from farro_cli.bench.temporary_cluster import start_temporary_cluster
from farro_silo import Silo
from harness.postgres import Postgres

AGENT_COUNT = 1000
ACTIVATION_COUNT = 125_000


@asynccontextmanager
async def connect_to_one_silo(directory):
    async with start_temporary_cluster(directory) as client:
        yield FarroTarget(client)


@asynccontextmanager
async def connect_with_postgres(directory):
    with Postgres(wal_segment=16) as postgres:
        async with start_temporary_cluster(directory, store=postgres.get_url()) as client:
            yield FarroTarget(client)


@asynccontextmanager
async def connect_to_two_silos(directory):
    async with start_temporary_cluster(directory, 2) as client:
        yield FarroTarget(client)


@asynccontextmanager
async def connect_in_process(directory):
    async with Silo(app, listen="127.0.0.1:0", store=f"sqlite:///{directory}/state.db") as silo:
        yield FarroTarget(silo.client)
