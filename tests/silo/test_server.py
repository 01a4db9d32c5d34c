import asyncio
import socket

from farro_silo.server import stop_listening


class HelloProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        transport.write(b"hello")
        transport.close()


async def test_connection_accepted_while_listener_stops_is_served():
    listener = await asyncio.get_running_loop().create_server(HelloProtocol, "127.0.0.1", 0)
    with socket.create_connection(listener.sockets[0].getsockname(), timeout=5) as client:
        # After two event loop iterations the connection is accepted, but has no transport yet.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        await stop_listening(listener)
        assert await asyncio.to_thread(client.recv, 5) == b"hello"
