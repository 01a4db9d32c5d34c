import asyncio
import inspect

import pytest

from farro import AgentError, RunCancelled, RunHandle
from farro_client import BlockingClient
from farro_client.blocking_run_handle import BlockingRunHandle
from farro_silo.testing import LocalCluster
from harness.support_desk import Controls, Receipt, Refund, create_support_app


def test_blocking_handle_has_every_method_and_parameter_of_run_handle():
    def list_parameters(cls):
        return {
            name: inspect.signature(method).parameters
            for name, method in inspect.getmembers(cls, inspect.isfunction)
            if not name.startswith("_")
        }

    assert list_parameters(BlockingRunHandle) == list_parameters(RunHandle)


async def test_blocking_client_starts_answers_resumes_and_cancels_runs():
    def run_script(address):
        with BlockingClient(address) as client:
            handle = client.start_run("desk/a", Refund("7", needs_approval=True))
            question = next(event for event in handle.stream_events() if event.kind == "question")
            queued = client.start_run("desk/a", Refund("8"))
            assert queued.cancel()
            with pytest.raises(RunCancelled):
                queued.get_result()
            handle.send_input(True, request_id=question.data)
            with pytest.raises(AgentError, match="declined"):
                handle.get_result()
            assert [status.id for status in client.list_runs(state="failed")] == [handle.id]
            handle.resume()
            assert handle.get_result() == Receipt("7", True)

            found = client.get_run(handle.id, result_type=Receipt)
            assert (found.get_result(), found.get_status().attempt) == (Receipt("7", True), 2)
            kinds = [event.kind for event in found.stream_events(after=question.number)]
            assert kinds == ["answer", "failure", "event", "end"]
            assert found.get_history()[-1].kind == "result"

    async with LocalCluster(create_support_app(Controls(["declined"])), 1) as cluster:
        await asyncio.to_thread(run_script, cluster.silos[0].address)
