import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status"], "connection refused"),
        (["status", "--silo", "nowhere"], "'nowhere' is not an address"),
        (["call", "a/b", "Add", "{amount: 1}"], "not valid JSON"),
        (["tell", "a/b", "Add", '{"amount": NaN}'], "JSON has no NaN"),
        (["call", "a/b", "Add", "--timeout", "nan"], "--timeout"),
        (["dead-letters", "purge"], "--all"),
        (["runs", "--since", "yesterday"], "an age such as"),
        (["runs", "answer", "id", "yes"], "an answer is JSON"),
    ],
)
async def test_invalid_client_command_prints_one_error_line(farro, arguments, cause):
    assert cause in (await farro(*arguments)).error_line


def test_client_command_loads_neither_the_silo_nor_rich():
    command = [sys.executable, "-X", "importtime", "-m", "farro_cli", "status", "--silo", "x"]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "farro_client" in loaded and not loaded & {"farro_silo", "rich"}
