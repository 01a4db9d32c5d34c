"""An AutoGen 0.2-style chat, from the `ag2` package, kept in a native agent across a crash."""

import asyncio
from dataclasses import dataclass
from typing import Any

from autogen import ConversableAgent, LLMConfig
from endpoint import MODEL, open_endpoint

from farro import Agent, App, Ask, Journal, handler
from farro_silo.testing import LocalCluster

SCRIPT = {"tutor": ["Emmer is an ancient wheat.", "You asked me what emmer is."]}

app = App()


@dataclass
class Say(Ask[str]):
    """A student's message, to which the tutor replies."""

    text: str


@app.agent("tutor")
class Tutor(Agent):
    """Keeps one student's chat in a journal, and passes it to an `ag2` agent."""

    history = Journal(dict[str, Any])

    def __init__(self) -> None:
        # The price is given because ag2 warns about any model whose price it doesn't know.
        config = LLMConfig({"model": MODEL, "price": [0, 0]})
        self.tutor = ConversableAgent(
            "tutor", "You are a brief tutor.", llm_config=config, human_input_mode="NEVER"
        )

    @handler
    async def answer_question(self, message: Say) -> str:
        self.history.append({"role": "user", "content": message.text})
        # The journal is the only copy of the chat, so a turn that fails changes nothing.
        reply = await self.tutor.a_generate_reply(await self.history.read())
        text = reply["content"] if isinstance(reply, dict) else reply
        self.history.append({"role": "assistant", "content": text})
        return text


async def main() -> None:
    async with open_endpoint(SCRIPT), LocalCluster(app) as cluster:

        async def ask_tutor(text: str) -> None:
            print("student:", text)
            print("tutor:", await cluster.client.call("tutor/alice", Say(text)))

        await ask_tutor("What is emmer?")
        await cluster.crash_silo(cluster.silo_of("tutor/alice"))
        print("(The tutor's silo has crashed.)")
        await ask_tutor("What did I just ask?")


if __name__ == "__main__":
    asyncio.run(main())
