import asyncio
from functools import partial

from farro import RawMessage
from harness.polling import wait_until
from harness.terminal_text import ESCAPED_TEXT, UNSAFE_TEXT


async def test_dead_letters_are_listed_shown_replayed_and_purged(command, client, work_directory):
    async def list_if_count_is(count):
        records = await client.dead_letters()
        return len(records) == count and records

    for count, key in enumerate((UNSAFE_TEXT, "b", "c", "d"), 1):
        await client.tell(f"probe/{key}", RawMessage("RequireFile", {"file": "fixed"}))
        records = await wait_until(partial(list_if_count_is, count))
    numbers = [str(record.number) for record in records]
    listed, filtered, shown, missing = await asyncio.gather(
        command("dead-letters", "--limit", "3"),
        command("dead-letters", "list", "--target", "probe/c", "--json"),
        command("dead-letters", "show", numbers[0]),
        command("dead-letters", "purge", "999999"),
    )
    assert f"probe/{ESCAPED_TEXT}" in listed.text and "probe/d" not in listed.text
    assert f"--after {numbers[2]}" in listed.text
    assert [(record["target"], record["data"]) for record in filtered.json] == [
        ("probe/c", {"file": "fixed"})
    ]
    assert (
        ESCAPED_TEXT in shown.text
        and "LookupError" in shown.text
        and '{"file": "fixed"}' in shown.text
    )
    assert "purged 0 of 1" in missing.error_line

    (work_directory / "fixed").touch()
    assert (await command("dead-letters", "replay", *numbers[:2])).text == "replayed 2\n"
    assert (await command("dead-letters", "purge", "--all", "--json")).json == {"purged": 2}
    assert await client.dead_letters() == []
