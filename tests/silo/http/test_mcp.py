from mcp import Client

from harness.web_shop import GetTotal


async def test_mcp_client_lists_and_calls_tool_handlers(cluster):
    async with Client(f"http://{cluster.silos[0].address}/mcp") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools.keys() == {"counter_Add", "echo_AllFieldTypes"}
        assert tools["counter_Add"].description.startswith("Adds to a counter")
        assert tools["echo_AllFieldTypes"].input_schema["required"] == ["agent_key", "key"]

        result = await client.call_tool("counter_Add", {"key": "a", "amount": 2})
        assert (result.content[0].text, result.is_error) == ("2", False)
        result = await client.call_tool("echo_AllFieldTypes", {"agent_key": "a", "key": "é"})
        assert result.structured_content["key"] == "é"
        result = await client.call_tool("counter_Add", {"key": "a", "amount": "two"})
        assert result.is_error and "Add.amount" in result.content[0].text


async def test_unsupported_protocol_version_is_rejected_before_tool_runs(cluster, session):
    params = {"name": "counter_Add", "arguments": {"key": "a", "amount": 1}}
    rpc = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    response = await session.post("/mcp", json=rpc, headers={"MCP-Protocol-Version": "2099-01-01"})
    assert response.status == 400
    assert await cluster.client.call("counter/a", GetTotal()) == 0
    for version in (await response.json())["error"]["data"]["supported"]:
        await session.post("/mcp", json=rpc, headers={"MCP-Protocol-Version": version})
    assert await cluster.client.call("counter/a", GetTotal()) == 3
