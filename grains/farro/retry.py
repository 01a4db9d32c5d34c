"""When a failed step is attempted again."""

import math
import random
from dataclasses import dataclass

from farro.errors import DefinitionError


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """How often a step is attempted, and the delays in seconds between its attempts.

    An error that asks for a delay, as `RetryAfter` does, is always retried, after that delay.
    """

    max_attempts: int = 5
    initial_delay: float = 1.0
    multiplier: float = 2.0
    max_delay: float = 60.0
    retry_on: type[Exception] | tuple[type[Exception], ...] = Exception

    def __post_init__(self) -> None:
        if not (type(self.max_attempts) is int and self.max_attempts > 0):
            raise DefinitionError(
                f"max_attempts= must be an integer above 0, not {self.max_attempts!r}"
            )
        for name, minimum in (("initial_delay", 0), ("max_delay", 0), ("multiplier", 1)):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and minimum <= value < math.inf):
                raise DefinitionError(f"{name}= must be a number from {minimum} up, not {value!r}")

    def compute_delay(self, attempt: int) -> float:
        """Returns the delay after `attempt`, less up to a tenth, so that retries spread out."""
        try:
            delay = min(
                self.initial_delay * float(self.multiplier) ** (attempt - 1), self.max_delay
            )
        except OverflowError:
            delay = self.max_delay
        return delay * random.uniform(0.9, 1.0)


DEFAULT_POLICY = RetryPolicy(retry_on=())
"""Retries only an error that asks for a delay."""
