"""Applies what the committer reports to the activations whose writes those were.

A rejected write aborts its agent's later writes, which built on it, and their turns run again.
"""

from farro.errors import AgentError
from farro_silo.activations.activation import Activation, Turn, TurnWrite
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.state_cache import StateCache
from farro_silo.activations.states import REEXECUTE
from farro_silo.commits.write import CommitReport, Rejection


class CommitOutcomeHandler:
    """Listens to the committer: it releases committed turns' outcomes, and rolls back the rest."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._lowest_requeue_order = 0

    def on_commit(self, report: CommitReport[TurnWrite]) -> None:
        for cache, body in report.states.items():
            assert isinstance(cache, StateCache)
            cache.mark_committed(body)
        on_committed = self._dispatcher.on_committed
        for write, rejection in report.outcomes:
            if rejection is None:
                on_committed(write)
            else:
                self._roll_back(write, rejection)

    def _roll_back(self, rejected: TurnWrite, rejection: Rejection) -> None:
        activation, dispatcher = rejected.turn.activation, self._dispatcher
        if rejected.agent.isolates_writes:
            activation.pop_pending_write()
            writes, dependent_turns = [rejected], []
        else:
            writes = activation.roll_back(rejection.has_stale_state)
            dependent_turns = _list_turns_sharing_state(activation)
        for write in reversed(writes):
            write.abort()
        turns = [*(write.turn for write in writes), *dependent_turns]
        outcomes = {turn: turn.cancel_reason or REEXECUTE for turn in turns}
        if (error := rejection.error) is not None:
            is_system = activation.type_context.is_system
            outcomes[rejected.turn] = (
                error if is_system else AgentError(type(error).__name__, str(error))
            )
        running_turns = set(activation.iterate_running_turns())
        for turn, outcome in reversed(outcomes.items()):
            if outcome is REEXECUTE:
                self._lowest_requeue_order -= 1
                turn.set_requeue_order(self._lowest_requeue_order)
                if turn not in running_turns:
                    dispatcher.requeue(turn)
        for turn, outcome in outcomes.items():
            if turn in running_turns:
                dispatcher.cancel(turn, outcome)
            elif outcome is not REEXECUTE:
                dispatcher.complete(turn.build_failure_write(outcome))
        dispatcher.resume(activation)


def _list_turns_sharing_state(activation: Activation) -> list[Turn]:
    """Returns the running turns that may have built on another turn's write."""
    has_state = activation.state_cache.has_state
    return [
        turn
        for turn in activation.iterate_running_turns()
        if turn is activation.exclusive_turn
        or turn.handler.is_run
        or (has_state and not turn.handler.is_readonly)
    ]
