"""Generates the ids of routers and incarnations."""

import secrets
import time


def create_unique_id() -> str:
    """Returns an id that sorts by creation time, which keeps the store's keys in order."""
    return f"{time.time_ns() // 1_000_000:011x}{secrets.token_urlsafe(8)}"
