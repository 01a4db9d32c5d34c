"""Simulates hosts as network namespaces on a bridge, inside a namespace with no external route.

The process that creates the hosts owns the bridge. It must have called `isolate`.
"""

import functools
import os
import subprocess
import sys
from contextlib import contextmanager

BRIDGE_IP = "10.7.0.1"
_BLACKHOLE_IP = "10.7.0.254"
_ROUTING_TABLES = {"drop": "101", "reset": "102"}
_ISOLATION_VARIABLE = "HARNESS_ISOLATED"

_USER_NAMESPACE_FLAGS = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
# When the first process ends, the kernel kills every other process in its PID namespace.
_ISOLATION_COMMAND = [
    "unshare",
    *_USER_NAMESPACE_FLAGS,
    "--net",
    "--pid",
    "--mount-proc",
    "--kill-child",
    "env",
    f"{_ISOLATION_VARIABLE}=1",
    "bash",
    "-c",
    'ip link set lo up && "$@"; exit $?',
    "-",
]


def is_isolated():
    return _ISOLATION_VARIABLE in os.environ


@functools.cache
def can_isolate():
    probe = "ip link add name probe type veth && ip rule add ipproto tcp dport 1 table 1"
    try:
        return not subprocess.run(
            [*_ISOLATION_COMMAND, "sh", "-c", probe], capture_output=True
        ).returncode
    except FileNotFoundError:
        return False


def isolate():
    """Re-executes this program in new network and PID namespaces, unless it is already in them.

    Returns True in the isolated process, and False if the machine does not allow namespaces.
    """
    if not is_isolated() and can_isolate():
        os.execvp(_ISOLATION_COMMAND[0], [*_ISOLATION_COMMAND, *sys.orig_argv])
    return is_isolated()


def _run_ip_commands(prefix, *commands):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)


class Network:
    """A bridge that connects simulated hosts. This process is reachable at `bridge_ip`."""

    def __init__(self):
        assert is_isolated()
        self.bridge_ip = BRIDGE_IP
        self._hosts = []
        _run_ip_commands(
            (),
            "link add name br0 type bridge",
            f"addr add {BRIDGE_IP}/24 dev br0",
            "link set br0 up",
        )
        # Without a fixed MAC address, a bridge uses a port's, and changes it as hosts are added.
        _run_ip_commands((), "link set br0 address 02:00:00:00:00:01")

    def add_host(self):
        self._hosts.append(Host(len(self._hosts) + 2))
        return self._hosts[-1]

    def close(self):
        for host in self._hosts:
            host.namespace_process.kill()
            host.namespace_process.communicate()
        _run_ip_commands((), "link del br0")


class Host:
    """A network namespace with one IP address. A command runs in it when prefixed by `prefix`."""

    def __init__(self, host_number):
        self.ip = f"10.7.0.{host_number}"
        self.namespace_process = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        self.namespace_process.stdout.readline()
        pid = self.namespace_process.pid
        self.prefix = ("nsenter", f"--net=/proc/{pid}/ns/net")
        self._bridge_port = f"host{pid}"
        _run_ip_commands(
            (),
            f"link add name {self._bridge_port} type veth peer name eth0 netns {pid}",
            f"link set {self._bridge_port} master br0 up",
        )
        _run_ip_commands(
            self.prefix,
            "link set lo up",
            "link set eth0 up",
            f"addr add {self.ip}/24 dev eth0",
            # Packets for a nonexistent neighbour are dropped, with no error to their sender.
            f"neigh add {_BLACKHOLE_IP} lladdr 02:00:00:00:00:fe dev eth0",
            f"route add default via {_BLACKHOLE_IP} table {_ROUTING_TABLES['drop']}",
            # The local stack has no listener for a remote address, so it sends a reset.
            f"route add local default dev lo table {_ROUTING_TABLES['reset']}",
        )

    @contextmanager
    def block_outgoing(self, destinations, mode="drop"):
        """Blocks this host's connections to each (ip, port) in `destinations`.

        `mode` is "drop" to discard the packets, or "reset" to answer them with a TCP reset.
        """
        rules = [
            f"to {ip} ipproto tcp dport {port} table {_ROUTING_TABLES[mode]}"
            for ip, port in destinations
        ]
        _run_ip_commands(self.prefix, *(f"rule add {rule}" for rule in rules))
        try:
            yield
        finally:
            _run_ip_commands(self.prefix, *(f"rule del {rule}" for rule in rules))

    @contextmanager
    def drop_incoming(self, servers):
        """Drops the packets that each (command prefix, port) in `servers` sends to this host.

        With `block_outgoing` alone, the host still receives data on established connections.
        """
        rule = f"to {self.ip} ipproto tcp sport {{}} blackhole"
        for prefix, port in servers:
            _run_ip_commands(prefix, f"rule add {rule.format(port)}")
        try:
            yield
        finally:
            for prefix, port in servers:
                _run_ip_commands(prefix, f"rule del {rule.format(port)}")

    @contextmanager
    def disconnect(self):
        """Detaches this host from the bridge, so all of its packets are dropped."""
        _run_ip_commands((), f"link set {self._bridge_port} nomaster")
        try:
            yield
        finally:
            _run_ip_commands((), f"link set {self._bridge_port} master br0")


class LoopbackNetwork:
    """Replaces `Network` and `Host` where namespaces are unavailable. It has no network faults."""

    bridge_ip = ip = "127.0.0.1"
    prefix = ()

    def add_host(self):
        return self

    def close(self):
        pass
