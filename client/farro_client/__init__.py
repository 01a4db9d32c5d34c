"""The clients through which a program sends messages to a cluster's agents."""

from farro.system_messages import Backlog, DeadLetter, TypeRecord
from farro_client.blocking import BlockingClient
from farro_client.blocking_run_handle import BlockingRunHandle
from farro_client.client import Client
from farro_client.topic_listener import Event, Listener

__all__ = [
    "Backlog",
    "BlockingClient",
    "BlockingRunHandle",
    "Client",
    "DeadLetter",
    "Event",
    "Listener",
    "TypeRecord",
]
