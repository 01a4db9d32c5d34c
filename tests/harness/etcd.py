"""Runs a multi-member etcd cluster for tests."""

import asyncio
from contextlib import ExitStack, suppress

import aiohttp

from farro_silo.testing import LocalEtcd, find_free_port


class EtcdCluster:
    """Three etcd processes that serve clients on `host`. Use it as an async context manager."""

    def __init__(self, host="127.0.0.1"):
        peer_urls = {f"m{index}": f"http://127.0.0.1:{find_free_port()}" for index in range(3)}
        initial_cluster = ",".join(f"{name}={url}" for name, url in peer_urls.items())
        self.members = [
            LocalEtcd(
                f"--name={name}",
                f"--initial-cluster={initial_cluster}",
                f"--listen-peer-urls={url}",
                f"--initial-advertise-peer-urls={url}",
                "--heartbeat-interval=100",
                "--election-timeout=1000",
                host=host,
            )
            for name, url in peer_urls.items()
        ]
        self.urls = ",".join(member.url for member in self.members)
        self.endpoints = [(host, member.port) for member in self.members]

    async def __aenter__(self):
        self._stack = ExitStack()
        # Members start concurrently, because no member is ready until a majority has started.
        await asyncio.gather(
            *(asyncio.to_thread(self._stack.enter_context, member) for member in self.members)
        )
        return self

    async def __aexit__(self, *exc_info):
        self._stack.close()

    def kill(self):
        for member in self.members:
            member.kill()

    def send_signal(self, signal_number):
        for member in self.members:
            member.process.send_signal(signal_number)

    async def start(self, empty=False):
        await asyncio.gather(
            *(asyncio.to_thread(member.start, empty=empty) for member in self.members)
        )

    async def find_leader(self):
        """Waits until a member reports that it is the leader, and returns that member."""
        async with asyncio.timeout(30), aiohttp.ClientSession() as session:
            while True:
                for member in self.members:
                    with suppress(aiohttp.ClientError):
                        async with session.post(f"{member.url}/v3/maintenance/status") as response:
                            status = await response.json()
                        if status.get("leader", 0) == status.get("header", {}).get("member_id"):
                            return member
                await asyncio.sleep(0.1)
