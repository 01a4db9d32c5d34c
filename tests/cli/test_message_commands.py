import asyncio
import json

from farro import RawMessage
from harness.polling import wait_until
from harness.terminal_text import ESCAPED_TEXT, UNSAFE_TEXT


async def test_calls_tells_and_events_reach_the_agent_once_per_key(command, client):
    key_flags = ("--idempotency-key", "k")
    await client.call("counter/a", RawMessage("Add", {"amount": 1}), idempotency_key="k")
    assert (await command("call", "counter/a", "Add", '{"amount": 1}', *key_flags)).json == 1
    tell_result, publish_result = await asyncio.gather(
        command("tell", "counter/a", "Add", "-", stdin=b'{"amount": 10}'),
        command("publish", "sales/a", "Add", '{"amount": 100}'),
    )
    assert tell_result.text == publish_result.text == ""

    async def has_full_total():
        return await client.call("counter/a", RawMessage("GetTotal")) == 111

    await wait_until(has_full_total)


async def test_replies_are_exact_json_and_errors_are_one_escaped_line(
    command, silo, work_directory
):
    (work_directory / "env").write_text(f"FARRO_SILO={silo.address}")
    value = [UNSAFE_TEXT, "é", 2**64 - 1, -(2**63), 0.1, None]
    echoed, streamed, without_body, failed, overflowed, timed_out = await asyncio.gather(
        command("call", "probe/a", "Echo", json.dumps({"value": value})),
        command("call", "probe/a", "StreamCharacters", '{"word": "né"}', "--stream"),
        command("call", "counter/a", "GetTotal", "--env-file", "env", FARRO_SILO=None),
        command("call", "probe/a", "RequireFile", json.dumps({"file": f"{UNSAFE_TEXT}\nmore"})),
        command("call", "probe/a", "Echo", json.dumps({"value": 2**64})),
        command("call", "probe/b", "WaitForFile", '{"file": "never"}', "--timeout", "0.1"),
    )
    assert echoed.json == value and echoed.stdout.strip().isprintable()
    assert streamed.text == '"n"\n"é"\n'
    assert without_body.json == 0
    assert failed.error_line == rf"farro: LookupError: {ESCAPED_TEXT}\nmore"
    assert "value" in overflowed.error_line and "64-bit" in overflowed.error_line
    assert "probe/b" in timed_out.error_line


async def test_bodies_and_env_files_accept_bom_crlf_and_utf16(command, silo, work_directory):
    text = '{\r\n  "value": "Größe 日本"\r\n}\r\n'
    (work_directory / "notepad.json").write_text(text, "utf-8-sig", newline="")
    (work_directory / "env").write_text(f"FARRO_SILO={silo.address}\r\n", "utf-8-sig", newline="")
    echoes = await asyncio.gather(
        command("call", "probe/a", "Echo", "@notepad.json", "--env-file", "env", FARRO_SILO=None),
        command("call", "probe/a", "Echo", "-", stdin=text.encode("utf-16")),
    )
    assert [result.json for result in echoes] == ["Größe 日本"] * 2
