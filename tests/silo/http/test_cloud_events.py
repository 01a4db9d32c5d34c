"""How a CloudEvent's attributes select its topic and its message, and identify a duplicate."""

import pytest

from harness.http_responses import fetch_json
from harness.polling import wait_until
from harness.web_shop import GetTotal


def post_event(session, amount=1, **attributes):
    attributes = {"specversion": "1.0", "id": "1", "source": "a", **attributes}
    headers = {f"ce-{name}": value for name, value in attributes.items()}
    return session.post("/v1/events", json={"amount": amount}, headers=headers)


async def wait_for_total(cluster, key, expected_total):
    async def has_expected_total():
        return await cluster.client.call(f"counter/{key}", GetTotal()) == expected_total

    await wait_until(has_expected_total)


async def test_message_name_ignores_case_version_and_file_extension(cluster, session):
    await cluster.client.subscribe("com.example.add.v2", "counter")
    events = [
        {"type": "com.example.add.v2"},
        {"type": "sales", "dataschema": "https://example.com/schemas/Add.json"},
        {"type": "sales", "dataschema": "https://example.com/add/1.0.2?format=full"},
        {"type": "sales", "dataschema": "https://example.com/all.json#/$defs/Add"},
        {"type": "com.example.Add", "dataschema": "https://example.com/schemas/ids/17"},
    ]
    for index, attributes in enumerate(events):
        await fetch_json(post_event(session, id=str(index), **attributes), 202)
    await wait_for_total(cluster, "a", len(events))


async def test_event_reaches_later_subscriber(cluster, session):
    await fetch_json(post_event(session, type="com.example.add.v2"), 202)
    await cluster.client.subscribe("com.example.add.v2", "counter")
    await wait_for_total(cluster, "a", 1)


async def test_event_that_no_subscriber_handles_is_rejected_with_cause(session):
    problem = await fetch_json(post_event(session, type="sales"), 404)
    assert problem["title"] == "NoHandler"
    assert "(counter)" in problem["detail"] and "Add" in problem["detail"]


@pytest.mark.parametrize("duplicate_amount", [1, 5])
async def test_source_and_id_alone_identify_duplicate(
    cluster, session, open_session, duplicate_amount
):
    other_session = open_session(cluster.silos[1])
    await fetch_json(post_event(session, type="com.example.Add", subject="b"), 202)
    for amount, event_id in [(duplicate_amount, "1"), (100, "2")]:
        request = post_event(other_session, amount, type="com.example.Add", id=event_id)
        await fetch_json(request, 202)
    await wait_for_total(cluster, "b", 1)
    await wait_for_total(cluster, "a", 100)


async def test_header_is_unquoted_and_then_percent_decoded(cluster, session):
    request = post_event(session, type='"com.example.Add"', subject=r'"a \"b\" %C3%A9"')
    await fetch_json(request, 202)
    await wait_for_total(cluster, 'a "b" é', 1)
    await fetch_json(post_event(session, type="com.example.Add", subject="%C0%A0"), 400)
