"""Stores what must outlive a worker's stream: its types and subscriptions."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from farro import Agent, Ask, FarroError, handler
from farro.agent_type import AgentType
from farro.subscriptions import Subscription
from farro_autogen.gateway.worker import Worker
from farro_client import Client

_RETENTION_SECONDS = 24 * 3600
_RENEWAL_SECONDS = 3600


@dataclass
class Registrations:
    """A worker's agent types, and its subscriptions by the ids that it gave them."""

    types: list[str] = field(default_factory=list)
    subscriptions: dict[str, Subscription] = field(default_factory=dict)


@dataclass
class LoadRegistrations(Ask[Registrations]):
    """Requests the stored registrations, which are empty for a new worker."""


@dataclass
class SaveRegistrations(Ask[None]):
    """Replaces the stored registrations, and restarts their retention period."""

    registrations: Registrations


@dataclass
class ExpireRegistrations:
    """Deletes the stored registrations."""


class WorkerRecord(Agent[Registrations]):
    """A gRPC gateway's stored record of one worker."""

    @handler(readonly=True)
    async def load_registrations(self, message: LoadRegistrations) -> Registrations:
        return self.state

    @handler
    async def save_registrations(self, message: SaveRegistrations) -> None:
        self.state = message.registrations
        await self.remind("expiry", ExpireRegistrations(), after=_RETENTION_SECONDS)

    @handler
    async def expire_registrations(self, message: ExpireRegistrations) -> None:
        await self.delete()


WORKER_RECORD_TYPE = AgentType("grpc-worker-record", WorkerRecord, idle=60.0)


class WorkerRecords:
    """Calls the `WorkerRecord` of each worker, through `client`."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def load_registrations(self, worker: Worker) -> Registrations:
        return await self._client.call(_format_address(worker), LoadRegistrations())

    async def save_registrations(self, worker: Worker) -> None:
        # A disconnected worker has lost its types, which must not be removed from its record.
        if not worker.is_disconnected:
            registrations = Registrations(sorted(worker.types), dict(worker.subscriptions))
            await self._client.call(_format_address(worker), SaveRegistrations(registrations))

    async def renew_registrations(self, worker: Worker) -> None:
        """Keeps the registrations of `worker` from expiring, until this is cancelled."""
        while True:
            await asyncio.sleep(_RENEWAL_SECONDS)
            with suppress(FarroError):  # Many more renewals precede the expiry.
                await self.save_registrations(worker)


def _format_address(worker: Worker) -> str:
    # A client id may be any text, and so need not be a valid key.
    return f"{WORKER_RECORD_TYPE.name}/{sha256(worker.id.encode()).hexdigest()[:32]}"
