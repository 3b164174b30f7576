"""Credentials and TLS between brokers and NATS, and the warnings of an unsafe set-up."""

import asyncio
import json
import re
import subprocess
from dataclasses import replace

import pytest
from nats import connect

from ftbus.broker.cluster.settings import jetstream_settings
from tests.cluster.nats_operator import Operator
from tests.support.cluster import FTBUS
from tests.support.nats import LoneNats, Network, ThreeNats
from tests.support.needs import program
from tests.support.waiting import PATIENCE_S, until

pytestmark = pytest.mark.nats


def certificate(folder, name):
    """Its own authority, for every test host."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    hosts = "IP:127.0.0.1,IP:10.77.0.1,IP:10.77.0.2,IP:10.77.0.3"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    files = ("-out", cert, "-keyout", key, "-addext", f"subjectAltName={hosts}")
    subprocess.run([program("openssl"), *request.split(), *files], check=True, capture_output=True)
    return cert, key


def log_in(brokers, text, **files):
    (path := brokers.folder / "login").write_bytes(text.encode())
    given = jetstream_settings(brokers.settings.urls, credentials=path, **files)
    brokers.settings = replace(brokers.settings, login=given.login, tls=given.tls)


async def test_over_the_projects_tls_one_broker_serves_and_one_says_what_it_lacks(cluster):
    cert, key = certificate(cluster.folder, "site")
    variables = {"NATS_CERT": cert, "NATS_KEY": key, "NATS_CA": cert}
    with Network() as network:
        quoted = {name: json.dumps(str(path)) for name, path in variables.items()}
        nats = ThreeNats(cluster, network, "nats-tls.conf", quoted)
        tls = ("--jetstream-ca", cert, "--jetstream-cert", cert, "--jetstream-key", key)
        serve = (*network.host().enter, *FTBUS, "serve", *nats.flags, *tls)
        broker = cluster.spawn(*serve, "--listen", cluster.url)
        # One server short, as when nats-server 2.10 has left one mute.
        short = cluster.spawn(
            *(*serve, "--data", cluster.folder / "short", "--listen", f"{cluster.url}2"),
            *("--jetstream-stream", "short", "--jetstream-replicas", 4),
        )
        short.wait_for("waiting to make the stream short: .* takes 4 servers .* restart them")
        broker.wait_for("listening on")
        async with cluster.connect() as bus:
            assert (await bus.publish("a.b.c", "X")).seq == 1
        assert broker.stop() == 0
        assert "Traceback" not in broker.output


async def test_a_wrong_token_or_authority_is_named_and_the_right_ones_work(cluster, brokers_on):
    (cert, key), (stranger, _) = (certificate(cluster.folder, name) for name in ("ours", "theirs"))
    config = f'authorization {{ token: right }}\ntls {{ cert_file: "{cert}", key_file: "{key}" }}'
    brokers = brokers_on(LoneNats(cluster, config))

    def use(token, ca):
        log_in(brokers, json.dumps({"token": token}), ca=ca)

    use("hunter2", cert)
    refusal = await brokers.refusal("a")
    assert "--jetstream-credentials" in refusal and "hunter2" not in refusal
    use("right", stranger)
    assert "--jetstream-ca" in await brokers.refusal("a")
    use("right", cert)
    async with brokers.serving("a") as server:
        assert server.serving


async def test_a_creds_file_logs_in_unless_it_is_foreign_expired_or_not_the_users(
    cluster, brokers_on
):
    operator = Operator()
    brokers = brokers_on(LoneNats(cluster, operator.config))
    seed = re.search(r"SEED-+\n(\w+)", operator.creds())[1]
    for creds in (Operator().creds(), operator.creds(expires=1), operator.creds(seed=seed)):
        log_in(brokers, creds)
        assert "refuses this broker; check --jetstream-credentials" in await brokers.refusal("a")
    from_windows = "\ufeff" + operator.creds().replace("\n", "\r\n")
    for seq, creds in enumerate((operator.creds(), from_windows), 1):
        log_in(brokers, creds)
        async with brokers.serving("a"), brokers.connect("a") as bus:
            assert (await bus.publish("a.b.c", "X")).seq == seq


async def test_tls_that_was_asked_for_is_never_waived(brokers, cluster):
    ca, _ = certificate(cluster.folder, "ours")
    tls = jetstream_settings(brokers.settings.urls, ca=ca).tls
    brokers.settings = replace(brokers.settings, tls=tls)
    assert "TLS" in await brokers.refusal("a")


async def test_a_server_that_does_not_sync_is_warned_of(cluster, brokers_on, caplog, monkeypatch):
    monkeypatch.setattr("ftbus.broker.cluster.housekeeping._OTHER_ANSWERS_S", 0)
    config = """
        system_account: SYS
        no_auth_user: anyone
        accounts {
          SYS { exports: [{ service: "$SYS.REQ.SERVER.PING.VARZ", response_type: stream }] }
          BUS {
            jetstream: enabled
            users: [{ user: anyone }]
            imports: [{ service: { account: SYS, subject: "$SYS.REQ.SERVER.PING.VARZ" } }]
          }
        }"""
    async with brokers_on(LoneNats(cluster, config)).serving("a"):
        await until(lambda: "unsafe" in caplog.text)
    for warning in ("does not sync every write", "1 of the 3 replicas", "no credentials"):
        assert warning in caplog.text


async def test_a_slow_answer_about_the_servers_is_waited_for(brokers, caplog, monkeypatch):
    monkeypatch.setattr("ftbus.broker.cluster.housekeeping._OTHER_ANSWERS_S", 0)
    varz = {"server_name": "slow", "version": "2.10.20"}

    async def answer_late(request):
        await asyncio.sleep(0.1)
        await request.respond(json.dumps({"data": varz}).encode())

    async with await connect(brokers.settings.urls[0]) as client:
        await client.subscribe("$SYS.REQ.SERVER.PING.VARZ", cb=answer_late)
        await client.flush(PATIENCE_S)
        async with brokers.serving("a"):
            await until(lambda: "unsafe" in caplog.text)
    assert "slow runs nats-server 2.10.20" in caplog.text and "cannot tell" not in caplog.text


async def test_three_replicas_on_one_server_are_refused_with_the_remedy(brokers):
    brokers.settings = replace(brokers.settings, replicas=3)
    assert "--jetstream-replicas 1" in await brokers.refusal("a")
