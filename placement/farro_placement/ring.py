"""The consistent-hash ring. Every silo and client must compute it identically, in every release."""

import hashlib
import struct
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property, lru_cache

from xxhash import xxh3_64_intdigest

# A silo's share has a relative standard deviation of about 1/sqrt(tokens), which is 2.2% here.
# An imbalance of 10% is therefore more than four standard deviations.
TOKENS_PER_SILO = 2048


@lru_cache(maxsize=1024)
def _generate_tokens(seed: str) -> tuple[int, ...]:
    digest = hashlib.shake_128(seed.encode()).digest(8 * TOKENS_PER_SILO)
    return tuple(sorted(struct.unpack(f">{TOKENS_PER_SILO}Q", digest)))


class Ring:
    """Maps a placement key to the owner of the first token at or after the key's hash."""

    def __init__(self, owners_by_seed: Mapping[str, str]) -> None:
        owners_by_token: dict[int, str] = {}
        for seed, owner in sorted(owners_by_seed.items()):
            owners_by_token.update(dict.fromkeys(_generate_tokens(seed), owner))
        self._tokens = sorted(owners_by_token)
        self._owners = [owners_by_token[token] for token in self._tokens]
        self._owners.append(self._owners[0])  # past the last token, the ring wraps
        self.sole_owner = self._owners[0] if len(owners_by_seed) == 1 else None

    def get_owner(self, placement_key: str) -> str:
        return self._owners[bisect_left(self._tokens, xxh3_64_intdigest(placement_key.encode()))]

    @cached_property
    def shares(self) -> dict[str, float]:
        """The fraction of the hash space that each owner has."""
        shares = dict.fromkeys(self._owners, 0.0)
        previous = self._tokens[-1] - 2**64
        for token, owner in zip(self._tokens, self._owners, strict=False):
            shares[owner] += (token - previous) / 2**64
            previous = token
        return shares


@lru_cache(maxsize=64)
def get_ring(owners_by_seed: tuple[tuple[str, str], ...]) -> Ring:
    """Returns a cached ring, which types with the same hosts and successive views share."""
    return Ring(dict(owners_by_seed))
