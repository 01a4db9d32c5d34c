"""The management endpoints, which operators, the dashboard and monitors use."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web

from farro import FarroError
from farro.management import LATENCY_BOUNDS
from farro_client.cluster_status import fetch_silo_statuses
from farro_silo.http import openapi, requests
from farro_silo.http.backend import Backend
from farro_silo.http.requests import create_json_response
from farro_silo.http.ttl_cache import TtlCache

_MAX_LISTED_SUBSCRIPTIONS = 500


class _DeadLetterFilter(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a replay request, which selects the dead letters to replay."""

    target: str | None = None
    numbers: list[Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]] | None = None
    fresh: bool = False


class AdminHandlers:
    """The handlers that report on the cluster, and manage agents and their messages."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._client = backend.client
        self._silo_status_cache = TtlCache(partial(fetch_silo_statuses, self._client), max_ttl=1.0)

    async def get_cluster_status(self, request: web.Request) -> web.Response:
        silos, agent_types, subscriptions, backlog = await asyncio.gather(
            self._silo_status_cache.get_value(),
            self._backend.fetch_types(),
            self._backend.subscription_cache.get_value(),
            self._backend.backlog_cache.get_value(),
        )
        return create_json_response(
            {
                "silos": silos,
                "types": [replace(record, handlers=[], definitions={}) for record in agent_types],
                "subscriptions": subscriptions[:_MAX_LISTED_SUBSCRIPTIONS],
                "subscription_count": len(subscriptions),
                "backlog": backlog,
                "latency_bounds": LATENCY_BOUNDS,
            }
        )

    async def list_agents(self, request: web.Request) -> web.Response:
        keys = await self._client.agents(
            request.match_info["type"],
            after=request.query.get("after", ""),
            limit=requests.parse_limit(request),
        )
        return create_json_response(keys)

    async def inspect_agent(self, request: web.Request) -> web.Response:
        report = await self._client.inspect(requests.parse_agent_address(request))
        return create_json_response(report)

    async def delete_agent(self, request: web.Request) -> web.Response:
        await self._client.delete(requests.parse_agent_address(request))
        return web.Response(status=204)

    async def list_waiting_messages(self, request: web.Request) -> web.Response:
        messages = await self._client.list_waiting_messages(
            requests.parse_agent_address(request),
            after=requests.parse_query_number(request, "after", int) or 0,
            limit=requests.parse_limit(request),
        )
        return create_json_response(messages)

    async def remove_waiting_message(self, request: web.Request) -> web.Response:
        address, number = requests.parse_agent_address(request), int(request.match_info["number"])
        if not await self._client.remove_waiting_message(address, number):
            raise web.HTTPNotFound(text=f"the inbox of {address} has no message {number}")
        return web.Response(status=204)

    async def list_dead_letters(self, request: web.Request) -> web.Response:
        dead_letters = await self._client.dead_letters(
            request.query.get("target"),
            after=requests.parse_query_number(request, "after", int) or 0,
            limit=requests.parse_limit(request),
        )
        return create_json_response(dead_letters)

    async def replay_dead_letters(self, request: web.Request) -> web.Response:
        selection = await requests.read_object(request, _DeadLetterFilter)
        replayed_count = await self._client.replay_dead_letters(
            selection.target, numbers=selection.numbers, fresh=selection.fresh
        )
        return create_json_response(replayed_count)

    async def get_openapi_document(self, request: web.Request) -> web.Response:
        agent_types = await self._backend.fetch_types()
        document = openapi.build_document(agent_types, self._backend.requires_token)
        return create_json_response(document)

    async def get_metrics(self, request: web.Request) -> web.Response:
        # Imported here so that a silo that is never scraped does not load prometheus_client.
        from farro_silo.http.metrics import CONTENT_TYPE, render_metrics

        try:
            backlog = await self._backend.backlog_cache.get_value()
        except FarroError:
            backlog = None  # The other metrics matter most while the store is unavailable.
        body = render_metrics(self._backend.get_runtime(), backlog)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})
