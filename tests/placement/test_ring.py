import hashlib
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farro_placement.ring import Ring

ADDRESSES = [f"counter/{key}" for key in range(2000)]
silo_names = st.text(min_size=1, max_size=20)


def create_ring(silos):
    return Ring({name: name for name in silos})


@settings(max_examples=30)
@given(st.sets(silo_names, min_size=10, max_size=10))
def test_the_largest_share_of_ten_silos_is_at_most_ten_percent_over_the_mean(silos):
    assert max(create_ring(silos).shares.values()) <= 0.11


@pytest.mark.parametrize("pattern", ["10.0.0.{}:7420", "127.0.0.1:742{}", "farro-{}"])
def test_agents_are_distributed_in_proportion_to_the_shares(pattern):
    ring = create_ring(map(pattern.format, range(10)))
    counts = Counter(ring.get_owner(f"counter/{key}") for key in range(100_000))
    assert max(counts.values()) <= 11_000
    assert {name: count / 100_000 for name, count in counts.items()} == pytest.approx(
        ring.shares, abs=0.004
    )


@settings(max_examples=25)
@given(st.lists(silo_names, min_size=2, max_size=8, unique=True))
def test_a_join_moves_only_the_joiners_share(silos):
    before, after = create_ring(silos[1:]), create_ring(silos)
    moved = [
        after.get_owner(address)
        for address in ADDRESSES
        if before.get_owner(address) != after.get_owner(address)
    ]
    assert set(moved) == {silos[0]}
    assert len(moved) / len(ADDRESSES) == pytest.approx(1 / len(silos), rel=0.25)


def test_the_order_of_silos_does_not_matter():
    assert list(map(create_ring("abc").get_owner, ADDRESSES)) == list(
        map(create_ring("cab").get_owner, ADDRESSES)
    )


def test_placement_is_identical_in_every_release():
    """If this fails, silos of two releases would disagree on owners during an upgrade."""
    ring = create_ring("abc")
    assert (
        "".join(map(ring.get_owner, [*ADDRESSES[:20], "writer/Zoë", "writer/日本/語"]))
        == "aacbaacccbcccbbccbbbca"
    )
    all_owners = "".join(ring.get_owner(f"counter/{key}") for key in range(50_000))
    assert hashlib.sha256(all_owners.encode()).hexdigest()[:16] == "c277584f40fc59c8"
