import dataclasses
from pathlib import Path

import pytest

from farro import ConfigurationError
from farro_cli.silo.flags import format_flag_name, reject_store_password
from farro_client.environment import format_variable_name
from farro_silo.settings import Settings


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:p/w#@db/x", "postgres://:pw@db", "postgresql://db/x?user=me&password=pw"],
)
def test_password_anywhere_in_the_store_flag_is_rejected(url):
    with pytest.raises(ConfigurationError, match="FARRO_STORE"):
        reject_store_password(url)


@pytest.mark.parametrize("url", ["postgresql://me@db:5432/x", "sqlite:///a:b@c.db"])
def test_store_url_without_a_password_is_accepted(url):
    reject_store_password(url)


@pytest.mark.parametrize("setting", dataclasses.fields(Settings), ids=lambda setting: setting.name)
def test_docs_give_each_settings_flag_variable_and_default(setting):
    page = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()
    [row] = [
        line for line in page.splitlines() if f"| `{format_variable_name(setting.name)}` |" in line
    ]
    listed_flag, _, default = (cell.strip(" `") for cell in row.split("|")[1:4])
    assert listed_flag == ("" if setting.metadata["secret"] else format_flag_name(setting.name))
    assert default == str(setting.metadata["default"]).removesuffix(".0").lower()
