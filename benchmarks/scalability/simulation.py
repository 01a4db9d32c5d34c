"""The cases that simulate one silo's join to a large cluster.

They use the real ring, handoff rules and frames, and start no silo.
"""

from time import perf_counter

from farro_client.protocol import frames
from farro_client.protocol.ids import create_unique_id
from farro_placement import Member, View
from farro_placement.handoff import Handoff
from scalability.cases import register_case

SILO_COUNTS = (100, 1000)
AGENT_TYPES = dict.fromkeys(f"type-{index}" for index in range(10))


def create_views(silo_count):
    """Return the views of a cluster of `silo_count` silos, before and after one more joins."""
    members = []
    for index in range(silo_count + 1):
        address = f"10.0.{index // 250}.{index % 250}:7420"
        members.append(Member(create_unique_id(), f"silo-{index}", address, AGENT_TYPES))
    return View("cluster", (0, 0), tuple(members[:-1])), View("cluster", (0, 1), tuple(members))


@register_case("the ring's rebuild, in each silo and client", *SILO_COUNTS)
async def measure_ring(silo_count, cluster):
    old_view, new_view = create_views(silo_count)
    old_owners = {
        address: old_view.get_owner(address)
        for address in (f"type-0/{key}" for key in range(200_000))
    }
    started_at = perf_counter()
    new_view.get_owner("type-0/0")  # The first lookup builds the ring.
    seconds = perf_counter() - started_at
    moved_count = sum(owner != new_view.get_owner(address) for address, owner in old_owners.items())
    return f"{1000 * seconds:,.0f} ms; {moved_count / len(old_owners):.2%} of agents move"


@register_case("each silo's processing of the other silos' handoff messages", *SILO_COUNTS)
async def measure_releases(silo_count, cluster):
    old_view, new_view = create_views(silo_count)
    local_incarnation, *peer_incarnations = old_view.by_incarnation
    handoff = Handoff(local_incarnation, old_view, ())
    for incarnation in peer_incarnations:
        handoff.record_handoff_started(incarnation, old_view.version, {})
    started_at = perf_counter()
    handoff.apply_view(new_view)
    for incarnation in new_view.by_incarnation.keys() - {local_incarnation}:
        handoff.record_handoff_started(incarnation, new_view.version, {})
    assert handoff.is_settled
    return f"{1000 * (perf_counter() - started_at):,.1f} ms"


@register_case("the traffic between all silos, with no busy agent", *SILO_COUNTS)
async def measure_traffic(silo_count, cluster):
    _, view = create_views(silo_count)
    connection_count = silo_count * (silo_count + 1)
    frames_per_connection = [
        frames.NewView(view),
        frames.HandoffStarted(view.version, {}),
        frames.ViewSync(view.version),
        frames.ViewSyncAck(view.version),
    ]
    frame_count = connection_count * len(frames_per_connection)
    total_bytes = connection_count * len(frames.encode_frames(frames_per_connection))
    return f"{frame_count:,} frames, {total_bytes / 2**20:,.0f} MiB"
