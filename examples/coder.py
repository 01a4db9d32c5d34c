"""A coder writes Python, and a sandboxed kernel runs it, until they have an answer."""

import asyncio
import tempfile

from autogen_agentchat.agents import ApprovalResponse, AssistantAgent, CodeExecutorAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from endpoint import model, open_endpoint

import farro_autogen
from farro import App
from farro_kernel import add_kernel
from farro_silo.testing import LocalCluster

ROLE = """You are a coder. Reply with one fenced python block, and you will get its output.
Variables are kept between blocks. When you have the answer, give it and say TERMINATE."""
FIND_PRIMES_BLOCK = """```python
primes = [n for n in range(2, 1000) if all(n % d for d in range(2, n))]
print(len(primes), "primes")
```"""
SUM_PRIMES_BLOCK = "```python\nsum(primes)\n```"


def make_coder_reply(last_message):
    if last_message.strip().isdigit():
        return f"The sum is {last_message.strip()}. TERMINATE"
    return SUM_PRIMES_BLOCK if last_message.strip().endswith("primes") else FIND_PRIMES_BLOCK


SCRIPT = {"coder": make_coder_reply}

app = App()
app.resource(model)


def create_coding_team(key, model):
    coder = AssistantAgent("coder", model, system_message=ROLE, model_client_stream=True)
    runner = CodeExecutorAgent(
        "runner",
        farro_autogen.KernelExecutor(f"kernel/{key}"),
        approval_func=lambda request: ApprovalResponse(approved=True, reason="It is sandboxed."),
    )
    termination = TextMentionTermination("TERMINATE") | MaxMessageTermination(12)
    return RoundRobinGroupChat([coder, runner], termination_condition=termination)


farro_autogen.host(app, "coding_team", create_coding_team)


async def main():
    with tempfile.TemporaryDirectory() as directory:
        add_kernel(app, "kernel", folder=directory)
        async with open_endpoint(SCRIPT), LocalCluster(app) as cluster:
            team = farro_autogen.RemoteTeam(cluster.client, "coding_team/primes")
            await Console(team.run_stream(task="What is the sum of the primes below 1,000?"))


if __name__ == "__main__":
    asyncio.run(main())
