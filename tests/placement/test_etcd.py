import asyncio
import secrets
import signal
from contextlib import aclosing, closing

import aiohttp
import pytest

from farro.errors import ConfigurationError
from farro_cli.certificate_authority import CertificateAuthority
from farro_placement.etcd import Etcd, EtcdConfig, EtcdUnavailable, LeaseLost
from farro_silo import Settings
from farro_silo.cluster.lease_keeper import LeaseKeeper
from farro_silo.security import create_etcd_config
from farro_silo.testing import LocalCluster, LocalEtcd, find_free_port
from harness.ledgers import Append, create_ledger_app
from harness.polling import wait_until


@pytest.fixture(autouse=True)
def extend_request_timeout(monkeypatch):
    monkeypatch.setattr("farro_placement.etcd._REQUEST_TIMEOUT_SECONDS", 3.0)


@pytest.fixture
def prefix():
    return f"/test/{secrets.token_hex(4)}/"


async def post_to_etcd(url, path, token="", **request):
    headers = {"Authorization": token} if token else {}
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.post(f"{url}/v3/{path}", json=request) as reply,
    ):
        return await reply.json(content_type=None)


async def require_passwords(url):
    for path, request in (
        ("user/add", {"name": "root", "password": "SESAME"}),
        ("user/add", {"name": "guest", "password": "SESAME"}),
        ("role/add", {"name": "root"}),
        ("user/grant", {"user": "root", "role": "root"}),
        ("enable", {}),
    ):
        response = await post_to_etcd(url, f"auth/{path}", **request)
        assert "header" in response, response


async def get_startup_error(**settings):
    with pytest.raises(ConfigurationError) as raised:
        await LocalCluster(create_ledger_app(), 1, **settings).__aenter__()
    assert "\n" not in str(raised.value) and "SESAME" not in str(raised.value)
    return str(raised.value)


async def assert_lease_keeper_renews_lease(**options):
    settings = Settings(**options)
    async with Etcd(create_etcd_config(settings)) as client:
        lease = await client.grant_lease(60)

        async def get_remaining_seconds():
            return int((await client._send_request("lease/timetolive", {"ID": str(lease)}))["TTL"])

        async def has_aged():
            return await get_remaining_seconds() < 59

        async def was_renewed():
            return not await has_aged()

        await wait_until(has_aged)
        with closing(LeaseKeeper(settings, kill_on_stall=False)) as keeper:
            keeper.send_heartbeat(lease)
            await wait_until(was_renewed)


async def test_compare_and_swap_requires_the_expected_value(etcd, prefix):
    async with Etcd(EtcdConfig((etcd,))) as client:
        assert not await client.compare_and_swap(prefix, b"0", b"1")
        assert await client.compare_and_swap(prefix, None, b"2")
        assert not await client.compare_and_swap(prefix, None, b"3")
        assert await client.compare_and_swap(prefix, b"2", b"4")
        assert (await client.get_snapshot(prefix)).values == {prefix: b"4"}


async def test_a_watch_reports_a_large_value_and_its_deletion_when_the_lease_is_revoked(
    etcd, prefix
):
    async with Etcd(EtcdConfig((etcd,))) as client:
        start, lease = await client.get_snapshot(prefix), await client.grant_lease(60)
        await client.compare_and_swap(prefix, None, b"x" * 900_000, lease)
        async with aclosing(client.watch(prefix, start)) as changes:
            assert (await anext(changes)).values == {prefix: b"x" * 900_000}
            await client.revoke_lease(lease)
            assert (await anext(changes)).values == {}
        for request in (
            client.keep_alive(lease),
            client.compare_and_swap(prefix, None, b"", lease),
        ):
            with pytest.raises(LeaseLost):
                await request


async def test_a_watch_from_a_compacted_revision_fails(dedicated_etcd, prefix):
    async with Etcd(EtcdConfig((dedicated_etcd.url,))) as client:
        start = await client.get_snapshot(prefix)
        for key in "abc":
            await client.compare_and_swap(prefix + key, None, b"")
        await post_to_etcd(dedicated_etcd.url, "kv/compaction", revision=start.revision + 3)
        with pytest.raises(EtcdUnavailable, match="cancelled the watch"):
            await anext(client.watch(prefix, start))


