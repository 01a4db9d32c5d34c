import asyncio

import aiohttp
import pytest

from farro_client.credentials import derive_client_token
from farro_silo import Silo
from farro_silo.http import routes
from harness.http_responses import fetch_json
from harness.polling import wait_until
from harness.web_shop import create_extended_app

ADD_PATH = "/v1/agents/counter/a/Add"
SECRET = "a-secret-of-some-length"


async def test_api_routes_require_token_and_health_checks_do_not(start_cluster, open_session):
    cluster = await start_cluster(secret=SECRET)
    session = open_session(cluster.silos[0])
    for path in ("/metrics", "/openapi.json", "/v1/cluster", "/v1/agents/counter/a"):
        await fetch_json(session.get(path), 401)
    for path in (ADD_PATH, "/mcp"):
        await fetch_json(session.post(path), 401)
    assert [(await session.get(path)).status for path in ("/healthz", "/readyz")] == [200, 200]
    headers = {"Authorization": f"Bearer {derive_client_token(SECRET)}"}
    assert await fetch_json(session.post(ADD_PATH, json={"amount": 1}, headers=headers)) == 1


@pytest.mark.parametrize("headers", [{"Origin": "https://a.example"}, {"Host": "a.example"}])
async def test_request_with_foreign_origin_or_host_is_rejected(session, headers):
    await fetch_json(session.post(ADD_PATH, json={"amount": 1}, headers=headers), 403)
    await fetch_json(session.get("/", headers=headers), 403)


async def test_draining_silo_is_not_ready_and_completes_requests_in_flight(cluster, session):
    draining_silo = cluster.silos[0]
    remote_key = next(
        key
        for key in map(str, range(99))
        if cluster.silo_of(f"scripted/{key}") is not draining_silo
    )
    request = session.post(
        f"/v1/agents/scripted/{remote_key}/RunAction", json={"action": "sleep", "seconds": 1.5}
    )
    slow_call = asyncio.create_task(fetch_json(request))
    await wait_until(lambda: cluster.silo_of(f"scripted/{remote_key}").activations)
    stop_task = asyncio.create_task(cluster.stop_silo(draining_silo))
    await wait_until(lambda: draining_silo not in cluster.silos)
    await fetch_json(session.get("/readyz"), 503)
    assert (await session.get("/healthz")).status == 200
    assert await slow_call == remote_key
    await stop_task


async def test_request_waits_for_joining_silo_until_timeout(monkeypatch, tmp_path):
    address, may_join = asyncio.Future(), asyncio.Event()
    join_at_startup = Silo._join_at_startup

    async def join_when_allowed(silo, services):
        address.set_result(services.address)
        await may_join.wait()
        await join_at_startup(silo, services)

    monkeypatch.setattr(Silo, "_join_at_startup", join_when_allowed)
    silo = Silo(create_extended_app(), listen="127.0.0.1:0", store=f"sqlite:///{tmp_path}/state.db")
    start_task = asyncio.create_task(silo.start())
    try:
        async with aiohttp.ClientSession(f"http://{await address}") as session:
            monkeypatch.setattr(routes, "STARTUP_WAIT_SECONDS", 0.01)
            await fetch_json(session.post(ADD_PATH, json={"amount": 1}), 503)
            monkeypatch.setattr(routes, "STARTUP_WAIT_SECONDS", 60)
            call = asyncio.create_task(fetch_json(session.post(ADD_PATH, json={"amount": 1})))
            await fetch_json(session.get("/readyz"), 503)
            assert not (await asyncio.wait([call], timeout=0.1))[0]
            may_join.set()
            assert await call == 1
    finally:
        may_join.set()
        await start_task
        await silo.stop()


async def test_request_waits_for_fenced_silo_to_rejoin(start_cluster, open_session, monkeypatch):
    silo = (await start_cluster()).silos[0]
    is_rejoining, may_join = asyncio.Event(), asyncio.Event()
    join_cluster = silo._join_cluster

    async def join_when_allowed(*arguments, **options):
        is_rejoining.set()
        await may_join.wait()
        await join_cluster(*arguments, **options)

    monkeypatch.setattr(silo, "_join_cluster", join_when_allowed)
    session, incarnation = open_session(silo), silo._incarnation.id
    await silo._get_services().store.fence.fence(incarnation, incarnation)
    await is_rejoining.wait()
    monkeypatch.setattr(routes, "STARTUP_WAIT_SECONDS", 0.01)
    await fetch_json(session.post(ADD_PATH, json={"amount": 1}), 503)
    monkeypatch.setattr(routes, "STARTUP_WAIT_SECONDS", 60)
    call = asyncio.create_task(fetch_json(session.post(ADD_PATH, json={"amount": 1})))
    assert not (await asyncio.wait([call], timeout=0.1))[0]
    may_join.set()
    assert await asyncio.wait_for(call, 20) == 1
