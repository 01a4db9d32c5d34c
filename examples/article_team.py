"""A model selects each speaker, until a researcher, a writer and a reviewer finish an article."""

import asyncio
import re

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.ui import Console
from endpoint import model, open_endpoint
from scripted_model import ToolCall

import farro_autogen
from farro import App
from farro_silo.testing import LocalCluster

DOCUMENTS = [
    "Farro is the Italian name for three hulled wheats: einkorn, emmer and spelt.",
    "Pearled farro has lost its bran, so it cooks faster than the whole grain.",
    "Rye stands cold and poor soil better than wheat does.",
]
ROLES = {
    "researcher": "You are a researcher. Find facts with search_documents.",
    "writer": "You are a writer. Turn the facts into a short article, and revise it when asked.",
    "reviewer": "You are a reviewer. Ask for one change, or say APPROVED.",
}


def select_next_speaker(prompt):
    previous_speakers = re.findall(
        r"^(researcher|writer|reviewer): (?!You are)", prompt, re.MULTILINE
    )
    return (
        "researcher"
        if not previous_speakers
        else "reviewer"
        if previous_speakers[-1] == "writer"
        else "writer"
    )


SCRIPT = {
    "select the next role": select_next_speaker,
    "researcher": [ToolCall("search_documents", {"query": "farro"})],
    "writer": [
        "Farro is three wheats: einkorn, emmer and spelt.",
        "Farro is three wheats: einkorn, emmer and spelt. In a hurry, buy it pearled.",
    ],
    "reviewer": ["Add a tip for cooks.", "APPROVED"],
}

app = App()
app.resource(model)


async def search_documents(query: str) -> str:
    """Returns the documents that contain any word of the query."""
    words = query.lower().split()
    return " ".join(
        document for document in DOCUMENTS if any(word in document.lower() for word in words)
    )


def create_article_team(key, model):
    participants = [
        AssistantAgent(
            name,
            model,
            description=role,
            system_message=role,
            tools=[search_documents] if name == "researcher" else None,
            model_client_stream=True,
        )
        for name, role in ROLES.items()
    ]
    termination = TextMentionTermination("APPROVED", sources=["reviewer"]) | MaxMessageTermination(
        12
    )
    return SelectorGroupChat(participants, model, termination_condition=termination)


farro_autogen.host(app, "article_team", create_article_team)


async def main():
    async with open_endpoint(SCRIPT), LocalCluster(app) as cluster:
        team = farro_autogen.RemoteTeam(cluster.client, "article_team/farro")
        await Console(team.run_stream(task="Write a short article about farro, the grain."))
        drafts = [
            message.to_text() for message in await team.transcript() if message.source == "writer"
        ]
        print("The article:", drafts[-1] if drafts else "(none was written)")


if __name__ == "__main__":
    asyncio.run(main())
