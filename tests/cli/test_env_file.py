import os

import pytest

from farro import ConfigurationError
from farro_cli.env_file import load_env_file


@pytest.mark.parametrize("line", ["FARRO_SECRET: hush", "hush", 'FARRO_SECRET="hush'])
def test_bad_line_in_an_env_file_is_named_and_not_shown(tmp_path, line):
    (file := tmp_path / "silo.env").write_text(f"# A note\nA=1\n\n{line}\n")
    with pytest.raises(ConfigurationError, match=r"silo\.env: line 4 is not NAME=value$"):
        load_env_file(file)


def test_unreadable_env_file_error_states_its_cause(tmp_path):
    with pytest.raises(ConfigurationError, match="No such file"):
        load_env_file(tmp_path / "env")
    (tmp_path / "env").write_text("FARRO_NAME=a", encoding="utf-16")
    with pytest.raises(ConfigurationError, match="not UTF-8"):
        load_env_file(tmp_path / "env")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("VALUE='ab${c}d'", "ab${c}d"),
        ("# it's a=b\nexport VALUE = 'a\\\\b\\'${c}' # note", "a\\\\b'${c}"),
        ('VALUE="ab${c}d"', "ab-d"),
        ("VALUE=x='${c}'", "x='-'"),
        ("VALUE=first\nVALUE=${PRESET}", "environment"),
    ],
)
def test_variables_are_expanded_except_in_single_quotes(tmp_path, monkeypatch, line, expected):
    monkeypatch.setattr(os, "environ", {"PRESET": "environment"})
    (file := tmp_path / "env").write_text(f"c=-\nPRESET=file\n{line}\n")
    load_env_file(file)
    assert os.environ["VALUE"] == expected


def test_misspelled_variable_in_an_env_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    (file := tmp_path / "env").write_text("FARRO_SILOS=127.0.0.1:1\n")
    with pytest.raises(ConfigurationError, match=r"did you mean FARRO_SILO\?"):
        load_env_file(file)
