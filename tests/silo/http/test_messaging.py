import codecs
from urllib.parse import quote

import pytest
from yarl import URL

from harness.http_responses import fetch_json
from harness.polling import wait_until
from harness.web_shop import GetTotal


async def test_call_repeated_on_any_silo_with_idempotency_key_runs_once(cluster, open_session):
    for silo in cluster.silos * 2:
        request = open_session(silo).post(
            "/v1/agents/counter/a/Add", json={"amount": 2}, headers={"Idempotency-Key": "k"}
        )
        assert await fetch_json(request) == 2
    assert await fetch_json(open_session(silo).post("/v1/agents/counter/a/GetTotal")) == 2


@pytest.mark.parametrize("key", ["a/b", "a%2Fb", "{x}", "é 🌾?#+", "\0\n", ".."])
async def test_url_can_address_any_agent_key(session, key):
    path = "-/RunAction?key=.." if key == ".." else f"{quote(key, safe='')}/RunAction"
    url = URL(f"/v1/agents/scripted/{path}", encoded=True)
    assert await fetch_json(session.post(url, json={"action": "none"})) == key


@pytest.mark.parametrize(
    "body", [codecs.BOM_UTF8 + '{"key":\r\n"é"}\r\n'.encode(), ' {"key":"é"}'.encode("utf-16")]
)
async def test_body_with_byte_order_mark_or_in_utf16_is_decoded(session, body):
    reply = await fetch_json(session.post("/v1/agents/echo/a/AllFieldTypes", data=body))
    assert reply["key"] == "é"


async def test_tells_events_and_cloud_events_are_delivered_once(cluster, session):
    attributes = {"specversion": "1.0", "id": "1", "source": "a", "type": "com.example.Add"}
    structured_event = {**attributes, "data": {"amount": 100}}
    structured_headers = {"Content-Type": "application/cloudevents+json"}
    binary_headers = {f"ce-{name}": value for name, value in {**attributes, "id": "2"}.items()}
    for path, body, headers in [
        ("/v1/inboxes/counter/a/Add", {"amount": 1}, {}),
        ("/v1/topics/sales/a/Add", {"amount": 10}, {}),
        ("/v1/events", structured_event, structured_headers),
        ("/v1/events", structured_event, structured_headers),  # This duplicate is dropped.
        ("/v1/events", {"amount": 1000}, binary_headers),
    ]:
        await fetch_json(session.post(path, json=body, headers=headers), 202)

    async def has_expected_total():
        return await cluster.client.call("counter/a", GetTotal()) == 1111

    await wait_until(has_expected_total)
    assert (await fetch_json(session.post("/v1/events", json={}), 400))["path"] == "specversion"
