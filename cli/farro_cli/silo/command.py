"""The `farro silo` command."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import typer

from farro.errors import ConfigurationError, FarroError
from farro_cli.control_channel import ControlChannel, StartupStatus
from farro_cli.env_file import EnvFile, load_env_file
from farro_cli.output import escape_text
from farro_cli.process_tuning import raise_open_file_limit, run_tuned
from farro_cli.silo.app_loader import describe_startup_error, load_app
from farro_cli.silo.flags import add_setting_flags, format_flags, reject_store_password
from farro_cli.silo.run import EXIT_TIMEOUT_SECONDS, run_silo
from farro_cli.silo.shutdown import Shutdown, exit_within
from farro_cli.silo.supervisor import Supervisor, create_child_flags
from farro_cli.silo.telemetry import (
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    TracesOption,
    configure_logging,
    configure_tracing,
)
from farro_client.environment import read_variable
from farro_silo import Settings, Silo
from farro_silo.container_memory import compute_default_activation_bytes


@add_setting_flags
def silo(
    app: Annotated[
        str, typer.Argument(metavar="MODULE:APP", help="As in shop:app, or path/to/shop.py:app.")
    ],
    processes: Annotated[
        int, typer.Option(min=1, help="Silos to run, on consecutive ports. Needs --etcd.")
    ] = 1,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file changes, for development.")
    ] = False,
    env_file: EnvFile = None,
    log_level: LogLevelOption = LogLevel.INFO,
    log_format: LogFormatOption = LogFormat.TEXT,
    traces: TracesOption = False,
    **flags: Any,
) -> None:
    """Host an app's agents until SIGTERM or Ctrl-C."""
    parent = ControlChannel.from_stdin()
    overrides = {name: value for name, value in flags.items() if value is not None}
    configure_logging(log_level, log_format)

    def report_ready(address: str) -> None:
        if parent:
            parent.send_status(StartupStatus(address))

    try:
        reject_store_password(overrides.get("store", ""))
        load_env_file(env_file)
        settings = Settings(**overrides)
        raise_open_file_limit()
        if processes > 1 and not settings.parse_etcd_endpoints():
            raise ConfigurationError("--processes needs --etcd, where its silos find each other")
        if processes > 1 and "max_activation_bytes" not in overrides:
            default_bytes = compute_default_activation_bytes(processes)
            overrides["max_activation_bytes"] = read_variable("max_activation_bytes", default_bytes)
        shared_flags = format_flags({**overrides, "log_level": log_level, "log_format": log_format})
        shared_flags += ["--traces"] * traces
        if reload:
            from farro_cli.silo.reloader import Reloader

            shared_flags += format_flags({"listen": settings.listen, "processes": processes})
            run_tuned(
                _run_supervisor(Reloader(app, shared_flags).run, settings, parent, report_ready)
            )
        elif processes > 1:
            flags_per_child = [
                shared_flags + create_child_flags(settings, index) for index in range(processes)
            ]
            run_tuned(
                _run_supervisor(
                    Supervisor(app, flags_per_child).run, settings, parent, report_ready
                )
            )
        else:
            if traces:
                configure_tracing()
            local_silo = Silo(load_app(app), kill_on_stall=True, **overrides)
            run_tuned(
                run_silo(
                    partial(_start_silo, local_silo, report_ready),
                    local_silo.stop,
                    settings,
                    parent,
                )
            )
    except FarroError as error:
        exit_within(EXIT_TIMEOUT_SECONDS, 1)
        if parent is None:
            raise
        parent.send_status(StartupStatus(error=escape_text(str(error))))
        raise typer.Exit(1) from None


async def _start_silo(silo: Silo, on_ready: Callable[[str], None]) -> Silo:
    try:
        await silo.start()
    except FarroError:
        raise
    except Exception as error:  # from opening one of the app's resources
        raise describe_startup_error(error) from None
    on_ready(silo.address)
    return silo


async def _run_supervisor(
    run: Callable[[Shutdown, Callable[[str], None]], Awaitable[None]],
    settings: Settings,
    parent: ControlChannel | None,
    on_ready: Callable[[str], None],
) -> None:
    await run(Shutdown(parent, settings.drain_timeout), on_ready)
