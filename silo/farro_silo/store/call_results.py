"""Reads the stored results of calls, from which a repeated call is answered without running.

A result is stored under the call's key if it has one, and otherwise under its sender's sequence
number. A failure is stored under the sequence number only, so that a resend runs again.
"""

from collections.abc import Iterable
from typing import Final

import msgspec

from farro.errors import OutcomeUnknown
from farro_silo.store.database import Statement
from farro_silo.store.retrying_reader import RetryingReader

# A result's status. For one checkpoint count, a higher status replaces a lower one.
CHECKPOINTED: Final = 0
PARTIAL: Final = 1
"""An interleaved turn has committed part of the call's changes, so the call can't run again."""
SUCCEEDED: Final = 2
FAILED: Final = 3


class CallResult(msgspec.Struct, array_like=True, gc=False):
    """The stored progress of a call: its last checkpoint, or its outcome."""

    sequence: int
    """The sender's sequence number; 0 for a result that was read by key."""
    checkpoint_count: int
    status: int
    body: bytes | None = None
    """The reply, or the encoded error."""

    def can_overwrite(self, stored: CallResult) -> bool:
        """Returns whether this result may overwrite `stored`. An outcome is never replaced."""
        is_later = (stored.checkpoint_count, stored.status) < (self.checkpoint_count, self.status)
        return is_later and stored.status < SUCCEEDED


class KeyedResult(msgspec.Struct, gc=False):
    """A result that is stored under an idempotency key, or under a nested call's derived key."""

    key: str
    result: CallResult
    fingerprint: bytes | None = None
    """For an idempotency key, the hash of the message body."""
    scope: str | None = None
    expires_at: int = 0


encode_results = msgspec.msgpack.Encoder().encode
_decode_results = msgspec.msgpack.Decoder(list[CallResult]).decode

_FIND_BY_KEY = Statement(
    "key text",
    """SELECT t.key, checkpoint_count, status, body, fingerprint FROM r
    JOIN keyed_results t ON t.key = r.key""",
)
_GET_LAST_SEQUENCE = Statement(
    "sender text, agent blob",
    """SELECT t.sender, t.agent, sequence FROM r
    JOIN sender_sequences t ON t.sender = r.sender AND t.agent = r.agent""",
)


class CallResults:
    """Queries on the stored results of calls."""

    def __init__(self, reader: RetryingReader) -> None:
        self._reader = reader

    async def find_by_key(self, key: str) -> KeyedResult | None:
        row = await self._reader.lookup(_FIND_BY_KEY, key)
        return KeyedResult(key, CallResult(0, row[1], row[2], row[3]), row[4]) if row else None

    async def find_by_keys(self, keys: Iterable[str]) -> dict[str, CallResult]:
        rows = await self._reader.fetch_for_rows(_FIND_BY_KEY, [(key,) for key in keys])
        return {row[0]: CallResult(0, row[1], row[2], row[3]) for row in rows}

    async def find_by_sequence(
        self, sender: str, sequence: int, expires_at: int
    ) -> CallResult | None:
        rows = await self._reader.fetch(
            """SELECT body FROM sequenced_results
            WHERE expires_at = $1 AND sender = $2 AND $3 BETWEEN min_sequence AND max_sequence""",
            expires_at,
            sender,
            sequence,
        )
        results = (result for row in rows for result in _decode_results(row[0]))
        return max(
            (result for result in results if result.sequence == sequence),
            key=lambda result: (result.checkpoint_count, result.status),
            default=None,
        )

    async def get_last_sequence(self, sender: str, agent: str) -> int:
        """Returns the highest recorded sequence number that `sender` has committed at `agent`."""
        row = await self._reader.lookup(_GET_LAST_SEQUENCE, sender, agent.encode())
        return row[2] if row else 0

    async def check_not_expired(self, expires_at: int) -> None:
        """Raises `OutcomeUnknown` if the results that expire at `expires_at` may have been deleted.

        They are deleted early only if the store's clock has been ahead.
        """
        sql = "SELECT 1 FROM counters WHERE name = 'results_deleted_until' AND value >= $1"
        if await self._reader.fetch(sql, expires_at):
            raise OutcomeUnknown(
                f"the call's result may have expired, as results with expires_at <= {expires_at} "
                "have been deleted; check the store's clock"
            )
