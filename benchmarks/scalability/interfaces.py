"""The cases that time one echo call through each interface, with a short and a long text."""

import asyncio
import statistics
import sys
from asyncio.subprocess import PIPE
from time import perf_counter

import aiohttp
import msgspec

import autogen_targets
from farro_cli.certs import certs
from farro_client import BlockingClient, Client
from farro_silo.system_grains.benchmark import Echo, Relay
from peers import autogen_grpc
from scalability.cases import generate_text, register_case, report_p50
from scalability.cluster import DEFAULT_APP

TEXT_LENGTHS = (100, 1_000_000)

# The program defines Echo itself, because importing it would add the silo's import time.
FIRST_REPLY_PROGRAM = """
import sys, time
started_at = time.perf_counter()
from dataclasses import dataclass
from farro import Ask
from farro_client import BlockingClient

@dataclass
class Echo(Ask[str]):
    text: str

client = BlockingClient(sys.argv[1])
for _ in range(int(sys.argv[2])):
    client.call("echo/a", Echo(""))
print(f"{time.perf_counter() - started_at:.2f} s")
"""


@register_case("`Client`", *TEXT_LENGTHS)
async def measure_client(length, cluster):
    client, message = await cluster.connect_to_new_silo(), Echo(generate_text(length))
    return await report_p50(lambda: client.call("echo/a", message))


@register_case("`Client`, and then one agent-to-agent call", *TEXT_LENGTHS)
async def measure_relay(length, cluster):
    client, message = await cluster.connect_to_new_silo(), Relay("echo/b", generate_text(length))
    return await report_p50(lambda: client.call("echo/a", message))


@register_case("`Client` over TLS", *TEXT_LENGTHS)
async def measure_tls(length, cluster):
    certs(["127.0.0.1"], cluster.directory)
    paths = {name: f"{cluster.directory}/127.0.0.1/{name}.pem" for name in ("cert", "key", "ca")}
    flags = [f"--tls-{name}={path}" for name, path in paths.items()]
    silo = await cluster.start_silo(DEFAULT_APP, *flags)
    async with Client(silo.address, tls_ca=paths["ca"]) as client:
        message = Echo(generate_text(length))
        return await report_p50(lambda: client.call("echo/a", message))


@register_case("`BlockingClient`", *TEXT_LENGTHS)
async def measure_blocking(length, cluster):
    def time_calls(address):
        with BlockingClient(address) as client:
            latencies, message = [], Echo(generate_text(length))
            for _ in range(300):
                started_at = perf_counter()
                client.call("echo/a", message)
                latencies.append(perf_counter() - started_at)
        return f"{1e6 * statistics.median(latencies):,.0f} µs"

    silo = await cluster.start_silo()
    return await asyncio.to_thread(time_calls, silo.address)


@register_case("HTTP, from aiohttp's client", *TEXT_LENGTHS)
async def measure_http(length, cluster):
    silo = await cluster.start_silo()
    body = msgspec.json.encode({"text": generate_text(length)})
    async with aiohttp.ClientSession(f"http://{silo.address}") as session:

        async def post_echo():
            async with session.post("/v1/agents/echo/a/Echo", data=body) as response:
                assert len(await response.read()) > length

        return await report_p50(post_echo)


@register_case("`farro call`, the whole command", *TEXT_LENGTHS)
async def measure_command(length, cluster):
    silo = await cluster.start_silo()
    arguments = ["-m", "farro_cli", "call", "echo/a", "Echo", "-", "--silo", silo.address]
    body = msgspec.json.encode({"text": generate_text(length)})

    async def run_command():
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdin=PIPE, stdout=PIPE
        )
        output, _ = await process.communicate(body)
        assert len(output) > length

    return await report_p50(run_command, seconds=2)


async def report_autogen_echo(connect, length, cluster):
    target = await cluster.exit_stack.enter_async_context(connect(cluster.directory))
    text = generate_text(length)
    return await report_p50(lambda: target.echo("a", text))


@register_case("`FarroRuntime`", *TEXT_LENGTHS)
async def measure_runtime(length, cluster):
    return await report_autogen_echo(autogen_targets.connect_to_silo, length, cluster)


@register_case("AutoGen's workers, through `GrpcHost`", *TEXT_LENGTHS)
async def measure_gateway(length, cluster):
    return await report_autogen_echo(autogen_targets.connect_through_gateway, length, cluster)


@register_case("the same through AutoGen's own host", *TEXT_LENGTHS)
async def measure_autogen_host(length, cluster):
    return await report_autogen_echo(autogen_grpc.connect, length, cluster)


@register_case("a new process, from its import to this many replies", 1, 1000)
async def measure_first_reply(reply_count, cluster):
    silo = await cluster.start_silo()
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", FIRST_REPLY_PROGRAM, silo.address, str(reply_count), stdout=PIPE
    )
    output, _ = await process.communicate()
    return output.decode().strip()
