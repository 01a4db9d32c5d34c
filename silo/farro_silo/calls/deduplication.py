"""Finds what earlier attempts at a call have stored, which implements the retry rule."""

import asyncio

from farro.codec import PLAIN_CODEC, get_codec
from farro.errors import IdempotencyKeyReused, InvalidMessage, InvalidValue, OutcomeUnknown
from farro.run_messages import EnqueueRun
from farro_client.protocol.frames import RETRY, Envelope, Request
from farro_client.protocol.idempotency import fingerprint_body
from farro_silo.store import Store
from farro_silo.store.call_results import SUCCEEDED, CallResult


def may_be_duplicate(request: Request) -> bool:
    """Returns whether an earlier attempt at `request` may have reached a silo."""
    envelope = request.envelope
    is_keyed = envelope is not None and envelope.key is not None and envelope.may_be_duplicate
    return is_keyed or bool(request.flags & RETRY)


def fingerprint_request(request: Request) -> bytes | None:
    """Returns the hash of the body of a request that has an idempotency key."""
    envelope = request.envelope
    if envelope is None or envelope.key is None or envelope.is_key_derived:
        return None
    try:
        if request.name == EnqueueRun.__name__:
            # Its body is JSON inside a string, whose key order must not count either.
            start = get_codec(EnqueueRun).decode(request.body)
            parts = [start.name, start.if_busy, PLAIN_CODEC.decode(start.body.encode())]
            return fingerprint_body(request.name, PLAIN_CODEC.encode(parts))
        return fingerprint_body(request.name, request.body)
    except InvalidValue as error:
        raise InvalidMessage.from_invalid_value(error) from None


async def acquire_key(running_keys: dict[str, asyncio.Event], key: str) -> None:
    """Waits until no other turn is running under `key`, so that a duplicate gets its result."""
    while (ended := running_keys.get(key)) is not None:
        await ended.wait()
    running_keys[key] = asyncio.Event()


async def find_result(
    store: Store, request: Request, sender: str, fingerprint: bytes | None
) -> CallResult | None:
    """Returns the call's stored result. Raises if one may have been deleted."""
    envelope, results = request.envelope, store.results
    if envelope is None or envelope.key is None:
        result = await results.find_by_sequence(sender, request.sequence, request.expires_at)
        if result is None:
            await results.check_not_expired(request.expires_at)
        return result
    keyed = await results.find_by_key(envelope.key)
    # A nested call's body may differ between attempts, as when a model generates it.
    if keyed and keyed.fingerprint not in (None, fingerprint) and not envelope.call_chain:
        raise IdempotencyKeyReused(
            f"the idempotency key was already used for a {request.name} to "
            f"{envelope.destination or request.target} with a different body; "
            "send the same body again, or use a new key"
        )
    if keyed and keyed.result.status == SUCCEEDED:
        return keyed.result
    if request.flags & RETRY and (
        failure := await results.find_by_sequence(sender, request.sequence, request.expires_at)
    ):
        return failure
    if keyed is None and envelope.is_key_derived:
        await _check_not_deleted(store, request, envelope)
    return keyed.result if keyed else None


async def _check_not_deleted(store: Store, request: Request, envelope: Envelope) -> None:
    if envelope.scope is None:
        await store.results.check_not_expired(envelope.expires_at)
    elif (request.flags & RETRY or envelope.follows_retry) and not (
        await store.retention.is_scope_open(envelope.scope)
    ):
        raise OutcomeUnknown(
            f"{request.name} to {request.target} was sent again after its outermost message "
            "had completed, which deleted the result of any earlier attempt"
        )
