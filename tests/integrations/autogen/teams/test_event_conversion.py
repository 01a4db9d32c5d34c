from autogen_agentchat.messages import MultiModalMessage
from autogen_core import Image
from PIL import Image as PillowImage

from farro_autogen import RemoteTeam
from harness.hosted_teams import (
    Verdict,
    create_assistant,
    create_team_with_memory_and_structured_output,
)


async def test_images_and_unregistered_structured_messages_are_decoded(start_cluster):
    cluster = await start_cluster(create_assistant, create_team_with_memory_and_structured_output)
    image = Image(PillowImage.new("RGB", (2, 2), "red"))
    task = MultiModalMessage(source="user", content=["look", image])
    await cluster.get_team(create_assistant).run(task=task)
    await cluster.restart()
    await cluster.get_team(create_assistant).run(task="and again")
    stored_task, *_ = await cluster.get_team(create_assistant).transcript()
    assert stored_task.content[1].to_base64() == image.to_base64()
    result = await RemoteTeam(
        cluster.client, "create_team_with_memory_and_structured_output/a"
    ).run(task="Begin")
    assert any(
        isinstance(getattr(message.content, "score", None), int) for message in result.messages
    )


async def test_a_single_agent_returns_structured_output(start_cluster):
    def create_judge(script):
        return script.create_agent("judge", lambda *_: '{"score":7}', output_content_type=Verdict)

    cluster = await start_cluster(create_judge)
    for _ in range(2):
        assert (await cluster.get_team(create_judge).run(task="a")).messages[1].content == Verdict(
            score=7
        )
        await cluster.restart()
