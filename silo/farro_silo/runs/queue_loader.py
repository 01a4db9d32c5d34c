"""Gives an activation its `RunQueue`."""

from farro.conversation_agent import EVENT_JOURNAL
from farro.errors import OutcomeUnknown
from farro_silo.activations.activation import Turn
from farro_silo.activations.states import OWNED, RELEASING
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.runs.queue import RunConfig, RunQueue
from farro_silo.store.journals import format_journal_key


class QueueLoader:
    """Loads an agent's unfinished runs when one of its turns first needs them."""

    def __init__(self, writer: TurnWriter, config: RunConfig) -> None:
        self.config = config
        self._writer = writer

    async def get_queue(self, turn: Turn) -> RunQueue:
        """Returns the open queue. The caller must use it before it yields to the event loop."""
        activation, store = turn.activation, self._writer.store
        while activation.runs is None:
            generation = activation.runs_generation
            records, last_event = await store.runs.list_unfinished(activation.address), 0
            if activation.type_context.definition.is_conversation:
                journal = format_journal_key(activation.address, EVENT_JOURNAL)
                last_event = await store.journals.get_length(journal)
            if activation.ownership not in (OWNED, RELEASING):
                raise OutcomeUnknown(f"{activation.address} has moved to another silo")
            # Otherwise another turn has loaded a queue meanwhile, and may have changed the store.
            if activation.runs_generation == generation:
                queue = RunQueue(activation.address, self.config, records, last_event)
                activation.attach_runs(queue)
        turn.check_running()
        assert isinstance(activation.runs, RunQueue)
        return activation.runs
