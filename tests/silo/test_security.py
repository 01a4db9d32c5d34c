import asyncio
import logging
import secrets
import time

import aiohttp
import pytest

from farro import ConfigurationError, Unauthorized, Unavailable
from farro.system_messages import REGISTRY, DeclareTypes
from farro_cli.certificate_authority import CertificateAuthority
from farro_client import Client
from farro_client.credentials import derive_client_token, derive_silo_token
from farro_client.protocol import frames
from farro_client.protocol.frames import Envelope, Request
from farro_client.transport import connection_factory
from farro_client.transport.connection_factory import ConnectionFactory
from farro_placement import Member, View
from farro_placement.etcd import Etcd, EtcdConfig
from farro_silo import Silo
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, create_ledger_app, iterate_ledgers_on, start_blocked_turn
from harness.polling import wait_until

LEDGER = "ledger/a"
SECRET = secrets.token_hex(16)
TOKEN = derive_client_token(SECRET)
# Reserved for documentation. No test sends anything there.
REMOTE_ADDRESS = "192.0.2.1:7420"


@pytest.fixture
def create_tls_settings(tmp_path):
    """A function that issues a certificate for `host`, and returns a silo's TLS settings."""
    default_authority = CertificateAuthority.create()

    def create(host="127.0.0.1", authority=default_authority):
        directory = tmp_path / secrets.token_hex(4)
        directory.mkdir()
        contents = (*authority.issue_certificate(host), authority.certificate_pem)
        files = dict(zip(("tls_cert", "tls_key", "tls_ca"), contents, strict=True))
        for name, content in files.items():
            (directory / name).write_bytes(content)
        return {name: str(directory / name) for name in files}

    return create


@pytest.fixture
def remote_urls(monkeypatch):
    """The URLs on other hosts that a connection was requested to. None is opened."""
    urls, connect = [], aiohttp.ClientSession.ws_connect

    def connect_to_loopback_only(session, url, **options):
        if "//127.0.0.1:" in url:
            return connect(session, url, **options)
        urls.append(url)
        raise aiohttp.ClientError("tests may connect only to loopback")

    monkeypatch.setattr(aiohttp.ClientSession, "ws_connect", connect_to_loopback_only)
    return urls


async def get_handshake_status(silo, role="client", **headers):
    url = f"ws://{silo.address}{frames.CONNECTION_PATH}"
    query = {"protocol": frames.PROTOCOL, "sender": "test", "role": role}
    async with aiohttp.ClientSession() as session:
        try:
            async with session.ws_connect(url, params=query, headers=headers):
                return 101
        except aiohttp.WSServerHandshakeError as error:
            return error.status


def test_silo_listens_on_loopback_by_default():
    assert Silo(create_ledger_app()).listen == "127.0.0.1:7420"


@pytest.mark.parametrize("setting_name", ["listen", "advertise"])
def test_non_loopback_address_requires_secret_and_encryption(setting_name, create_tls_settings):
    for insufficient_settings in (
        {},
        {"secret": SECRET},
        {"network_is_encrypted": True},
        create_tls_settings(),
    ):
        with pytest.raises(ConfigurationError, match="farro certs"):
            Silo(create_ledger_app(), **{setting_name: REMOTE_ADDRESS}, **insufficient_settings)
    for sufficient_settings in ({"network_is_encrypted": True}, create_tls_settings()):
        Silo(
            create_ledger_app(),
            **{setting_name: REMOTE_ADDRESS},
            secret=SECRET,
            **sufficient_settings,
        )


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"secret": "short"}, "16 characters"),
        ({"tls_cert": "missing.pem"}, "missing.pem"),
        ({"listen": "[0::0]:1", "secret": SECRET, "network_is_encrypted": True}, "--advertise"),
        ({"etcd": REMOTE_ADDRESS, "etcd_user": "farro", "etcd_password": "word"}, "unencrypted"),
    ],
)
def test_unsafe_settings_are_rejected_with_a_remedy(settings, expected_error):
    with pytest.raises(ConfigurationError, match=expected_error):
        Silo(create_ledger_app(), **settings)


