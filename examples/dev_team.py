"""A product manager, an engineer, a reviewer and you take turns until someone says TERMINATE."""

import asyncio
import sys

from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.messages import UserInputRequestedEvent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from endpoint import model, open_endpoint

import farro_autogen
from farro import App
from farro_silo.testing import LocalCluster

ROLES = {
    "product_manager": "You are a product manager. Say briefly what to build.",
    "engineer": "You are an engineer. Write the code that was asked for.",
    "reviewer": "You are a reviewer. Approve the code, or name one fault.",
}
SCRIPT = {
    "product manager": ["We need slug(title), for URLs.", "Add this: punctuation is dropped."],
    "engineer": [
        "def slug(title): return '-'.join(title.lower().split())",
        r"def slug(title): return '-'.join(re.findall(r'\w+', title.lower()))",
    ],
    "reviewer": ["A question mark would end up in the URL.", "Approved."],
}

app = App()
app.resource(model)


def create_dev_team(key, model):
    participants = [
        AssistantAgent(name, model, system_message=role, model_client_stream=True)
        for name, role in ROLES.items()
    ]
    termination = TextMentionTermination("TERMINATE") | MaxMessageTermination(12)
    return RoundRobinGroupChat(
        [*participants, UserProxyAgent("human")], termination_condition=termination
    )


farro_autogen.host(app, "dev_team", create_dev_team)


async def stream_and_answer(team, task):
    scripted_answers = iter(["Please fix that."])
    async for item in team.run_stream(task=task):
        yield item
        # The run is now suspended in the store. Any client could answer, days later.
        if isinstance(item, UserInputRequestedEvent):
            if sys.stdin.isatty():
                text = await asyncio.to_thread(input, "Your turn (TERMINATE ends it): ")
            else:
                text = next(scripted_answers, "Ship it. TERMINATE")
            await team.answer(text, request_id=item.request_id)


async def main():
    async with open_endpoint(SCRIPT), LocalCluster(app) as cluster:
        team = farro_autogen.RemoteTeam(cluster.client, "dev_team/ticket-7")
        result = await Console(stream_and_answer(team, "Our blog needs readable URLs."))
        print("Stopped:", result.stop_reason)


if __name__ == "__main__":
    asyncio.run(main())
