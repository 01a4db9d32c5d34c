import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response, TaskResult
from autogen_agentchat.messages import TextMessage

from farro import App, DefinitionError
from farro_autogen import RunFailed, host


class UnserializableAgent(BaseChatAgent):
    produced_message_types = (TextMessage,)

    async def on_messages(self, messages, cancellation_token):
        return Response(chat_message=TextMessage(source=self.name, content=""))

    async def on_reset(self, cancellation_token):
        pass

    async def save_state(self):
        return {"seen": {1, 2}}


async def test_an_invalid_factory_raises_an_error_that_names_the_cause(start_cluster, script):
    shared_agent = AssistantAgent("shared", script.create_model("shared"))

    def return_shared_agent(script):
        return shared_agent

    def return_none(script):
        return None

    def create_unserializable_agent(script):
        return UnserializableAgent("unserializable", "")

    cluster = await start_cluster(return_shared_agent, return_none, create_unserializable_agent)
    assert isinstance(await cluster.get_team(return_shared_agent).run(task="a"), TaskResult)
    for factory, error_pattern in (
        (return_shared_agent, "new agents"),
        (return_none, "NoneType"),
        (create_unserializable_agent, "plain JSON.*seen"),
    ):
        with pytest.raises(RunFailed, match=error_pattern):
            await cluster.get_team(factory, "b").run(task="a")
    with pytest.raises(DefinitionError, match="key first"):
        host(App(), "none", lambda: shared_agent)
    with pytest.raises(DefinitionError, match="function that builds"):
        host(App(), "none", shared_agent)
