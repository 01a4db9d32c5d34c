"""One-shot and periodic reminders."""

import asyncio
from dataclasses import dataclass, replace

import pytest

from farro import Agent, App, Ask, Context, handler
from farro import agent as agent_module
from farro.errors import AgentError
from harness.log_agents import create_log_app
from harness.polling import wait_until


@dataclass
class Tick:
    repeat_count: int = 0
    """How many more times the handler sets the reminder again."""
    checkpoint: bool = False
    gate: str = ""
    actions: str = ""


@dataclass
class SetReminder(Ask[None]):
    tick: Tick
    after: float | None = 0.0
    every: float | None = None
    name: str = "alarm"
    actions: str = ""


@dataclass
class RunActions(Ask[None]):
    actions: str
    gate: str = ""


@dataclass
class GetCount(Ask[int]):
    pass


@dataclass
class Ping(Ask[None]):
    pass


@dataclass
class ClockState:
    count: int = 0


class Clock(Agent[ClockState]):
    """Counts its reminder's ticks, and then runs the message's space-separated `actions`."""

    def __init__(self, shared_state):
        self.shared_state = shared_state

    @handler
    async def set_reminder(self, message: SetReminder) -> None:
        await self.remind(message.name, message.tick, after=message.after, every=message.every)
        await self._run_actions(message.actions)

    @handler
    async def handle_tick(self, message: Tick, ctx: Context) -> None:
        self.shared_state.record_delivery(message, ctx)
        if message.repeat_count and not ctx.resumed:
            await self.remind("alarm", Tick(message.repeat_count - 1, message.checkpoint), after=0)
        if message.checkpoint and not ctx.resumed:
            await self.checkpoint()
        await self._wait_at_gate(message.gate)
        self.state.count += 1
        await self._run_actions(message.actions)

    @handler
    async def run_actions(self, message: RunActions) -> None:
        await self._wait_at_gate(message.gate)
        await self._run_actions(message.actions)

    @handler
    async def get_count(self, message: GetCount) -> int:
        return self.state.count

    @handler(readonly=True)
    async def ping(self, message: Ping) -> None:
        pass

    async def _wait_at_gate(self, gate):
        if gate:
            self.shared_state.gates[f"at {gate}"].set()
            await self.shared_state.gates[gate].wait()

    async def _run_actions(self, actions):
        for action in actions.split():
            match action:
                case "cancel":
                    await self.cancel_reminder("alarm")
                case "postpone":
                    await self.remind("alarm", Tick(), after=3600)
                case "overfill":
                    await self.tell("absent/x", Tick())
                    await self.tell("absent/x", Tick())
                case "fail":
                    raise ValueError("the fail action was requested")
                case _:
                    await getattr(self, action)()


def create_clock_app(cls=Clock, **options):
    app = App()
    app.agent("clock", **options)(cls)
    return app


@pytest.fixture
def short_periods(monkeypatch):
    monkeypatch.setattr(agent_module, "MIN_REMINDER_PERIOD", 0.01)


@pytest.fixture
def wait_for_reminders(store):
    """Returns a function that waits until `clock/x` has `count` reminders, and returns them."""

    async def wait_for_reminders(count):
        reminders = []

        async def has_expected_count():
            reminders[:] = await store.messages.list_reminders("clock/x")
            return len(reminders) == count

        await wait_until(has_expected_count)
        return reminders

    return wait_for_reminders


@pytest.mark.parametrize("name", ["alarm", "a\0/🌾"])
async def test_reminder_activates_an_inactive_agent_and_fires_once(
    start_cluster, shared_state, wait_for_reminders, name
):
    client = (await start_cluster(create_clock_app())).client
    await client.call("clock/x", SetReminder(Tick(), after=0.05, name=name, actions="deactivate"))
    await wait_for_reminders(0)
    assert await client.call("clock/x", GetCount()) == 1
    assert [delivery.reminder for delivery in shared_state.deliveries] == [name]


