"""Generates the clients' load, and records the outcome of each operation."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from checker.app import Append, Count, Forward, Plan, Remove
from checker.invariants import LEDGER_TYPES_BY_ROUTE
from farro import AgentError, FarroError, NotDelivered, OutcomeUnknown
from farro_silo.activations.shared_state import PARTIAL_COMMIT

ROUTES = tuple(LEDGER_TYPES_BY_ROUTE)
_STRATEGIES = ("read then write", "fallback", "no-op then write")
_ACTIVE_KEY_COUNT = 24
_VALUES_PER_KEY = 200
_MAX_IN_FLIGHT = 400


@dataclass
class Attempt:
    """One client's attempt to append `value` by `route`, and its outcome."""

    value: str
    client_index: int
    key: str
    route: str
    outcome: str = "pending"
    position: int | None = None
    """The ledger's length, according to the reply."""
    sent_at: float = 0.0
    duration_seconds: float = 0.0


class History:
    """The load generator, and its record of every attempt and unexpected error.

    `slow_turn_weight` is the approximate fraction of turns that take 4 s.
    """

    def __init__(self, slow_turn_weight):
        self._slow_turn_weight = slow_turn_weight
        self.attempts = []
        """Every attempt, in the order in which it was sent."""
        self.violations = []
        self.read_count = self.no_op_count = self.replay_count = self.partial_commit_count = 0
        self.unexpected_errors = Counter()
        """The count of each error that neither a short timeout nor a planned failure explains."""
        self._max_observed_lengths = defaultdict(int)
        self._value_counter = itertools.count()
        self.is_stopping = False

    async def generate_load(self, client_index, client, random, values_per_second):
        in_flight_limit = asyncio.Semaphore(_MAX_IN_FLIGHT)
        async with asyncio.TaskGroup() as tasks:
            while not self.is_stopping:
                await asyncio.sleep(random.expovariate(values_per_second / 2))
                # Keys are replaced as they fill, and get their values in bursts.
                generation = len(self.attempts) // (_ACTIVE_KEY_COUNT * _VALUES_PER_KEY)
                key = f"{generation}-{random.randrange(_ACTIVE_KEY_COUNT)}"
                route = random.choice(ROUTES)
                sends = [
                    self._append_value(client_index, client, key, route, random)
                    for _ in range(random.randint(1, 3))
                ]
                for send in (*sends, self._read_length(client, key)):
                    await in_flight_limit.acquire()
                    tasks.create_task(send).add_done_callback(lambda _: in_flight_limit.release())

    async def _append_value(self, client_index, client, key, route, random):
        attempt = Attempt(
            f"{next(self._value_counter)}", client_index, key, route, sent_at=time.monotonic()
        )
        self.attempts.append(attempt)
        delay = random.choices((0, 0.02, 0.3, 4), (0.9, 0.09, 0.01, self._slow_turn_weight))[0]
        append = Append(
            attempt.value, delay, should_fail=route == "call" and random.random() < 0.05
        )
        forward = Forward(append, checkpoint=random.random() < 0.3)
        plan = Plan(append, random.choice(_STRATEGIES), 0.4 if route == "replayed tell" else 0.0)
        has_short_timeout = random.random() < 0.05
        timeout = random.choice((0.002, 0.05, 0.5)) if has_short_timeout else 120
        send, target, message = {
            "call": (client.call, f"ledger/{key}", append),
            "tell": (client.tell, f"ledger/{key}", append),
            "publish": (client.publish, f"values/{key}", append),
            "relay call": (client.call, f"relay/{key}", forward),
            "relay tell": (client.tell, f"relay/{key}", forward),
            "journal call": (client.call, f"journal/{key}", append),
            "stateless call": (client.call, f"stateless/{key}", plan),
            "stateless tell": (client.tell, f"stateless/{key}", plan),
            "replayed tell": (client.tell, f"single_attempt/{key}", plan),
            "reentrant call": (client.call, f"reentrant/{key}", append),
            "reentrant tell": (client.tell, f"reentrant/{key}", append),
            "autogen call": (client.call, f"autogen/{key}", append),
        }[route]
        no_op_task = None
        if route in ("call", "journal call", "stateless call") and random.random() < 0.5:
            no_op_call = self._send_no_op(client, target, attempt.value)
            no_op_task = asyncio.Task(no_op_call, loop=asyncio.get_running_loop(), eager_start=True)
        min_length = self._max_observed_lengths[key]
        try:
            reply = await send(target, message, timeout=timeout)
            attempt.position = reply if route in ("call", "relay call") else None
            attempt.outcome = "acknowledged"
        except (NotDelivered, AgentError, OutcomeUnknown) as error:
            # A relay that fails has made a call, which is not rolled back.
            is_rolled_back = isinstance(error, AgentError) and route == "call"
            is_rejected = isinstance(error, NotDelivered)
            attempt.outcome = (
                "rejected" if is_rejected else "rolled back" if is_rolled_back else "unknown"
            )
            is_reentrant = route in ("reentrant call", "autogen call")
            is_partial = is_reentrant and PARTIAL_COMMIT in str(error)
            self.partial_commit_count += is_partial
            if not (has_short_timeout or is_partial or (is_rolled_back and append.should_fail)):
                self.unexpected_errors[f"{route}: {error!r:.200}"] += 1
        attempt.duration_seconds = time.monotonic() - attempt.sent_at
        if attempt.position is not None:
            self._check_length(key, attempt.position, min_length + 1)
        if no_op_task:
            await no_op_task

    async def _send_no_op(self, client, target, value):
        try:
            await client.call(target, Remove(value), timeout=120)
            self.no_op_count += 1
        except FarroError as error:
            if not (target.startswith("stateless/") and "out of order" in str(error)):
                self.unexpected_errors[f"no-op: {error!r:.200}"] += 1

    async def replay_dead_letters(self, client):
        """Replays the dead letters of planned failures, and returns their count."""
        count = await client.replay_dead_letters("single_attempt")
        self.replay_count += count
        return count

    async def replay_until_stopped(self, client):
        while not self.is_stopping:
            await self.replay_dead_letters(client)
            await asyncio.sleep(0.5)

    async def _read_length(self, client, key):
        min_length = self._max_observed_lengths[key]
        try:
            length = await client.call(f"ledger/{key}", Count(), timeout=120)
            self._check_length(key, length, min_length)
            self.read_count += 1
        except (NotDelivered, OutcomeUnknown) as error:
            self.unexpected_errors[f"read: {error!r:.200}"] += 1

    def _check_length(self, key, length, min_length):
        if length < min_length:
            self.violations.append(
                f"stale read of ledger/{key}: length {length}, expected at least {min_length}"
            )
        self._max_observed_lengths[key] = max(self._max_observed_lengths[key], length)
