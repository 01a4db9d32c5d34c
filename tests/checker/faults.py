"""The faults that the checker injects. Each function injects one, waits, and then repairs it."""

import asyncio
import signal
from contextlib import ExitStack

from checker.app import Crash, HoldGil
from farro import ConfigurationError
from farro_silo.activations.quarantine import MAX_CRASHES
from harness import network

# In seconds: long enough for a silo's lease to expire and for its peers to take over.
_LEASE_EXPIRY_DELAY_RANGE = (4.0, 6.0)

FAULTS_WITHOUT_RESTARTS = (
    "stall_gil",
    "freeze_etcd",
    "kill_etcd_leader",
    "kill_etcd",
    "rebuild_etcd",
)
"""The faults after which every running turn must continue."""


async def _sleep_for_fault_duration(random):
    await asyncio.sleep(random.uniform(*random.choice([(0.3, 3.0), _LEASE_EXPIRY_DELAY_RANGE])))


def _list_peer_endpoints(deployment, machine):
    return [(peer.host.ip, peer.port) for peer in deployment.machines if peer is not machine]


def _choose_block_mode(random):
    return random.choice(("drop", "reset"))


async def kill_silo(deployment, random):
    await deployment.kill(machine := random.choice(deployment.running_machines))
    await asyncio.sleep(random.uniform(0, 2))
    await deployment.start(machine)


async def kill_all_silos(deployment, random):
    await deployment.kill(*(machines := deployment.running_machines))
    await deployment.start(*machines)


async def pause_silo(deployment, random):
    silo = random.choice(deployment.running_machines).silo
    silo.send_signal(signal.SIGSTOP)
    await asyncio.sleep(random.uniform(*_LEASE_EXPIRY_DELAY_RANGE))
    silo.send_signal(signal.SIGCONT)


async def stall_gil(deployment, random):
    async with deployment.create_client() as client:
        message = HoldGil(random.randint(4, 8))
        await client.call(f"probe/stall-{random.randrange(100)}", message, timeout=120)


async def _start_until_running(deployment, machine):
    """Returns how many times a poison message killed the silo before it reported its start."""
    for crash_count in range(MAX_CRASHES):
        try:
            await deployment.start(machine)
        except ConfigurationError as error:
            if "ended with code 1" not in str(error):
                raise
        else:
            return crash_count
    return MAX_CRASHES


async def send_poison_message(deployment, random):
    """Restarts each silo that the message kills, until the message is a dead letter."""
    crash_count = 0

    async def wait_for_dead_letter(client):
        while not await client.dead_letters("poison"):
            await asyncio.sleep(0.2)

    async with deployment.create_client() as client:
        await client.tell(f"poison/{random.randrange(100)}", Crash())
        waiter = asyncio.create_task(wait_for_dead_letter(client))
        while True:
            is_dead_letter = waiter.done()
            for machine in deployment.running_machines:
                if machine.silo._process.returncode is not None:
                    crash_count += 1
                    await deployment.kill(machine)
                    crash_count += await _start_until_running(deployment, machine)
            if is_dead_letter:
                break
            await asyncio.wait([waiter], timeout=0.1)
        await waiter
        await client.purge_dead_letters("poison")
    assert crash_count <= MAX_CRASHES, f"one message crashed {crash_count} silos"


async def restart_silos_in_sequence(deployment, random):
    for machine in deployment.running_machines:
        await deployment.stop(machine)
        await deployment.start(machine)


async def join_during_handoff(deployment, random):
    joining, leaving = deployment.spare_machines, random.sample(deployment.running_machines, 2)

    async def remove_silos():
        await asyncio.sleep(random.uniform(0.3, 1.2))
        await asyncio.gather(
            deployment.stop(leaving[0]),
            random.choice((deployment.stop, deployment.kill))(leaving[1]),
        )

    await asyncio.gather(deployment.start(*joining), remove_silos())


async def partition_from_etcd(deployment, random):
    with random.choice(deployment.running_machines).host.block_outgoing(
        deployment.etcd.endpoints, _choose_block_mode(random)
    ):
        await _sleep_for_fault_duration(random)


