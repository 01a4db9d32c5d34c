"""Turns the fields of `Settings` into flags, so that each setting is declared once."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any
from urllib.parse import parse_qs

import typer

from farro.errors import ConfigurationError
from farro_client.environment import format_variable_name
from farro_silo.settings import Settings


def format_flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_setting_flags[F: Callable[..., None]](command: F) -> F:
    """Replaces the ``**kwargs`` of `command` with an option per setting, whose default is None."""
    signature = inspect.signature(command)
    declared_parameters = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    setting_parameters = [
        _create_parameter(setting)
        for setting in dataclasses.fields(Settings)
        if not setting.metadata["secret"]
    ]
    vars(command)["__signature__"] = signature.replace(
        parameters=declared_parameters + setting_parameters
    )
    command.__annotations__ = {
        parameter.name: parameter.annotation
        for parameter in declared_parameters + setting_parameters
    }
    return command


def format_flags(settings: Mapping[str, object]) -> list[str]:
    return [
        format_flag_name(name if value else f"no_{name}")
        if isinstance(value, bool)
        else f"{format_flag_name(name)}={value}"
        for name, value in settings.items()
    ]


def reject_store_password(store: str) -> None:
    # Parsed manually, as a URL parser treats a password's unescaped '/' or '#' as the host's end.
    scheme, _, rest = store.partition("://")
    user_info = rest.rpartition("@")[0]
    password_parameters = parse_qs(rest.partition("?")[2]).keys() & {"password", "sslpassword"}
    if scheme != "sqlite" and (":" in user_info or password_parameters):
        raise ConfigurationError(
            "--store holds a password, which a process listing would show; "
            "put the URL in FARRO_STORE, or the password in PGPASSWORD"
        )


def _create_parameter(setting: dataclasses.Field[Any]) -> inspect.Parameter:
    default = setting.metadata["default"]
    default_text = f"{default:g}" if isinstance(default, float) else default
    help_suffix = format_variable_name(setting.name) + (
        f"; default: {default_text}" if default else ""
    )
    option = typer.Option(help=f"{setting.metadata['help']}  [{help_suffix}]", show_default=False)
    value_type: Any = type(default)
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, option],
    )
