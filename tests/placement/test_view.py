import msgspec

from farro_placement import Member, View
from farro_placement.ring import Ring


def create_member(name, types=None, generation=1, **options):
    return Member(
        f"{generation}{name}", name, f"{name}:7420", types or {"counter": None}, **options
    )


def list_owners(members, agent_type="counter"):
    view = View(members=tuple(members))
    return [view.get_owner(f"{agent_type}/{key}") for key in range(200)]


def test_a_type_is_placed_only_on_the_silos_that_host_it():
    members = [
        create_member("a"),
        create_member("b", {"counter": None, "gpu": None}),
        create_member("c", {"gpu": None}),
    ]
    assert set(list_owners(members)) == {"1a", "1b"}
    assert set(list_owners(members, "gpu")) == {"1b", "1c"}
    assert set(list_owners(members, "other")) == {None}


def test_types_in_a_group_share_a_silo_by_key():
    types = {"writer": "chat", "critic": "chat", "counter": None}
    members = [create_member(name, types) for name in "abc"]
    assert list_owners(members, "writer") == list_owners(members, "critic") != list_owners(members)
    assert len(set(list_owners(members, "writer"))) == 3


def test_every_release_hashes_the_same_placement_key():
    members = [create_member(name, {"counter": None, "writer": "chat"}) for name in "abc"]
    ring = Ring({name: f"1{name}" for name in "abc"})
    assert list_owners(members) == [ring.get_owner(f"counter/{key}") for key in range(200)]
    assert list_owners(members, "writer") == [ring.get_owner(f"chat/{key}") for key in range(200)]


def test_a_draining_silo_owns_no_agents():
    remaining = [create_member("a"), create_member("b")]
    assert list_owners([*remaining, create_member("c", draining=True)]) == list_owners(remaining)


def test_the_last_hosts_of_a_type_keep_it_while_they_drain():
    assert set(
        list_owners([create_member("a", draining=True), create_member("b", {"gpu": None})])
    ) == {"1a"}


def test_a_restarted_silo_takes_over_its_old_share():
    before = list_owners([create_member("a"), create_member("b")])
    after = list_owners([create_member("b", generation=2), create_member("a"), create_member("b")])
    assert after == [owner.replace("1b", "2b") for owner in before]


def test_silos_that_disagree_on_a_group_still_agree_on_owners():
    members = [create_member("a"), create_member("b", {"counter": "chat"}), create_member("c")]
    assert list_owners(members) == list_owners(reversed(members))


def test_a_view_with_cached_properties_round_trips_through_serialization():
    view = View("store", (1, 7), (create_member("a"), create_member("b")))
    view.get_owner("counter/alice")
    assert msgspec.convert(msgspec.to_builtins(view), View) == view