async def test_web_page_cannot_reach_loopback_silo():
    async with LocalCluster(create_ledger_app(), 1) as cluster:
        [silo] = cluster.silos
        assert (
            await get_handshake_status(silo)
            == await get_handshake_status(silo, Host="localhost:1")
            == 101
        )
        for origin in ("https://example.com", "null", "http://127.0.0.1:1", ""):
            assert await get_handshake_status(silo, Origin=origin) == 403
        for host in ("example.com", "127.0.0.1.example.com", "localhost.example.com", "["):
            assert await get_handshake_status(silo, Host=host, Origin=f"http://{host}") == 403


async def test_client_token_cannot_open_silo_connection():
    async with LocalCluster(create_ledger_app(), 1, secret=SECRET) as cluster:
        [silo] = cluster.silos
        assert (
            await get_handshake_status(silo)
            == await get_handshake_status(silo, Authorization="Bearer é")
            == 401
        )
        assert await get_handshake_status(silo, Authorization=f"Bearer {TOKEN}") == 101
        assert await get_handshake_status(silo, "silo", Authorization=f"Bearer {TOKEN}") == 401
        assert (
            await get_handshake_status(
                silo, "silo", Authorization=f"Bearer {derive_silo_token(SECRET)}"
            )
            == 101
        )


async def test_client_cannot_send_as_agent_or_declare_types():
    async with LocalCluster(create_ledger_app(), 1, secret=SECRET) as cluster:
        client = cluster.client
        router = client._get_transport().router
        for envelope in (
            *(
                Envelope(LEDGER),
                Envelope(call_chain=(LEDGER,)),
                Envelope(key="k", is_key_derived=True),
            ),
            *(Envelope(scope="s"), Envelope(expects_readonly=True)),
        ):
            with pytest.raises(Unauthorized):
                await router.wait_for_reply(
                    router.start_call(LEDGER, "Append", b'{"value":1}', 0, 10, envelope)
                )
        for send in (client.call, client.tell):
            with pytest.raises(Unauthorized):
                await send(REGISTRY, DeclareTypes([]))
        assert await client.call(LEDGER, Append(0)) == 1


async def test_client_using_silos_id_cannot_cancel_its_calls():
    async with LocalCluster(create_ledger_app(), 1, secret=SECRET) as cluster:
        [silo] = cluster.silos
        gate, blocked_call = await start_blocked_turn(silo.client, LEDGER)
        router, client_factory = silo.client._get_transport().router, ConnectionFactory(token=TOKEN)
        connection, _, _ = await client_factory.connect(silo.address, router.id)
        connection.send(frames.ViewSync(router.view.version))
        connection.send(frames.Cancel(max(router._calls), LEDGER))
        connection.send(Request(0, "ledger/b", "Read", b"{}", 10, int(time.time())))
        while frames.Reply(0, b"[]") not in await connection.receive():
            pass
        gate.open()
        assert await blocked_call == ["blocked"]
        await connection.close()
        await client_factory.close()


async def test_client_error_explains_tls_mismatch(create_tls_settings):
    trusted_tls, untrusted_tls = (
        create_tls_settings(),
        create_tls_settings(authority=CertificateAuthority.create()),
    )
    async with LocalCluster(create_ledger_app(), 1, secret=SECRET, **trusted_tls) as cluster:
        assert await cluster.client.call(LEDGER, Append(0)) == 1
        for ca, expected_error in (
            ("", "FARRO_TLS_CA"),
            (untrusted_tls["tls_ca"], "certificate is refused"),
        ):
            with pytest.raises(Unavailable, match=expected_error):
                await Client(cluster.silos[0].address, token=TOKEN, tls_ca=ca).connect()
    async with LocalCluster(create_ledger_app(), 1) as cluster:
        with pytest.raises(Unavailable, match="doesn't use TLS"):
            await Client(cluster.silos[0].address, tls_ca=trusted_tls["tls_ca"]).connect()


