import pytest
from autogen_core.tools import StaticWorkbench

from farro_autogen import RunFailed


class CountingWorkbench(StaticWorkbench):
    """Counts the calls of `stop`, which raises if `fails_to_stop` is set."""

    def __init__(self, fails_to_stop=False):
        super().__init__([])
        self.stop_count, self.fails_to_stop = 0, fails_to_stop

    async def stop(self):
        self.stop_count += 1
        if self.fails_to_stop:
            raise OSError("the server is gone")


async def test_deactivation_stops_only_the_workbenches_that_the_factory_built(start_cluster):
    shared_workbench, own_workbenches = CountingWorkbench(), []

    def create_agent(script):
        own_workbenches.extend([CountingWorkbench(), CountingWorkbench(fails_to_stop=True)])
        return script.create_agent("helper", workbench=[shared_workbench, *own_workbenches])

    cluster = await start_cluster(create_agent)
    for task in "ab":
        await cluster.get_team(create_agent).run(task=task)
    assert [workbench.stop_count for workbench in own_workbenches] == [0, 0]
    await cluster.restart()
    assert [workbench.stop_count for workbench in own_workbenches] == [1, 1]
    assert shared_workbench.stop_count == 0


async def test_a_factory_that_raises_has_its_workbench_stopped(start_cluster):
    workbenches = []

    async def create_agent(script):
        workbenches.append(CountingWorkbench())
        raise LookupError("no such tenant")

    with pytest.raises(RunFailed, match="no such tenant"):
        await (await start_cluster(create_agent)).get_team(create_agent).run(task="a")
    assert workbenches[0].stop_count == 1


async def test_a_generator_factory_is_finished_on_deactivation(start_cluster):
    finished_factories = []

    def create_agent(script):
        yield script.create_agent("helper")
        finished_factories.append("plain")

    async def create_async_agent(script):
        yield script.create_agent("helper")
        finished_factories.append("async")

    cluster = await start_cluster(create_agent, create_async_agent)
    for factory in (create_agent, create_async_agent):
        await cluster.get_team(factory).run(task="a")
    assert finished_factories == []
    await cluster.restart()
    assert sorted(finished_factories) == ["async", "plain"]
