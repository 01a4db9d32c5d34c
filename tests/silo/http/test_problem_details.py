import pytest

from harness.http_responses import fetch_json

ADD_PATH = "/v1/agents/counter/a/Add"


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_fields"),
    [
        (ADD_PATH, '{"amount":"1"}', 400, {"title": "InvalidMessage", "path": "amount"}),
        (ADD_PATH, '{"amount":1,"amuont":1}', 400, {"path": "amuont"}),
        (ADD_PATH, "{", 400, {}),
        (ADD_PATH, "[]", 400, {}),
        (f"{ADD_PATH}?timeout=soon", "{}", 400, {}),
        (
            "/v1/agents/echo/a/AllFieldTypes",
            '{"key":"","basket":{"lines":[{}]}}',
            400,
            {"path": "basket.lines[0].name"},
        ),
        ("/v1/inboxes/counter/a/Add", '{"amount":5000}', 400, {"path": "amount"}),
        ("/v1/topics/sales/a/Add", "{", 400, {}),
        ("/v1/agents/counter/a/Subtract", "{}", 404, {"title": "NoHandler"}),
        ("/v1/agents/unhosted/a/Add", "{}", 404, {"title": "UnknownAgentType"}),
        ("/v1/agents/farro.registry/default/Declare", '{"types":[]}', 404, {}),
        ("/v1/inboxes/farro.registry/default/Declare", '{"types":[]}', 404, {}),
        ("/v1/nothing", "", 404, {}),
        ("/metrics", "", 405, {}),
        pytest.param(ADD_PATH, " " * 17_000_000, 413, {}, id="oversized body"),
        ("/v1/agents/scripted/a/RunAction?timeout=0.1", '{"action":"sleep","seconds":9}', 504, {}),
    ],
)
async def test_failed_request_returns_problem_details_with_matching_status(
    session, path, body, expected_status, expected_fields
):
    problem = await fetch_json(session.post(path, data=body), expected_status)
    assert problem.items() >= {**expected_fields, "status": expected_status}.items()
    assert await fetch_json(session.post(ADD_PATH, json={"amount": 1})) == 1


async def test_traceback_is_logged_and_omitted_from_response(session, caplog):
    request = session.post("/v1/agents/scripted/a/RunAction", json={"action": "raise"})
    assert await fetch_json(request, 500) == {
        "title": "AgentError",
        "status": 500,
        "detail": "ValueError: handler failed",
        "error": "ValueError",
    }
    assert "web_shop.py" in caplog.text
