import asyncio

from farro import RawMessage
from harness.terminal_text import ESCAPED_TEXT, UNSAFE_TEXT


async def test_stored_agents_are_listed_inspected_and_deleted(command, client):
    for key in ("a", "b", UNSAFE_TEXT):
        await client.call(f"counter/{key}", RawMessage("Add", {"amount": 3}))
    await client.tell("auditor/a", RawMessage("Check", {"what": UNSAFE_TEXT}))
    listed, paged, report, shown, waiting = await asyncio.gather(
        command("agents", "counter"),
        command("agents", "counter", "--after", UNSAFE_TEXT, "--limit", "1", "--json"),
        command("inspect", "counter/a", "--json"),
        command("inspect", f"counter/{UNSAFE_TEXT}"),
        command("inspect", "auditor/a"),
    )
    assert listed.text.split("\n") == [f"counter/{ESCAPED_TEXT}", "counter/a", "counter/b", ""]
    assert paged.json == ["counter/a"]
    assert (report.json["state"], report.json["is_active"]) == ({"total": 3}, True)
    assert ESCAPED_TEXT in shown.text and '{"total": 3}' in shown.text
    assert "no silo hosts" in waiting.text and "Waiting messages (1)" in waiting.text
    assert "\x1b" not in waiting.text

    assert "type/key" in (await command("delete", "counter/b", "counter")).error_line
    assert (await command("delete", "counter/a")).text == "deleted counter/a\n"
    assert "nothing was stored for conuter/b" in (await command("delete", "conuter/b")).error_line
    assert await client.agents("counter") == [UNSAFE_TEXT, "b"]
    assert await client.call("counter/a", RawMessage("GetTotal")) == 0
