"""Imports the user's app, and describes in one line where the user's code failed."""

import importlib
import logging
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

import farro
import farro_cli
import farro_silo
from farro import App, ConfigurationError

log = logging.getLogger("farro.cli")


def load_app(spec: str) -> App:
    """Imports the App that `spec` names: ``module:attribute`` or ``path/to/file.py:attribute``."""
    source, _, attribute = spec.rpartition(":")
    if not source or not attribute:
        raise ConfigurationError(f"{spec!r} doesn't name an app: write MODULE:APP, as in shop:app")
    sys.path.insert(0, os.getcwd())
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if isinstance(app := getattr(module, attribute, None), App):
        return app
    app_specs = [
        f"{source}:{name}" for name, value in vars(module).items() if isinstance(value, App)
    ]
    problem = (
        f"{spec} is a {type(app).__name__}, not a farro.App"
        if hasattr(module, attribute)
        else f"{source} has no attribute {attribute!r}"
    )
    raise ConfigurationError(f"{problem}; try {' or '.join(app_specs)}" if app_specs else problem)


def describe_startup_error(error: BaseException) -> ConfigurationError:
    """Returns an error that names `error` and the innermost user code in its traceback."""
    log.debug("the silo can't start", exc_info=error)
    name = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename:
        return ConfigurationError(f"{error.filename}:{error.lineno}: {name}: {error.msg}")
    farro_paths = tuple(package.__path__[0] + os.sep for package in (farro, farro_cli, farro_silo))
    library_paths = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    frames = traceback.extract_tb(error.__traceback__)
    non_farro_frames = [
        frame for frame in frames if not frame.filename.startswith(("<", *farro_paths))
    ]
    user_frames = [
        frame for frame in non_farro_frames if not frame.filename.startswith(library_paths)
    ] or non_farro_frames
    location = f"{user_frames[-1].filename}:{user_frames[-1].lineno}: " if user_frames else ""
    return ConfigurationError(f"{location}{name}: {error}".removesuffix(": "))


def _import_file(path: Path) -> ModuleType:
    """Imports `path` by module name, so that a sibling that imports it gets the same classes."""
    if not path.is_file():
        raise ConfigurationError(f"there is no file {path}")
    if "." in path.stem:
        raise ConfigurationError(f"{path} can't be imported, as its name has a dot; rename it")
    sys.path.insert(0, str(path.absolute().parent))
    module = _import_module(path.stem)
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise ConfigurationError(f"another module is already called {path.stem}; rename {path}")
    return module


def _import_module(name: str) -> ModuleType:
    not_found_error = ConfigurationError(
        f"there is no module {name!r} in {os.getcwd()} or on sys.path"
    )
    if name.startswith("."):
        raise not_found_error
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise not_found_error from None
        raise describe_startup_error(error) from None
