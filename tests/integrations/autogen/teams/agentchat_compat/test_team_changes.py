from itertools import pairwise

import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.conditions import SourceMatchTermination
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat

from farro_autogen import RunFailed
from farro_autogen.teams import answer_tracker
from harness.hosted_teams import get_last_item, wait_for_state
from harness.runs import wait_until_deactivated

ORIGINAL_NAMES = "plan draft person ship"


def create_members(script, names):
    return {
        name: UserProxyAgent(name)
        if name == "person"
        else script.create_agent(name, lambda context, _: " | ".join(context[1:]))
        for name in names.split()
    }


def create_ring(script, names):
    members = list(create_members(script, names).values())
    return RoundRobinGroupChat(members, termination_condition=SourceMatchTermination(["ship"]))


def create_graph(script, names, edges=None):
    members, builder = create_members(script, names), DiGraphBuilder()
    for member in members.values():
        builder.add_node(member)
    for source, target in edges or pairwise(members):
        builder.add_edge(source, target)
    return GraphFlow(list(members.values()), builder.build())


def create_nested_ring(script, names):
    return RoundRobinGroupChat([create_ring(script, names)], max_turns=1)


@pytest.fixture
def start_waiting_run(start_cluster, monkeypatch):
    """The function returns a team that waits for `person`, and its factory's mutable arguments."""
    monkeypatch.setattr(answer_tracker, "_TURN_START_TIMEOUT", 0.05)

    async def start_waiting_run(create_team):
        arguments = {"names": ORIGINAL_NAMES}

        def create_current_team(script):
            return create_team(script, **arguments)

        cluster = await start_cluster(create_current_team)
        team = cluster.get_team(create_current_team)
        started = await team.start("go")
        await wait_for_state(team, "waiting")
        await wait_until_deactivated(cluster, "create_current_team/a")
        return team, started, arguments

    return start_waiting_run


def get_sources(result):
    return [message.source for message in result.messages if isinstance(message, TextMessage)]


@pytest.mark.parametrize("create_team", [create_ring, create_graph, create_nested_ring])
@pytest.mark.parametrize(
    "names", ["draft person audit ship", "intake plan draft person audit ship"]
)
async def test_the_answer_reaches_its_member_after_others_change(
    start_waiting_run, create_team, names
):
    team, started, arguments = await start_waiting_run(create_team)
    arguments["names"] = names
    await team.answer("no, stop")
    result = await get_last_item(team.join(started))
    assert get_sources(result) == ["user", "plan", "draft", "person", "audit", "ship"]
    audit_context = result.messages[-2].content
    assert audit_context.startswith("go")
    assert audit_context.endswith("no, stop")


@pytest.mark.parametrize(
    ("create_team", "change", "error_pattern"),
    [
        (create_ring, {"names": "plan draft ship"}, "can't reach person.*ship would speak first"),
        (create_graph, {"names": "plan draft ship"}, "no longer has its next node, person"),
        (create_nested_ring, {"names": "plan draft audit person ship"}, "audit would speak first"),
        (
            create_graph,
            {"edges": [*pairwise(ORIGINAL_NAMES.split()), ("plan", "ship")]},
            "would wait for plan",
        ),
    ],
)
async def test_an_unmatchable_change_fails_the_run_until_it_is_reverted(
    start_waiting_run, script, create_team, change, error_pattern
):
    team, started, arguments = await start_waiting_run(create_team)
    arguments.update(change)
    await team.answer("no, stop")
    with pytest.raises(RunFailed, match=error_pattern):
        await get_last_item(team.join(started))
    assert [name for name, _ in script.calls] == ["plan", "draft"]
    arguments.clear()
    arguments["names"] = ORIGINAL_NAMES
    assert (await team.run()).messages[-1].content.endswith("no, stop")


async def test_a_new_task_restarts_a_graph_that_cannot_continue(start_waiting_run):
    team, _, arguments = await start_waiting_run(create_graph)
    arguments["names"] = "plan draft ship"
    await team.cancel()
    assert get_sources(await team.run(task="again")) == ["user", "plan", "draft", "ship"]


async def test_the_run_fails_if_the_member_no_longer_asks(start_waiting_run):
    def create_team(script, names):
        if names:
            return create_ring(script, names)
        members = [script.create_agent(name) for name in ORIGINAL_NAMES.split()]
        return RoundRobinGroupChat(members, max_turns=4)

    team, started, arguments = await start_waiting_run(create_team)
    arguments["names"] = ""
    await team.answer("no, stop")
    with pytest.raises(RunFailed, match="can't reach person, which didn't ask"):
        await get_last_item(team.join(started))
