"""The ``--env-file`` option, which every command that reads a variable takes."""

import io
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from farro.errors import ConfigurationError
from farro_client.environment import check_variable_names

_FILE_VARIABLES = {
    f"FARRO_{service}_{kind}" for service in ("TLS", "ETCD") for kind in ("CA", "CERT", "KEY")
}
_SINGLE_QUOTED_VALUE = re.compile(r"[^=]*=\s*'((?:\\.|[^'\\])*)'", re.DOTALL)

EnvFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A file of NAME=value lines. Variables already set win."),
]


def load_env_file(path: Path | None) -> None:
    """Sets the variables in `path` that aren't set yet, and rejects unknown ``FARRO_*`` names."""
    if path is not None:
        _set_variables(path)
    check_variable_names()


def _set_variables(path: Path) -> None:
    from dotenv.parser import parse_stream
    from dotenv.variables import parse_variables

    already_set = set(os.environ)
    values: dict[str, str] = {}
    try:
        text = path.read_text(encoding="utf-8-sig")
        # dotenv would skip such a line. The error doesn't quote it, as it may hold a secret.
        for entry in parse_stream(io.StringIO(text)):
            if entry.error or (entry.key is not None and entry.value is None):
                source_text = entry.original.string
                line_number = entry.original.line + source_text.removesuffix(
                    source_text.lstrip()
                ).count("\n")
                raise ConfigurationError(f"can't read {path}: line {line_number} is not NAME=value")
            if entry.key is None or entry.value is None:
                continue
            # dotenv's own loader would expand ${NAME} and backslashes in single quotes too.
            if quoted := _SINGLE_QUOTED_VALUE.match(entry.original.string):
                values[entry.key] = quoted[1].replace("\\'", "'")
            else:
                scope = values | os.environ
                values[entry.key] = "".join(
                    atom.resolve(scope) for atom in parse_variables(entry.value)
                )
        for name, value in values.items():
            os.environ.setdefault(name, value)
    except OSError as error:
        raise ConfigurationError(f"can't read {path}: {error.strerror}") from None
    except UnicodeEncodeError:
        raise ConfigurationError(
            f"can't load {path}: this locale can't hold its text in variables; set PYTHONUTF8=1"
        ) from None
    except ValueError:
        raise ConfigurationError(f"can't read {path}: it is not UTF-8 text") from None
    # File paths are relative to the env file, so a directory from `farro certs` can be moved.
    for name in _FILE_VARIABLES - already_set:
        if os.environ.get(name):
            os.environ[name] = str(path.resolve().parent / os.path.expanduser(os.environ[name]))
