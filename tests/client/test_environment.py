"""The validation of the names of ``FARRO_*`` variables."""

import pytest

from farro import ConfigurationError
from farro_client.environment import SILO_SETTING_NAMES
from farro_silo.settings import Settings, get_default_settings


def test_known_names_match_the_settings():
    assert get_default_settings().keys() == SILO_SETTING_NAMES


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("FARRO_STORE_URL", "did you mean FARRO_STORE?"),
        ("FARRO_IDEL", "did you mean FARRO_IDLE?"),
        ("FARRO_ETCD_ENDPOINTS", "did you mean FARRO_ETCD?"),
        ("FARRO_PORT", "unset it"),
    ],
)
def test_unknown_variable_is_rejected_unless_every_setting_is_given(monkeypatch, variable, advice):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(ConfigurationError) as raised:
        Settings()
    assert str(raised.value) == f"{variable} is not a Farro setting; {advice}"
    Settings(**get_default_settings())


def test_client_variables_and_kubernetes_service_links_are_accepted(monkeypatch):
    for name in ("TOKEN", "SILO", "SERVICE_HOST", "ETCD_SERVICE_PORT_CLIENT", "PORT_7420_TCP_ADDR"):
        monkeypatch.setenv(f"FARRO_{name}", "1")
    monkeypatch.setenv("FARRO_ETCD_PORT", "tcp://127.0.0.1:2379")
    Settings()
