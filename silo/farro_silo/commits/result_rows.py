"""The rows of a batch for its calls' results."""

from collections import defaultdict
from collections.abc import Mapping

from farro_silo.commits.write import SenderSequence, SequencedResult
from farro_silo.store import statements as sql
from farro_silo.store.call_results import CallResult, KeyedResult, encode_results
from farro_silo.store.database import Row, Statement


class ResultRows:
    """Collects results. `stored` has those that a conflict showed to be in the store already."""

    def __init__(
        self, rows: defaultdict[Statement, list[Row]], stored: Mapping[str, CallResult]
    ) -> None:
        self.by_key: dict[str, KeyedResult] = {}
        self._rows = rows
        self._stored = stored
        self.by_sender: defaultdict[tuple[int, str], list[CallResult]] = defaultdict(list)
        self._sequences: dict[tuple[str, str], SenderSequence] = {}

    def find(self, key: str) -> CallResult | None:
        added = self.by_key.get(key)
        return added.result if added else self._stored.get(key)

    def can_add(self, keyed: KeyedResult) -> bool:
        existing = self.find(keyed.key)
        return existing is None or keyed.result.can_overwrite(existing)

    def add(self, new: SequencedResult | KeyedResult) -> None:
        if isinstance(new, SequencedResult):
            self.by_sender[new.expires_at, new.sender].append(new.result)
        else:
            self.by_key[new.key] = new

    def add_sequence(self, agent: str, new: SenderSequence) -> None:
        added = self._sequences.setdefault((new.sender, agent), new)
        if new.sequence > added.sequence:
            self._sequences[new.sender, agent] = new

    def finish(self) -> None:
        rows = self._rows
        for (expires_at, sender), results in self.by_sender.items():
            sequences = [result.sequence for result in results]
            row = (expires_at, sender, min(sequences), max(sequences), encode_results(results))
            rows[sql.SAVE_SEQUENCED_RESULTS].append(row)
        for keyed in self.by_key.values():
            result, scope = keyed.result, keyed.scope.encode() if keyed.scope else None
            rows[sql.SAVE_KEYED_RESULTS].append(
                (
                    keyed.key,
                    result.checkpoint_count,
                    result.status,
                    result.body,
                    keyed.fingerprint,
                    scope,
                    keyed.expires_at,
                )
            )
        for (sender, agent), last in self._sequences.items():
            rows[sql.SAVE_SENDER_SEQUENCES].append(
                (sender, agent.encode(), last.sequence, last.expires_at)
            )