async def test_a_request_fails_over_past_a_dead_and_a_paused_endpoint(etcd, dedicated_etcd, prefix):
    dedicated_etcd.process.send_signal(signal.SIGSTOP)
    async with Etcd(
        EtcdConfig((f"http://127.0.0.1:{find_free_port()}", dedicated_etcd.url, etcd))
    ) as client:
        assert await client.compare_and_swap(prefix, None, b"1")


async def test_silos_join_over_tls_with_client_certificates(etcd_program, tmp_path, monkeypatch):
    monkeypatch.setattr("farro_silo.silo._STARTUP_JOIN_TIMEOUT_SECONDS", 0.5)
    for name in ("trusted", "untrusted"):
        authority = CertificateAuthority.create()
        files = (authority.certificate_pem, *authority.issue_certificate("127.0.0.1"))
        for kind, pem in zip(("ca", "cert", "key"), files, strict=True):
            (tmp_path / f"{name}.{kind}").write_bytes(pem)
    trusted, untrusted = (
        {f"etcd_{kind}": str(tmp_path / f"{name}.{kind}") for kind in ("ca", "cert", "key")}
        for name in ("trusted", "untrusted")
    )
    server_flags = ("--cert-file", trusted["etcd_cert"], "--key-file", trusted["etcd_key"])
    client_auth_flags = ("--client-cert-auth", "--trusted-ca-file", trusted["etcd_ca"])
    with LocalEtcd(*server_flags, *client_auth_flags, scheme="https") as server:
        async with LocalCluster(create_ledger_app(), 2, etcd=server.url, **trusted) as cluster:
            assert await cluster.client.call("ledger/a", Append(1)) == 1
        await assert_lease_keeper_renews_lease(etcd=server.url, **trusted)
        assert "certificate verify failed" in await get_startup_error(etcd=server.url, **untrusted)
        for identity in ({}, untrusted):
            settings = {**identity, "etcd_ca": trusted["etcd_ca"]}
            assert "client certificate" in await get_startup_error(etcd=server.url, **settings)
        assert "https" in await get_startup_error(etcd=server.url.replace("https", "http"))


async def test_a_wrong_user_or_password_raises_a_configuration_error(etcd_program):
    with LocalEtcd("--bcrypt-cost", "4") as server:
        await require_passwords(server.url)
        for user, password in (("", ""), ("root", "SESAME?"), ("who", "x"), ("guest", "SESAME")):
            error_message = await get_startup_error(
                etcd=server.url, etcd_user=user, etcd_password=password
            )
            assert "check its user and password" in error_message
        login = {"etcd_user": "root", "etcd_password": "SESAME"}
        await assert_lease_keeper_renews_lease(etcd=server.url, **login)
        async with LocalCluster(create_ledger_app(), 2, etcd=server.url, **login) as cluster:
            assert await cluster.client.call("ledger/a", Append(1)) == 1


async def test_an_expired_token_is_renewed(etcd_program, tmp_path, prefix):
    (tmp_path / "key").write_text(secrets.token_hex(32))
    tokens = f"jwt,priv-key={tmp_path / 'key'},sign-method=HS256,ttl=2s"
    with LocalEtcd("--bcrypt-cost", "4", "--auth-token", tokens) as server:
        await require_passwords(server.url)
        config = EtcdConfig((server.url,), user="root", password="SESAME")
        async with Etcd(config) as client:
            await client.compare_and_swap(prefix, None, b"1")
            newer_login = await post_to_etcd(
                server.url, "auth/authenticate", name="root", password="SESAME"
            )

            async def has_expired():
                return "code" in await post_to_etcd(
                    server.url, "kv/range", newer_login["token"], key="YQ=="
                )

            await wait_until(has_expired)
            assert await client.compare_and_swap(prefix, b"1", b"2")


async def test_a_client_with_a_password_works_whether_or_not_auth_is_enabled(etcd_program, prefix):
    with LocalEtcd("--bcrypt-cost", "4") as server:
        async with Etcd(EtcdConfig((server.url,), user="root", password="SESAME")) as client:
            assert await client.compare_and_swap(prefix, None, b"1")
            await require_passwords(server.url)
            assert await client.compare_and_swap(prefix, b"1", b"2")
            server.kill()
            await asyncio.to_thread(server.start, empty=True)
            assert await client.compare_and_swap(prefix, None, b"3")