async def test_periodic_reminder_keeps_its_schedule_and_coalesces_missed_ticks(
    start_cluster, store, shared_state, wait_for_reminders
):
    cluster = await start_cluster(create_clock_app())
    await cluster.client.call("clock/x", SetReminder(Tick(), after=None, every=1000))
    [first_reminder] = await wait_for_reminders(1)
    await cluster.stop_silo(cluster.silos[0])
    await store.database.execute(
        "UPDATE messages SET sent_at = sent_at - 5500, due_at = due_at - 5500"
    )
    silo = await cluster.add_silo()
    assert await wait_until(lambda: silo.client.call("clock/x", GetCount())) == 1
    [next_reminder] = await wait_for_reminders(1)
    assert next_reminder.due_at == pytest.approx(first_reminder.due_at - 500, abs=0.001)
    assert len(shared_state.deliveries) == 1


async def test_each_tick_takes_effect_once_across_a_join_and_a_crash(
    start_cluster, shared_state, wait_for_reminders, short_periods
):
    cluster = await start_cluster(create_clock_app(), 2)
    await cluster.client.call("clock/x", SetReminder(Tick(), every=0.02))
    for change in (cluster.add_silo, lambda: cluster.crash_silo(cluster.silo_of("clock/x"))):
        await change()
        target_count = len(shared_state.deliveries) + 3
        await wait_until(
            lambda target_count=target_count: len(shared_state.deliveries) > target_count
        )
    await cluster.client.call("clock/x", RunActions("cancel"))
    await wait_for_reminders(0)
    assert await cluster.client.call("clock/x", GetCount()) == len(
        {delivery.message_id for delivery in shared_state.deliveries}
    )


@pytest.mark.parametrize(("after", "every"), [(None, None), (-1, None), (0, 0.5)])
async def test_reminder_with_an_invalid_schedule_is_rejected(start_cluster, after, every):
    client = (await start_cluster(create_clock_app())).client
    with pytest.raises(AgentError, match="reminder"):
        await client.call("clock/x", SetReminder(Tick(), after, every))


@pytest.mark.parametrize(
    ("actions", "expected_count"), [("fail", 0), ("checkpoint cancel fail", 1)]
)
async def test_failed_turn_keeps_only_checkpointed_reminders(
    start_cluster, store, actions, expected_count
):
    client = (await start_cluster(create_clock_app())).client
    with pytest.raises(AgentError):
        await client.call("clock/x", SetReminder(Tick(), after=3600, actions=actions))
    assert len(await store.messages.list_reminders("clock/x")) == expected_count


@pytest.mark.parametrize("checkpoint", [False, True])
async def test_tick_can_set_its_own_reminder_again(
    start_cluster, shared_state, wait_for_reminders, checkpoint
):
    client = (await start_cluster(create_clock_app())).client
    await client.call("clock/x", SetReminder(Tick(3, checkpoint), every=3600))
    await wait_for_reminders(0)
    assert await client.call("clock/x", GetCount()) == 4
    assert [delivery.reminder for delivery in shared_state.deliveries] == ["alarm"] * 4


@pytest.mark.parametrize("actions", ["cancel", "delete", "cancel checkpoint", "delete checkpoint"])
async def test_periodic_tick_can_cancel_its_reminder(
    start_cluster, shared_state, wait_for_reminders, actions
):
    client = (await start_cluster(create_clock_app())).client
    await client.call("clock/x", SetReminder(Tick(actions=actions), every=3600))
    await wait_for_reminders(0)
    assert len(shared_state.deliveries) == 1


async def test_tick_that_replaced_its_reminder_resumes_after_a_crash(
    start_cluster, shared_state, wait_for_reminders
):
    cluster = await start_cluster(create_clock_app(), 2)
    await cluster.client.call("clock/x", SetReminder(Tick(1, checkpoint=True, gate="release")))
    await wait_until(shared_state.gates["at release"].is_set)
    await cluster.crash_silo(cluster.silo_of("clock/x"))
    shared_state.gates["release"].set()
    await wait_for_reminders(0)
    assert await cluster.client.call("clock/x", GetCount()) == 2
    first_delivery = shared_state.deliveries[0]
    assert first_delivery.reminder == "alarm"
    assert replace(first_delivery, resumed=True) in shared_state.deliveries