@pytest.mark.parametrize(
    ("running", "joining", "expected_error"),
    [
        ("secret", "other secret", "same FARRO_SECRET"),
        ("secret", "open", "same FARRO_SECRET"),
        ("open", "secret", "same FARRO_SECRET"),
        ("tls", "secret", "it uses TLS"),
        ("secret", "tls", "doesn't use TLS"),
        ("tls", "other CA", "certificate is refused"),
        ("tls", "other host's", "farro certs 127.0.0.1"),
        ("open", "other protocol", "same release"),
    ],
)
async def test_mismatched_silo_is_rejected_without_disturbing_cluster(
    etcd, create_tls_settings, monkeypatch, running, joining, expected_error
):
    without_tls = {"secret": SECRET, "tls_cert": "", "tls_key": "", "tls_ca": ""}
    settings_by_name = {
        "open": without_tls | {"secret": ""},
        "other protocol": without_tls | {"secret": ""},
        "secret": without_tls,
        "other secret": without_tls | {"secret": SECRET[::-1]},
        "tls": without_tls | create_tls_settings(),
        "other CA": without_tls | create_tls_settings(authority=CertificateAuthority.create()),
        "other host's": without_tls | create_tls_settings("example.com"),
    }
    async with LocalCluster(
        create_ledger_app(), 1, etcd=etcd, **settings_by_name[running]
    ) as cluster:
        gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER)
        if joining == "other protocol":
            monkeypatch.setattr(connection_factory, "PROTOCOL", frames.PROTOCOL + 1)
        with pytest.raises(ConfigurationError, match=expected_error):
            await cluster.add_silo(**settings_by_name[joining])
        gate.open()
        assert (await blocked_call, gate.arrival_count) == (["blocked"], 1)
        calls = (cluster.client.call(f"ledger/{key}", Append(0)) for key in range(20))
        assert await asyncio.gather(*calls) == [1] * 20


async def test_secrets_stay_out_of_logs_reprs_and_etcd(etcd, create_tls_settings, caplog):
    caplog.set_level(logging.DEBUG)
    async with LocalCluster(
        create_ledger_app(), 2, etcd=etcd, secret=SECRET, **create_tls_settings()
    ) as cluster:
        first, second = cluster.silos
        assert await first.client.call(next(iterate_ledgers_on(cluster, second)), Append(0)) == 1
        async with Etcd(EtcdConfig((etcd,))) as server:
            stored = repr(await server.get_snapshot("/farro/"))
        assert first.address in stored
        visible_text = stored + repr((first, cluster.client, cluster.client.view))
    visible_text += repr(
        Silo(create_ledger_app(), etcd_password=SECRET, store=f"postgresql://u:{SECRET}@h/d")
    )
    for secret in (SECRET, TOKEN, derive_silo_token(SECRET)):
        assert secret not in visible_text + caplog.text


def test_client_sends_token_to_another_host_only_if_encrypted(monkeypatch, create_tls_settings):
    with pytest.raises(ConfigurationError, match="in the clear"):
        Client("127.0.0.1:1", REMOTE_ADDRESS, token=TOKEN)
    Client(REMOTE_ADDRESS, token=TOKEN, tls_ca=create_tls_settings()["tls_ca"])
    monkeypatch.setenv("FARRO_NETWORK_IS_ENCRYPTED", "True")
    Client(REMOTE_ADDRESS, token=TOKEN)


async def test_token_may_end_in_newline_but_not_contain_one():
    async with LocalCluster(create_ledger_app(), 1, secret=SECRET) as cluster:
        await (await Client(cluster.silos[0].address, token=f"{TOKEN}\n").connect()).close()
    with pytest.raises(ConfigurationError, match="stray"):
        Client("127.0.0.1:1", token=f"{TOKEN}\nmore")


async def assert_token_is_not_sent(router, remote_urls):
    remote_member = Member("z", "z", REMOTE_ADDRESS, {"remote": None})
    view = router.view
    router.apply_view(View(view.cluster, (view.version[0] + 1, 0), (*view.members, remote_member)))
    await wait_until(
        lambda: remote_urls or f"{REMOTE_ADDRESS} in the clear" in router._last_connection_error
    )
    assert remote_urls == []


async def test_view_cannot_make_client_send_token_unencrypted(remote_urls):
    async with LocalCluster(create_ledger_app(), 1, secret=SECRET) as cluster:
        await assert_token_is_not_sent(cluster.client._get_transport().router, remote_urls)


async def test_view_cannot_make_silo_send_token_unencrypted(remote_urls):
    async with LocalCluster(create_ledger_app(), 1, secret=SECRET) as cluster:
        await assert_token_is_not_sent(cluster.silos[0].client._get_transport().router, remote_urls)
