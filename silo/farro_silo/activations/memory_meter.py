"""Estimates the memory that a silo's activations use."""

import asyncio
import math

ACTIVATION_OVERHEAD_BYTES = 768
_BYTES_PER_VALUE = 48
_BYTES_PER_CONTAINER = 128


def estimate_state_bytes(body: bytes) -> int:
    """Returns the approximate memory of the JSON `body` and of the objects that it encodes."""
    container_count = body.count(b"{") + body.count(b"[")
    return (
        2 * len(body) + _BYTES_PER_VALUE * body.count(b",") + _BYTES_PER_CONTAINER * container_count
    )


class MemoryMeter:
    """The sum of the activations' estimates. It sets `exceeded` when that passes `max_bytes`."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.max_bytes = max_bytes
        self.total_bytes = 0
        self.exceeded = asyncio.Event()

    def add_bytes(self, byte_count: int) -> None:
        self.total_bytes += byte_count
        if self.total_bytes > self.max_bytes and byte_count > 0:
            self.exceeded.set()
