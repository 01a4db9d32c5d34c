"""Runs AutoGen's agents and teams on Farro. This package requires the `autogen` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farro_autogen.gateway.host import GrpcHost
    from farro_autogen.kernel_executor import KernelExecutor
    from farro_autogen.runtime import FarroRuntime
    from farro_autogen.teams.registration import host
    from farro_autogen.teams.remote_agent import RemoteAgent
    from farro_autogen.teams.remote_team import RemoteTeam, RetractionEvent, RunFailed

__all__ = [
    "FarroRuntime",
    "GrpcHost",
    "KernelExecutor",
    "RemoteAgent",
    "RemoteTeam",
    "RetractionEvent",
    "RunFailed",
    "host",
]

# Exports are imported lazily: gRPC and AgentChat are slow to import, and few programs need both.
_EXPORT_MODULES = {
    "FarroRuntime": "runtime",
    "GrpcHost": "gateway.host",
    "KernelExecutor": "kernel_executor",
    "RemoteAgent": "teams.remote_agent",
    **dict.fromkeys(("RemoteTeam", "RetractionEvent", "RunFailed"), "teams.remote_team"),
    "host": "teams.registration",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
