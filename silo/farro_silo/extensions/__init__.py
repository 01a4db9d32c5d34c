"""All that an integration may import from the silo, beside `Silo` and `Settings`."""

from farro_silo.extensions.context import (
    ActivationHandle,
    ExtendedContext,
    SequencedCall,
    find_context,
    get_context,
)
from farro_silo.extensions.encoded_sender import (
    EncodedSender,
    Headers,
    decode_named_reply,
    get_sender,
)
from farro_silo.extensions.hosted_run import HostedRun
from farro_silo.extensions.in_process import InProcessAgent, InProcessHost
from farro_silo.security import check_listen_address
from farro_silo.settings import AddressInUse

__all__ = [
    "ActivationHandle",
    "AddressInUse",
    "EncodedSender",
    "ExtendedContext",
    "Headers",
    "HostedRun",
    "InProcessAgent",
    "InProcessHost",
    "SequencedCall",
    "check_listen_address",
    "decode_named_reply",
    "find_context",
    "get_context",
    "get_sender",
]
