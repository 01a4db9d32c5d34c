"""The registry of benchmark cases, and the helpers that the cases share."""

import random
from collections.abc import Awaitable, Callable
from itertools import cycle
from pydoc_data.topics import topics
from typing import NamedTuple

from farro_cli.bench.timing import measure_latency
from scalability.cluster import BenchmarkCluster


class Case(NamedTuple):
    """One row of the output. `measure` is called with each of `sizes`, and returns a cell."""

    title: str
    measure: Callable[[int, BenchmarkCluster], Awaitable[str]]
    sizes: tuple[int, ...]


CASES: dict[str, Case] = {}


def register_case(title, *sizes):
    """Return a decorator that registers the function ``measure_NAME`` as the case ``NAME``."""

    def register(function):
        CASES[function.__name__.removeprefix("measure_")] = Case(title, function, sizes)
        return function

    return register


def generate_text(length):
    """Return `length` characters of random words from Python's manual, with quotes and newlines."""
    words = [word for word in " ".join(topics.values()).split(" ") if word]
    return " ".join(random.Random(0).choices(words, k=length))[:length]


async def report_p50(operation, seconds=1):
    """Run `operation` repeatedly for `seconds`, and return its median latency as text."""
    p50_us = (await measure_latency(lambda _: operation(), cycle("k"), seconds)).p50_us
    return f"{p50_us:,.0f} µs" if p50_us < 10_000 else f"{p50_us / 1000:,.0f} ms"
