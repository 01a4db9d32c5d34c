from farro import RawMessage


async def test_waiting_message_is_listed_and_removed(command, client):
    await client.tell("unhosted/x", RawMessage("Parse", {"file": "bad.pdf"}))
    [message] = (await command("inbox", "unhosted/x", "--json")).json
    arguments = ("inbox", "unhosted/x", "--remove", str(message["number"]))
    assert "now a dead letter" in (await command(*arguments)).text
    assert f"has no message {message['number']}" in (await command(*arguments)).error_line
    [dead_letter] = await client.dead_letters("unhosted")
    assert dead_letter.data == message["data"] == {"file": "bad.pdf"}
    await client.purge_dead_letters("unhosted")
