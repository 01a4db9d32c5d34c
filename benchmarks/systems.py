"""The systems that are benchmarked. A system whose package isn't installed is skipped."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class System:
    """One system in one configuration, and the module that starts it."""

    name: str
    module: str
    package: str | None = None
    connect_function: str = "connect"
    operations: tuple[str, ...] = ("echo",)
    baselines: tuple[str, ...] = ()
    """The names of the systems that this one is compared with."""
    group: str = "servers"
    """A group's systems are up together, so one that would slow the others has its own group."""
    python: Path | None = None
    """The interpreter of its own environment, if it has no build for Farro's Python."""


_RAY_PYTHON = Path(__file__).parents[1] / ".tools/ray/bin/python"
_ALL_OPERATIONS = ("echo", "relay", "add", "tell")
_PEERS = ("casty", "xoscar", "AutoGen gRPC", "Ray")

SYSTEMS = [
    System(
        "Farro",
        "farro_targets",
        connect_function="connect_to_one_silo",
        operations=_ALL_OPERATIONS,
        baselines=_PEERS,
    ),
    System("casty", "peers.casty_actors", "casty", operations=("echo", "add")),
    System("xoscar", "peers.xoscar_actors", "xoscar"),
    System("bare echo", "peers.bare_echo"),
    System("AutoGen gRPC", "peers.autogen_grpc", operations=("echo", "tell")),
    System(
        "FarroRuntime",
        "autogen_targets",
        connect_function="connect_to_silo",
        operations=("echo", "add"),
        baselines=("AutoGen gRPC",),
    ),
    System(
        "GrpcHost",
        "autogen_targets",
        connect_function="connect_through_gateway",
        baselines=("AutoGen gRPC",),
    ),
    System(
        "Farro on PostgreSQL",
        "farro_targets",
        connect_function="connect_with_postgres",
        operations=("add",),
        baselines=("casty on PostgreSQL",),
        group="PostgreSQL",
    ),
    System(
        "casty on PostgreSQL",
        "peers.casty_actors",
        package="casty",
        connect_function="connect_with_postgres",
        operations=("add",),
        group="PostgreSQL",
    ),
    System(
        "Farro, two silos",
        "farro_targets",
        connect_function="connect_to_two_silos",
        operations=_ALL_OPERATIONS,
        group="two silos",
    ),
    System(
        "Farro in process",
        "farro_targets",
        connect_function="connect_in_process",
        operations=_ALL_OPERATIONS,
        group="in process",
    ),
    System(
        "AutoGen in process",
        "autogen_targets",
        connect_function="connect_single_threaded",
        group="runtimes",
    ),
    System(
        "FarroRuntime in process",
        "autogen_targets",
        connect_function="connect_in_process",
        baselines=("AutoGen in process",),
        group="runtimes",
    ),
    System("Ray", "peers.ray_actors", group="Ray", python=_RAY_PYTHON),
]
