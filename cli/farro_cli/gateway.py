"""The `farro gateway` command."""

from importlib.util import find_spec
from typing import Annotated, Any

import typer

from farro.errors import ConfigurationError
from farro.limits import DEFAULT_TIMEOUT, MAX_TIMEOUT
from farro_cli.env_file import EnvFile, load_env_file
from farro_cli.process_tuning import raise_open_file_limit, run_tuned
from farro_cli.silo.flags import add_setting_flags, reject_store_password
from farro_cli.silo.run import run_silo
from farro_cli.silo.telemetry import (
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    TracesOption,
    configure_logging,
    configure_tracing,
)
from farro_silo import Settings, Silo


@add_setting_flags
def gateway(
    address: Annotated[
        str, typer.Argument(metavar="[HOST:PORT]", help="Where workers connect.")
    ] = "localhost:50051",
    exclusive: Annotated[bool, typer.Option(help="Refuse a type's second worker.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=MAX_TIMEOUT, help="Seconds that a request may take.")
    ] = DEFAULT_TIMEOUT,
    env_file: EnvFile = None,
    log_level: LogLevelOption = LogLevel.INFO,
    log_format: LogFormatOption = LogFormat.TEXT,
    traces: TracesOption = False,
    **flags: Any,
) -> None:
    """Run a silo that serves AutoGen's gRPC workers, until SIGTERM or Ctrl-C."""
    if not (find_spec("autogen_ext") and find_spec("grpc")):
        raise ConfigurationError("the gateway needs Farro's `autogen` extra; install that")
    from farro_autogen.gateway.host import GrpcHost

    overrides = {name: value for name, value in flags.items() if value is not None}
    configure_logging(log_level, log_format)
    reject_store_password(overrides.get("store", ""))
    load_env_file(env_file)
    if traces:
        configure_tracing()
    raise_open_file_limit()
    host = GrpcHost(address, exclusive=exclusive, timeout=timeout, **overrides)

    async def start_host() -> Silo:
        await host.start()
        return host.silo

    run_tuned(run_silo(start_host, host.stop, Settings(**overrides), parent=None))