async def partition_from_store(deployment, random):
    store_endpoint = (deployment.postgres.host, deployment.postgres.port)
    with random.choice(deployment.running_machines).host.block_outgoing(
        [store_endpoint], _choose_block_mode(random)
    ):
        await _sleep_for_fault_duration(random)


async def partition_from_peers(deployment, random):
    machine, mode = random.choice(deployment.running_machines), _choose_block_mode(random)
    blocks_outgoing, blocks_incoming = random.choice(((True, True), (True, False), (False, True)))
    with ExitStack() as stack:
        if blocks_outgoing:
            stack.enter_context(
                machine.host.block_outgoing(_list_peer_endpoints(deployment, machine), mode)
            )
        for peer in deployment.machines if blocks_incoming else ():
            if peer is not machine:
                stack.enter_context(
                    peer.host.block_outgoing([(machine.host.ip, machine.port)], mode)
                )
        await _sleep_for_fault_duration(random)


async def partition_from_etcd_and_peers(deployment, random):
    """Isolates a silo so that it still reaches the store, but cannot learn that it was replaced."""
    machine = random.choice(deployment.running_machines)
    servers = [((), port) for _, port in deployment.etcd.endpoints]
    servers += [
        (peer.host.prefix, peer.port) for peer in deployment.machines if peer is not machine
    ]
    destinations = [*deployment.etcd.endpoints, *_list_peer_endpoints(deployment, machine)]
    with machine.host.block_outgoing(destinations), machine.host.drop_incoming(servers):
        await asyncio.sleep(random.uniform(*_LEASE_EXPIRY_DELAY_RANGE) + 2)


async def disconnect_host(deployment, random):
    with random.choice(deployment.running_machines).host.disconnect():
        await _sleep_for_fault_duration(random)


async def kill_etcd_leader(deployment, random):
    leader = await deployment.etcd.find_leader()
    leader.kill()
    await asyncio.sleep(random.uniform(0.5, 3))
    await asyncio.to_thread(leader.start)


async def kill_etcd(deployment, random):
    deployment.etcd.kill()
    await _sleep_for_fault_duration(random)
    await deployment.etcd.start()


async def freeze_etcd(deployment, random):
    deployment.etcd.send_signal(signal.SIGSTOP)
    await asyncio.sleep(random.uniform(2, 12))
    deployment.etcd.send_signal(signal.SIGCONT)


async def rebuild_etcd(deployment, random):
    deployment.etcd.kill()
    await deployment.etcd.start(empty=True)


async def restart_store(deployment, random):
    await asyncio.to_thread(deployment.postgres.stop, crash=random.random() < 0.5)
    await asyncio.sleep(random.uniform(0, 2))
    await asyncio.to_thread(deployment.postgres.start)


async def fail_over_store(deployment, random):
    await deployment.fail_over_store()


async def fill_disk(deployment, random):
    async with deployment.fill_disk():
        await _sleep_for_fault_duration(random)
    if deployment.postgres:
        # PostgreSQL shuts down when it cannot write its WAL, so restart it.
        await asyncio.to_thread(deployment.postgres.stop, crash=True)
        await asyncio.to_thread(deployment.postgres.start)


def list_supported_faults(deployment):
    """Returns the faults that `deployment` supports, keyed by their names in ``--only``."""
    faults = {
        "kill": kill_silo,
        "kill_all": kill_all_silos,
        "pause": pause_silo,
        "stall_gil": stall_gil,
        "poison_message": send_poison_message,
        "rolling_restart": restart_silos_in_sequence,
        "join_during_handoff": join_during_handoff,
        "kill_etcd_leader": kill_etcd_leader,
        "kill_etcd": kill_etcd,
        "freeze_etcd": freeze_etcd,
        "rebuild_etcd": rebuild_etcd,
    }
    if deployment.postgres:
        faults["restart_store"] = restart_store
        faults["fail_over_store"] = fail_over_store
    if network.is_isolated():
        faults |= {
            "partition_from_etcd": partition_from_etcd,
            "partition_from_peers": partition_from_peers,
            "partition_from_etcd_and_peers": partition_from_etcd_and_peers,
            "disconnect_host": disconnect_host,
            "fill_disk": fill_disk,
        }
        if deployment.postgres:
            faults["partition_from_store"] = partition_from_store
    return faults
