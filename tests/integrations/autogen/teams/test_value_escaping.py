import math

import pytest
from autogen_core import FunctionCall, Image
from autogen_core.memory import ListMemory, MemoryContent
from PIL import Image as PillowImage

from farro.codec import PLAIN_CODEC
from farro.limits import MAX_VALUE_BYTES
from farro_autogen.teams.value_escaping import escape_value, unescape_value

SURROGATE_TEXT = "cut \ud83d"


@pytest.mark.parametrize(
    "value",
    [
        {SURROGATE_TEXT: ["\ud83d\ude00", "é"]},
        [b"\xff", 2**70, -(2**70), math.nan, -math.inf],
        {1: "a", (2, 3): "b", None: "c"},
        {"$farro": ["bytes", "AA=="]},
    ],
    ids=["surrogates", "scalars", "keys", "escape_key"],
)
def test_a_value_survives_the_plain_codec(value):
    data = PLAIN_CODEC.decode(PLAIN_CODEC.encode(escape_value(value)))
    assert ascii(unescape_value(data)) == ascii(value)


async def test_lone_surrogates_reach_the_caller_and_survive_a_restart(start_cluster):
    contexts = []

    def create_echo_agent(script):
        def make_reply(context, checksum):
            contexts.append(context)
            return context[-1]

        return script.create_agent("echo", make_reply, model_client_stream=True)

    cluster = await start_cluster(create_echo_agent)
    result = await cluster.get_team(create_echo_agent).run(task=SURROGATE_TEXT)
    assert [message.content for message in result.messages] == [SURROGATE_TEXT] * 2
    await cluster.restart()
    await cluster.get_team(create_echo_agent).run(task="next")
    assert contexts[-1][1:] == [SURROGATE_TEXT, SURROGATE_TEXT, "next"]


async def test_binary_memory_items_are_restored_without_duplicates(start_cluster):
    memories = []
    image = Image(PillowImage.new("RGB", (2, 2), "red"))

    def create_clerk(script):
        seed = MemoryContent(content="seed", mime_type="text/plain", metadata={"lock": object()})
        memories.append(memory := ListMemory(memory_contents=[seed]))
        if len(memories) == 1:
            for content in (b"\xff\x00", image, {"score": math.inf, "text": SURROGATE_TEXT}):
                memory.content.append(MemoryContent(content=content, mime_type="other"))
        return script.create_agent("clerk", memory=[memory])

    cluster = await start_cluster(create_clerk)
    await cluster.get_team(create_clerk).run(task="a")
    await cluster.restart()
    await cluster.get_team(create_clerk).run(task="b")
    seed, binary, restored_image, mapping = (entry.content for entry in memories[1].content)
    assert (seed, binary, restored_image.to_base64()) == ("seed", b"\xff\x00", image.to_base64())
    assert mapping == {"score": math.inf, "text": SURROGATE_TEXT}


async def test_a_tool_result_above_the_value_limit_stays_whole_in_the_team(start_cluster):
    context_lengths = []

    def create_reader(script):
        async def read_file() -> str:
            return "x" * (MAX_VALUE_BYTES + 1)

        def make_reply(context, checksum):
            context_lengths.append(max(map(len, context)))
            return [FunctionCall("1", "{}", "read_file")] if context[-1] == "read" else "done"

        return script.create_agent(
            "reader", make_reply, tools=[read_file], tool_call_summary_format="finished"
        )

    cluster = await start_cluster(create_reader)
    result = await cluster.get_team(create_reader).run(task="read")
    assert "[Truncated: this ToolCallExecutionEvent" in result.messages[2].content
    await cluster.restart()
    await cluster.get_team(create_reader).run(task="next")
    assert context_lengths[-1] > MAX_VALUE_BYTES
