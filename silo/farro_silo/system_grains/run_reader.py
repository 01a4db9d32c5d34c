"""The grain that reads runs from the store, so that no read activates a run's agent."""

import math

from farro import Agent, InvalidMessage, handler
from farro.ids import check_agent_type
from farro.run_messages import GetRun, GetRunHistory, HistoryPage, ListRuns
from farro.runs import RunStatus
from farro_silo.runs import run_log
from farro_silo.store import Store
from farro_silo.store.messages import get_key_range

MAX_LISTED_RUNS = 1000


class RunReader(Agent[None]):
    """Reports the status and the history of any run, and lists runs."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @handler(readonly=True)
    async def get_status(self, message: GetRun) -> RunStatus:
        return (await run_log.find_run(self._store, message.run_id)).build_status()

    @handler(readonly=True)
    async def get_history(self, message: GetRunHistory) -> HistoryPage:
        record = await run_log.find_run(self._store, message.run_id)
        return await run_log.read_history(self._store, record, max(message.cursor, 0))

    @handler(readonly=True)
    async def list_statuses(self, message: ListRuns) -> list[RunStatus]:
        if not 0 < message.limit <= MAX_LISTED_RUNS:
            raise InvalidMessage(f"limit= must be 1 to {MAX_LISTED_RUNS:,}, not {message.limit}")
        start, end = get_key_range(None)
        if message.agent_type is not None:
            check_agent_type(message.agent_type)
            start = f"{message.agent_type}/{message.key_prefix}".encode()
            end = start + b"\xff"
        elif message.key_prefix:
            raise InvalidMessage("key_prefix= needs agent_type=")
        before = (math.inf, "")
        if message.before is not None:
            last = await run_log.find_run(self._store, message.before)
            before = (last.created_at, last.id)
        records = await self._store.runs.list_newest(
            (start, end), message.state, message.since or 0.0, before, message.limit
        )
        return [record.build_status() for record in records]
