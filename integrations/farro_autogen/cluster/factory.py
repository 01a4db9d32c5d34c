"""Builds the components that connect a runtime to a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from farro import App
from farro_autogen.cluster.agent_adapter import AdapterTypeFactory, SharedAdapterState
from farro_autogen.cluster.event_receiver import EventReceiver
from farro_autogen.cluster.session import ClusterSession
from farro_autogen.cluster.transport import ClusterTransport
from farro_autogen.cluster.type_scopes import TypeScopes
from farro_autogen.local.agent_registry import AgentRegistry
from farro_autogen.local.event_fan_out import EventFanOut
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_autogen.local.subscriptions import SubscriptionTable
from farro_autogen.serializers import SerializerRegistry
from farro_autogen.telemetry import Telemetry


def create_transport(
    *,
    seeds: str | Sequence[str] | None,
    app: App | None,
    options: Mapping[str, Any],
    timeout: float,
    agents: AgentRegistry,
    subscriptions: SubscriptionTable,
    serializers: SerializerRegistry,
    fan_out: EventFanOut,
    telemetry: Telemetry,
    in_flight: InFlightTracker,
) -> ClusterTransport:
    """Creates a transport and its session. `ClusterSession` explains the first four arguments."""
    scopes, adapter_state = TypeScopes(agents), SharedAdapterState()
    adapter_types = AdapterTypeFactory(
        agents=agents,
        serializers=serializers,
        telemetry=telemetry,
        in_flight=in_flight,
        shared_state=adapter_state,
        turn_timeout=timeout,
    )
    event_receiver = EventReceiver(
        scopes=scopes,
        subscriptions=subscriptions,
        serializers=serializers,
        fan_out=fan_out,
        telemetry=telemetry,
        in_flight=in_flight,
    )
    session = ClusterSession(
        seeds=seeds,
        app=app,
        options=options,
        timeout=timeout,
        scopes=scopes,
        adapter_types=adapter_types,
        adapter_state=adapter_state,
        event_receiver=event_receiver,
    )
    return ClusterTransport(
        session=session,
        scopes=scopes,
        adapter_state=adapter_state,
        subscriptions=subscriptions,
        serializers=serializers,
        telemetry=telemetry,
        in_flight=in_flight,
    )
