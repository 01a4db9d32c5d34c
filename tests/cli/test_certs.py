import shutil
import ssl
import stat
from contextlib import suppress

import pytest
from dotenv import dotenv_values

from farro import ConfigurationError
from farro_cli.certs import certs
from farro_silo.testing import find_free_port


def perform_tls_handshake(host_directory, ca, name):
    """Returns the server's certificate after a handshake with Python's default strict checks."""
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(host_directory / "cert.pem", host_directory / "key.pem")
    client_context = ssl.create_default_context(cafile=ca)
    client_context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(to_client, to_server, server_hostname=name)
    for end in (client, server_context.wrap_bio(to_server, to_client, server_side=True)) * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return client.getpeercert()


async def test_copied_directories_fully_configure_a_silo_and_a_client(
    farro, start_silo, work_directory
):
    address = f"127.0.0.1:{(port := find_free_port())}"
    assert "silo.env" in (await farro("certs", "127.0.0.1", "--port", str(port))).text
    shutil.move(work_directory / "farro-certs/127.0.0.1", work_directory / "on the host")
    shutil.move(work_directory / "farro-certs/client", work_directory / "laptop")
    shutil.rmtree(work_directory / "farro-certs")
    silo = await start_silo("--env-file", "on the host/silo.env", "--listen", address)
    status = await farro("status", "--env-file", "laptop/client.env", FARRO_SILO=None)
    assert address in status.text
    assert "FARRO_TLS_CA" in (await farro("status", "--silo", address)).error_line
    secret = dotenv_values(work_directory / "on the host/silo.env")["FARRO_SECRET"]
    assert secret not in silo.log + (work_directory / "laptop/client.env").read_text()
    assert stat.S_IMODE((work_directory / ".farro").stat().st_mode) == 0o700


def test_certificates_pass_strict_checks_for_their_own_host_only(tmp_path):
    certs(hosts := ["a.example.com", "192.0.2.1", "2001:db8::1"], tmp_path)
    for host in hosts:
        assert perform_tls_handshake(tmp_path / host, tmp_path / "client/ca.pem", host)
        with pytest.raises(ssl.SSLCertVerificationError):
            perform_tls_handshake(tmp_path / host, tmp_path / "client/ca.pem", "b.example.com")


def test_certs_writes_only_owner_accessible_files(tmp_path):
    certs(["a"], tmp_path / "out")
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_host_added_later_joins_the_same_cluster(tmp_path):
    certs(["a"], tmp_path)
    original_files = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    certs(["B"], tmp_path)
    assert original_files == {path: path.read_bytes() for path in original_files}
    assert perform_tls_handshake(tmp_path / "b", tmp_path / "a/ca.pem", "b")
    variables_a, variables_b = (dotenv_values(tmp_path / host / "silo.env") for host in "ab")
    assert (variables_b["FARRO_SECRET"], variables_b["FARRO_ADVERTISE"]) == (
        variables_a["FARRO_SECRET"],
        "b:7420",
    )


def test_loopback_host_listens_only_on_loopback(tmp_path):
    certs(["localhost"], tmp_path)
    assert dotenv_values(tmp_path / "localhost/silo.env")["FARRO_LISTEN"] == "localhost:7420"


@pytest.mark.parametrize(
    "host", ["a:7420", "../a", "", "client", "0.0.0.0", "10.0.0.256", "10.0.1", "fe80::1%eth0"]
)
def test_invalid_host_is_rejected_before_any_file_is_written(tmp_path, host):
    with pytest.raises(ConfigurationError):
        certs(["good", host], tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["ca.pem", "ca-key.pem", "secret"])
def test_damaged_authority_issues_nothing(tmp_path, name):
    certs(["a"], tmp_path)
    (tmp_path / "authority" / name).write_text("")
    with pytest.raises(ConfigurationError, match="damaged"):
        certs(["b"], tmp_path)
