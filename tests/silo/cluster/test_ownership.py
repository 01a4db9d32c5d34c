"""Which silo activates an agent, and which activations survive a view change."""

import asyncio

from farro import App
from farro_silo.activations import ownership_scan
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Ledger,
    Read,
    create_inline_message,
    create_ledger_app,
)
from harness.polling import wait_until


async def test_agents_with_the_same_group_and_key_are_placed_on_the_same_silo(store_url):
    app = App()
    for name in ("writer", "critic"):
        app.agent(name, group="chat")(Ledger)
    async with LocalCluster(app, 3, store=store_url) as cluster:
        owners = [cluster.silo_of(f"writer/{key}") for key in range(60)]
        await asyncio.gather(*(cluster.client.call(f"critic/{key}", Read()) for key in range(60)))
        assert [silo.activations for silo in cluster.silos] == list(
            map(owners.count, cluster.silos)
        )
        assert len(set(owners)) == 3


async def test_ownership_scan_deactivates_only_idle_agents_that_had_another_owner(monkeypatch):
    async def mark_instance(agent, ctx):
        was_marked, agent.marked = hasattr(agent, "marked"), True
        return was_marked

    async with LocalCluster(create_ledger_app(), 1) as cluster:
        call, [first_silo] = cluster.client.call, cluster.silos
        targets = [f"ledger/{key}" for key in range(60)]
        await asyncio.gather(
            *(call(target, create_inline_message(mark_instance)) for target in targets)
        )
        monkeypatch.setattr(ownership_scan, "_BATCH_SIZE", 0)
        second_silo = await cluster.add_silo()
        moved_targets = [target for target in targets if cluster.silo_of(target) is second_silo]
        await asyncio.gather(*(call(target, Append("moved")) for target in moved_targets))
        await cluster.stop_silo(second_silo)

        async def assert_only_moved_agents_reactivate(checked_targets):
            for target in checked_targets:
                assert await call(target, Read()) == ["moved"] * (target in moved_targets)
                assert await call(target, create_inline_message(mark_instance)) == (
                    target not in moved_targets
                )

        await assert_only_moved_agents_reactivate(targets[::2])
        monkeypatch.setattr(ownership_scan, "_BATCH_SIZE", 7)
        await wait_until(lambda: not first_silo._get_runtime().catalog.ownership_scan.backlogs)
        await assert_only_moved_agents_reactivate(targets[1::2])
        assert 0 < len(moved_targets) < first_silo.activations == 60
