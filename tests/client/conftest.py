import socket

import pytest

from farro_silo.testing import LocalCluster
from harness.ledgers import create_ledger_app


@pytest.fixture
async def cluster():
    async with LocalCluster(create_ledger_app(), 2) as cluster:
        yield cluster


@pytest.fixture
def unreachable_address():
    """The address of a socket that is bound and not listening, so it refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"
