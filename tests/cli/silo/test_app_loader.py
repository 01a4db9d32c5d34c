import sys

import pytest

from farro import ConfigurationError
from farro_cli.silo.app_loader import load_app


@pytest.fixture
def import_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("user_app", None)


@pytest.mark.parametrize(
    ("spec", "source", "cause"),
    [
        ("user_app", "", "write MODULE:APP"),
        (".user_app:app", "", "no module '.user_app'"),
        ("absent.inner:app", "", "no module 'absent.inner'"),
        ("absent.py:app", "", "no file absent.py"),
        ("user_app:app", "app = 3", "user_app:app is a int, not a farro.App"),
        ("user_app:app", "\nimport absent", "user_app.py:2: ModuleNotFoundError"),
        ("user_app:app", "\n\ndef (", "user_app.py:3: SyntaxError"),
        ("user_app:app", "raise SystemExit(0)", "user_app.py:1: SystemExit"),
        ("user_app:app", "import farro\nfarro.App().agent(3)", "user_app.py:2: DefinitionError"),
    ],
)
def test_app_load_error_states_its_cause(import_directory, spec, source, cause):
    (import_directory / "user_app.py").write_text(source)
    with pytest.raises(ConfigurationError) as raised:
        load_app(spec)
    assert cause in str(raised.value)


def test_file_named_like_a_loaded_module_is_not_mistaken_for_it(import_directory):
    (import_directory / "json.py").touch()
    with pytest.raises(ConfigurationError, match="already called json"):
        load_app("json.py:app")
