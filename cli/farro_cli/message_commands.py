"""`farro call`, `tell` and `publish`."""

import math
import sys
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farro import InvalidMessage, RawMessage
from farro.codec import parse_external_json
from farro_cli.connection import SiloAddress, run_with_client
from farro_cli.env_file import EnvFile
from farro_cli.output import print_json

if TYPE_CHECKING:
    from farro_client import Client


def _check_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise typer.BadParameter(f"it must be a finite number of seconds above 0, not {seconds}")
    return seconds


Target = Annotated[str, typer.Argument(metavar="TYPE/KEY", help="The agent.")]
MessageName = Annotated[
    str, typer.Argument(metavar="MESSAGE", help="The name of the message's class.")
]
Body = Annotated[
    str,
    typer.Argument(metavar="JSON", help="Its fields; @FILE reads a file, and - standard input."),
]
Timeout = Annotated[
    float | None, typer.Option(callback=_check_timeout, help="Seconds to wait.  [default: 300]")
]
IdempotencyKey = Annotated[
    str | None, typer.Option(help="Sent again with this key, it takes effect once.")
]


def call(
    target: Target,
    name: MessageName,
    body: Body = "{}",
    stream: Annotated[bool, typer.Option("--stream", help="Print a line for each chunk.")] = False,
    timeout: Timeout = None,
    idempotency_key: IdempotencyKey = None,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Has no effect: it is JSON.")] = False,
) -> None:
    """Call an agent, and print its reply as JSON."""
    message, key = parse_message(name, body), idempotency_key

    async def print_reply(client: Client) -> None:
        print_json(await client.call(target, message, timeout=timeout, idempotency_key=key))

    async def print_chunks(client: Client) -> None:
        chunks = client.stream(target, message, timeout=timeout, idempotency_key=key)
        async with aclosing(chunks):
            async for chunk in chunks:
                print_json(chunk)

    run_with_client(silo, env_file, print_chunks if stream else print_reply)


def tell(
    target: Target,
    name: MessageName,
    body: Body = "{}",
    timeout: Timeout = None,
    idempotency_key: IdempotencyKey = None,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Store a message for an agent, and don't wait for its turn."""
    message, key = parse_message(name, body), idempotency_key
    run_with_client(
        silo,
        env_file,
        lambda client: client.tell(target, message, timeout=timeout, idempotency_key=key),
    )


def publish(
    topic: Annotated[str, typer.Argument(metavar="TYPE[/SOURCE]", help="The topic.")],
    name: MessageName,
    body: Body = "{}",
    timeout: Timeout = None,
    idempotency_key: IdempotencyKey = None,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Publish an event to a topic's subscribers."""
    message, key = parse_message(name, body), idempotency_key
    run_with_client(
        silo,
        env_file,
        lambda client: client.publish(topic, message, timeout=timeout, idempotency_key=key),
    )


def parse_message(name: str, body: str) -> RawMessage:
    return RawMessage(name, read_json_argument(body))


def read_json_argument(argument: str) -> Any:
    """Returns the value of `argument`, which is JSON, ``@FILE``, or ``-`` for stdin."""
    if argument.startswith("@"):
        try:
            return parse_external_json(Path(argument[1:]).read_bytes())
        except OSError as error:
            raise InvalidMessage(f"can't read {argument[1:]}: {error.strerror}") from None
    return parse_external_json(sys.stdin.buffer.read() if argument == "-" else argument)