@pytest.mark.parametrize(
    ("actions", "expected_count"),
    [("postpone checkpoint postpone overfill checkpoint", 1), ("delete overfill checkpoint", 0)],
)
async def test_tick_whose_checkpoint_is_rejected_becomes_a_dead_letter(
    start_cluster, wait_for_reminders, actions, expected_count
):
    client = (await start_cluster(create_clock_app(), inbox_messages=1, attempts=1)).client
    await client.call("clock/x", SetReminder(Tick(actions=actions)))
    [dead_letter] = await wait_until(client.dead_letters)
    assert "is full" in dead_letter.reason
    await wait_for_reminders(expected_count)


async def test_tick_runs_even_if_on_activate_replaces_its_reminder(
    start_cluster, shared_state, wait_for_reminders
):
    class SelfSchedulingClock(Clock):
        async def on_activate(self):
            await self.remind("alarm", Tick(), every=3600)

    client = (await start_cluster(create_clock_app(SelfSchedulingClock))).client
    await client.call("clock/x", SetReminder(Tick(), actions="deactivate"))
    await wait_until(lambda: shared_state.deliveries)
    assert await wait_until(lambda: client.call("clock/x", GetCount())) == 1
    assert [reminder.period for reminder in await wait_for_reminders(1)] == [3600]


async def test_queued_tick_is_dropped_if_the_preceding_turn_cancels_its_reminder(
    start_cluster, shared_state, wait_for_reminders
):
    client = (await start_cluster(create_clock_app())).client
    await client.call("clock/x", SetReminder(Tick(gate="first"), name="other"))
    await wait_until(shared_state.gates["at first"].is_set)
    calls = [
        client.call("clock/x", message)
        for message in (SetReminder(Tick()), RunActions("cancel", "release"))
    ]
    replies = asyncio.gather(*calls)
    await client.call("clock/y", GetCount())
    await client.call("clock/x", Ping())  # returns once both calls are in the mailbox
    shared_state.gates["first"].set()
    await wait_until(shared_state.gates["at release"].is_set)
    await client.call("clock/y", SetReminder(Tick(), name="later"))
    await wait_until(lambda: client.call("clock/y", GetCount()))
    shared_state.gates["release"].set()
    await replies
    await client.call("clock/x", RunActions(""))
    assert [delivery.reminder for delivery in shared_state.deliveries] == ["other", "later"]


@pytest.mark.parametrize("actions", ["cancel", "delete"])
async def test_tick_does_not_restore_a_reminder_that_an_interleaved_turn_cancelled(
    start_cluster, store, shared_state, actions
):
    client = (await start_cluster(create_clock_app(reentrant=True))).client
    await client.call("clock/x", SetReminder(Tick(gate="tick"), every=3600))
    await wait_until(shared_state.gates["at tick"].is_set)
    ending_call = asyncio.create_task(client.call("clock/x", RunActions(actions, "end")))
    await wait_until(shared_state.gates["at end"].is_set)
    shared_state.gates["end"].set()
    shared_state.gates["tick"].set()
    await ending_call
    assert await store.messages.list_reminders("clock/x") == []


async def test_failing_periodic_tick_becomes_a_dead_letter_and_the_reminder_continues(
    start_cluster, shared_state, wait_for_reminders
):
    client = (await start_cluster(create_clock_app())).client
    await client.call("clock/x", SetReminder(Tick(actions="fail"), every=3600))
    [dead_letter] = await wait_until(client.dead_letters)
    assert [delivery.message_id for delivery in shared_state.deliveries] == [
        dead_letter.message_id
    ] * 3
    assert [reminder.attempt_count for reminder in await wait_for_reminders(1)] == [0]


async def test_forgetting_a_type_dead_letters_its_reminders(
    start_cluster, shared_state, wait_for_reminders
):
    cluster = await start_cluster(create_clock_app())
    await cluster.client.call("clock/x", SetReminder(Tick(), after=3600))
    app = create_log_app()
    app.provide("shared_state", shared_state)
    await cluster.add_silo(app)
    await cluster.stop_silo(cluster.silos[0])
    await cluster.client.forget("clock")
    await wait_for_reminders(0)
    assert [dead_letter.message for dead_letter in await cluster.client.dead_letters()] == ["Tick"]
