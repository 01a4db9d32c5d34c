"""Deactivation by estimated memory."""

import pytest

from farro.agent_type import AgentType
from farro.limits import MIB
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.memory_meter import ACTIVATION_OVERHEAD_BYTES
from farro_silo.activations.states import OWNED
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.container_memory import compute_default_activation_bytes
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Ledger, Read, create_ledger_app
from harness.polling import wait_until


async def test_least_recently_used_agents_are_deactivated_above_the_limit():
    deactivated_keys, value = [], "x" * 100_000

    class RecordingLedger(Ledger):
        async def on_deactivate(self):
            deactivated_keys.append(self.id.key)

    app = create_ledger_app(RecordingLedger)
    async with LocalCluster(app, 1, max_activation_bytes=700_000) as cluster:
        for key in "abcde":
            await cluster.client.call(f"ledger/{key}", Append(value))
        await wait_until(lambda: len(deactivated_keys) >= 2)
        assert deactivated_keys == ["a", "b"]
        # A state that is only loaded counts too.
        assert await cluster.client.call("ledger/a", Read()) == [value]
        await wait_until(lambda: len(deactivated_keys) >= 3)
        assert deactivated_keys == ["a", "b", "c"]


async def test_estimate_follows_growth_deletion_removal_and_a_view_change():
    catalog = Catalog()
    type_context = AgentTypeContext(AgentType("ledger", Ledger), {}, 1.0)
    first, second = (catalog.create(type_context, f"ledger/{key}", OWNED) for key in "ab")
    for activation in (first, second):
        activation.state_cache.mark_committed(b"x" * MIB)
    assert catalog.memory.total_bytes == 2 * (2 * MIB + ACTIVATION_OVERHEAD_BYTES)
    first.state_cache.mark_committed(None)
    assert catalog.memory.total_bytes < 3 * MIB
    catalog.remove(first)
    catalog.ownership_scan.begin(type_context, [], lambda address: False)
    assert catalog.memory.total_bytes == 0


@pytest.mark.parametrize(
    ("cgroup", "files", "process_count", "expected_mib"),
    [
        ("0::/", {}, 1, 1024),
        ("0::/", {"memory.max": 600 * MIB}, 1, 200),
        ("0::/", {"memory.max": 600 * MIB}, 2, 100),
        ("0::/", {"memory.max": 9000 * MIB}, 1, 1024),
        ("0::/pod/silo", {"pod/silo/memory.max": "max", "pod/memory.max": 300 * MIB}, 1, 100),
        ("5:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 300 * MIB}, 1, 100),
    ],
)
def test_default_limit_follows_the_container(tmp_path, cgroup, files, process_count, expected_mib):
    contents = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, content in {"proc/self/cgroup": cgroup, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert compute_default_activation_bytes(process_count, tmp_path) == expected_mib * MIB
