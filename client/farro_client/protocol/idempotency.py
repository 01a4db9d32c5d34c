"""Hashes that identify a repeated message. They are stored, so their inputs must not change."""

import hashlib

import msgspec
from xxhash import xxh3_128_digest

from farro.codec import get_plain_codec

_encode_msgpack = msgspec.msgpack.Encoder().encode


def compute_digest(*parts: str | bytes) -> str:
    return hashlib.sha256(_encode_msgpack(parts)).hexdigest()[:32]


def hash_idempotency_key(kind: str, address: str, message_name: str, idempotency_key: str) -> str:
    """Scopes `idempotency_key` to `kind` (call, tell or publish), `address` and `message_name`."""
    return compute_digest(kind, address, message_name, idempotency_key)


def fingerprint_body(message_name: str, body: bytes) -> bytes:
    """Returns a hash of a JSON body that ignores its whitespace, key order and compression."""
    return xxh3_128_digest(
        msgspec.json.encode(get_plain_codec(message_name).decode(body), order="sorted")
    )
