"""HTTP requests per second, for a silo and for a bare aiohttp handler, in alternating rounds."""

import asyncio
import statistics
from contextlib import asynccontextmanager
from itertools import cycle
from time import perf_counter

import uvloop
from aiohttp import web

from farro_cli.bench.app import app
from farro_cli.bench.workloads import SMALL_TEXT
from farro_silo import Silo
from peers.server_process import run_server_process

CONNECTION_COUNT = 64
ROUND_COUNT = 7
ROUND_SECONDS = 0.7


@asynccontextmanager
async def serve_bare(address, directory):
    async def handle_echo(request):
        return web.json_response((await request.json())["text"])

    application = web.Application()
    application.router.add_post("/v1/agents/{type}/{key}/{message}", handle_echo)
    await (runner := web.AppRunner(application, access_log=None)).setup()
    host, port = address.split(":")
    await web.TCPSite(runner, host, int(port)).start()
    yield
    await runner.cleanup()


def serve_farro(address, directory):
    return Silo(app, listen=address, store=f"sqlite:///{directory}/state.db")


class LoadGenerator(asyncio.Protocol):
    """A connection that sends `requests` one at a time.

    It writes raw bytes, because an HTTP client library would be slower than either server.
    """

    def __init__(self, requests):
        self._requests = requests
        self._buffer = b""
        self.response_count = 0

    def connection_made(self, transport):
        self.transport = transport
        transport.write(next(self._requests))

    def data_received(self, data):
        self._buffer += data
        if self._buffer.endswith(f'\r\n\r\n"{SMALL_TEXT}"'.encode()):
            self.response_count += 1
            self._buffer = b""
            self.transport.write(next(self._requests))


async def measure_request_rate(address):
    host, port = address.split(":")
    body = f'{{"text":"{SMALL_TEXT}"}}'
    headers = f"Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    requests = cycle(
        f"POST /v1/agents/echo/{key}/Echo HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()
        for key in range(1000)
    )
    loop, generators = asyncio.get_running_loop(), []
    for _ in range(CONNECTION_COUNT):
        _, generator = await loop.create_connection(
            lambda: LoadGenerator(requests), host, int(port)
        )
        generators.append(generator)

    def count_responses():
        return sum(generator.response_count for generator in generators)

    initial_count, started_at = count_responses(), perf_counter()
    await asyncio.sleep(ROUND_SECONDS)
    request_rate = (count_responses() - initial_count) / (perf_counter() - started_at)
    for generator in generators:
        generator.transport.close()
    return request_rate


def test_request_rate(tmp_path, capsys):
    async def run_rounds():
        async with (
            run_server_process("test_http", tmp_path, "serve_bare") as bare_address,
            run_server_process("test_http", tmp_path, "serve_farro") as farro_address,
        ):
            return [
                (
                    await measure_request_rate(farro_address),
                    await measure_request_rate(bare_address),
                )
                for _ in range(ROUND_COUNT)
            ]

    farro_rate, bare_rate = map(statistics.median, zip(*uvloop.run(run_rounds()), strict=True))
    assert farro_rate and bare_rate
    with capsys.disabled():
        print(
            f"\nRequests/s: Farro {farro_rate:,.0f}, bare aiohttp {bare_rate:,.0f}:"
            f" {farro_rate / bare_rate:.2f}×"
        )
