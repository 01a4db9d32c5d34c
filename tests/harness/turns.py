"""A dispatcher with no silo around it: the test decides when turns end and when writes commit."""

import asyncio
from dataclasses import dataclass

from farro import Agent, Ask, handler
from farro.agent_type import AgentType
from farro_silo.activations.activation import Turn
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.commit_outcomes import CommitOutcomeHandler
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.states import OWNED
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.commits.write import CommitReport


@dataclass
class Update(Ask[None]):
    pass


@dataclass
class Query(Ask[None]):
    pass


class Account(Agent[None]):
    @handler
    async def update(self, message: Update) -> None:
        pass

    @handler(readonly=True)
    async def query(self, message: Query) -> None:
        pass


class RecordingTurn(Turn, kw_only=True):
    name: str
    events: list

    def send_reply(self, reply):
        self.events.append(f"reply {self.name}")

    def send_error(self, error):
        self.events.append(f"{type(error).__name__} {self.name}")

    def redirect(self, holder=None):
        self.events.append(f"redirect {self.name}")


class ManualDispatcher:
    """Each turn runs until `finish`, and then submits a write, which is pending until `report`."""

    def __init__(self):
        self.events = []
        self.submitted = []
        self.catalog = Catalog()
        self.type_context = AgentTypeContext(AgentType("account", Account), {}, 60.0)
        self.catalog.types["account"] = self.type_context
        self.dispatcher = Dispatcher(self._run_turn, self.submitted.append, self)
        self._outcomes = CommitOutcomeHandler(self.dispatcher)
        self._results = {}

    def create_activation(self, ownership=OWNED):
        activation = self.catalog.create(self.type_context, "account/a", ownership)
        activation.activate(Account())
        return activation

    async def enqueue(self, activation, name, message="Update", **fields):
        turn_handler = self.type_context.handlers[message]
        turn = RecordingTurn(
            name=name,
            events=self.events,
            activation=activation,
            handler=turn_handler,
            is_interleaved=turn_handler.is_readonly,
            **fields,
        )
        self.dispatcher.enqueue(turn)
        await run_ready_tasks()
        return turn

    async def finish(self, turn):
        self._results.pop(turn).set_result(None)
        await run_ready_tasks()

    async def report(self, rejection=None):
        self._outcomes.on_commit(CommitReport([(self.submitted.pop(0), rejection)]))
        await run_ready_tasks()

    def take_events(self):
        events, self.events[:] = list(self.events), []
        return events

    def on_released(self, activation):
        activation.release()
        self.events.append("released")

    def on_deactivated(self, activation):
        self.events.append("deactivated")

    async def _run_turn(self, dispatcher, turn, task):
        turn.start(task)
        self.events.append(f"start {getattr(turn, 'name', turn.handler.function.__name__)}")
        result = self._results[turn] = asyncio.Future()
        try:
            await result
        except asyncio.CancelledError:
            dispatcher.fail(turn, turn.cancel_reason)
        else:
            if turn.handler.is_readonly:
                turn.bind_snapshot(Account())
            else:
                turn.get_effects()
            dispatcher.complete(turn.build_final_write(b"null"))
        return dispatcher.finish_turn(turn)


async def run_ready_tasks():
    """No code under test does I/O, so a few iterations of the event loop run all that can run."""
    for _ in range(10):
        await asyncio.sleep(0)
