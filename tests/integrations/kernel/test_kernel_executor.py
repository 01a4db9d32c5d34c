import asyncio

import pytest
import pytest_asyncio
from autogen_agentchat.agents import CodeExecutorAgent
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock

from farro import App
from farro_autogen.kernel_executor import KernelExecutor
from farro_autogen.teams.registration import host
from farro_autogen.teams.remote_team import RemoteTeam
from farro_autogen.teams.speaker_context import SpeakerContext, current_speaker_context
from farro_kernel import RunCode, add_kernel
from farro_silo.testing import LocalCluster
from harness.polling import wait_until

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore:No approval function"),
]


def create_runner(key):
    return CodeExecutorAgent("runner", code_executor=KernelExecutor(f"kernel/{key}"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(root_directory):
    app = App()
    add_kernel(app, folder=root_directory)
    host(app, "runner", create_runner)
    async with LocalCluster(app, silos=1) as cluster:
        yield cluster.client


def execute_code(executor, code, token=None):
    return executor.execute_code_blocks([CodeBlock(code, "python")], token or CancellationToken())


async def test_a_hosted_agent_runs_code_again_in_each_run(client):
    await client.call("kernel/a", RunCode("runs = 0"))
    team = RemoteTeam(client, "runner/a")
    for expected in "12":
        result = await team.run(task="```python\nruns += 1; runs\n```")
        assert result.messages[-1].content == expected


async def test_a_replayed_speaker_turn_does_not_run_its_code_again(client):
    executor = KernelExecutor("kernel/a", client)
    await execute_code(executor, "n = 0")

    async def run_speaker_turn(step_id):
        current_speaker_context.set(SpeakerContext("conversation", step_id, may_be_retry=False))
        return [(await execute_code(executor, "n += 1; n")).output for _ in range(2)]

    outputs = [
        await asyncio.create_task(run_speaker_turn(step_id)) for step_id in ("one", "one", "two")
    ]
    assert outputs == [["1", "2"], ["1", "2"], ["3", "4"]]


async def test_a_token_cancels_the_code(client, root_directory):
    executor, token = KernelExecutor("kernel/a", client), CancellationToken()
    code = "open('started', 'w').close()\nwhile True: pass"
    call = asyncio.create_task(execute_code(executor, code, token))
    await wait_until(lambda: any(root_directory.glob("*/started")))
    token.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert (await execute_code(executor, "1")).exit_code == 0


async def test_a_restart_discards_the_variables_and_the_output_reports_it(client):
    async with KernelExecutor("kernel/a", client) as executor:
        await execute_code(executor, "x = 1")
        await executor.restart()
        result = await execute_code(executor, "x")
    assert result.exit_code == 1 and result.execution.variables_lost
    assert "NameError" in result.output and "are gone" in result.output
