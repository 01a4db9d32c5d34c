"""Disables a safeguard in a silo, to show that the checker detects the resulting violations."""

from farro_silo.activations.step_log import StepLog
from farro_silo.store import statements
from farro_silo.store.call_results import CallResults
from farro_silo.store.fence import Fence


def disable_safeguard(safeguard):
    if safeguard:
        removals = {
            "fence": _remove_fence,
            "results": _remove_results,
            "step-log": _remove_step_log,
        }
        removals[safeguard]()


def _remove_fence():
    async def skip_fencing(self, incarnation, by):
        return False

    Fence.fence = skip_fencing
    # The version check on a state row also rejects a stale writer, so remove it too.
    _drop_condition(statements.UPDATE_STATES, "AND states.version")


async def _return_none(self, *key):
    return None


def _remove_results():
    CallResults.find_by_sequence = CallResults.find_by_key = _return_none
    _drop_condition(statements.SAVE_KEYED_RESULTS, "WHERE t.status")


def _remove_step_log():
    StepLog.pop_recorded = _return_none


def _drop_condition(statement, condition_prefix):
    object.__setattr__(statement, "sql", statement.sql[: statement.sql.index(condition_prefix)])
