import asyncio
import subprocess

import pytest

from ftbus import InvalidInput
from ftbus_agents.gateways.mqtt.settings import ServerAddress, ServerSettings
from tests.support.needs import program
from tests.support.waiting import until

pytestmark = pytest.mark.mqtt

PASSWORD = "päss word#1"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")

    def make(name, *flags):
        key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key")
        request = ("req", "-x509", "-subj", f"/CN={name}", "-out", f"{name}.pem", *key, *flags)
        subprocess.run([program("openssl"), *request], cwd=folder, check=True, capture_output=True)

    signed = ("-noenc", "-CA", "ca.pem", "-CAkey", "ca.key")
    make("ca", "-noenc", "-addext", "keyUsage=keyCertSign")
    make("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    make("client", *signed)
    make("stranger", "-noenc")
    make("encrypted", "-passout", "pass:secret")
    return folder


@pytest.fixture
def guard(mosquitto, certificates):
    """Starts Mosquitto, asking the bridge for TLS, a client certificate and a password."""

    def start(identity="server"):
        users = mosquitto.cluster.folder / "users"
        users.write_text(f"bridge:{PASSWORD}\n")
        subprocess.run([program("mosquitto_passwd"), "-U", users], check=True)
        guards = [
            f"password_file {users}",
            f"cafile {certificates}/ca.pem",
            f"certfile {certificates}/{identity}.pem",
            f"keyfile {certificates}/{identity}.key",
            "require_certificate true",
        ]
        mosquitto.start(guards=guards)

    return start


def server_for(mosquitto, certificates, **changes):
    files = {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key"}
    fields = {"address": ServerAddress("127.0.0.1", mosquitto.port, True), "username": "bridge"}
    fields |= {"password": PASSWORD} | files | changes
    return ServerSettings(
        **fields | {key: fields[key] and certificates / fields[key] for key in files}
    )


async def test_the_command_crosses_tls_with_a_certificate_and_a_password(
    bus, cluster, mosquitto, certificates, guard
):
    guard()
    listener = mosquitto.listen("ftbus/events/#")
    bridge = cluster.start(
        *("mqtt-bridge", "--url", bus.url, "--mqtt", f"mqtts://127.0.0.1:{mosquitto.port}"),
        *("--username", "bridge", "--ca-file", certificates / "ca.pem"),
        *("--cert-file", certificates / "client.pem", "--key-file", certificates / "client.key"),
        env={"FTBUS_MQTT_BRIDGE_PASSWORD": PASSWORD},
    )
    await until(lambda: "out to" in bridge.output)
    events = [await bus.publish("a.b.c", "BIG", payload={"x": "x" * 60_000}) for _ in range(5)]
    assert [each.json["id"] for each in await listener.take(5)] == [each.id for each in events]
    assert await asyncio.to_thread(bridge.stop) == 0
    await mosquitto.status_is("offline")
    assert PASSWORD not in bridge.output and "Traceback" not in bridge.output


@pytest.mark.parametrize(
    ("identity", "changes", "cause"),
    [
        ("server", {"ca_file": "stranger.pem"}, "certificate verify failed"),
        ("client", {}, "IP address mismatch"),
        ("server", {"cert_file": None, "key_file": None}, "certificate"),
    ],
)
async def test_a_failed_handshake_is_explained(
    bus, mosquitto, certificates, guard, bridge_here, caplog, identity, changes, cause
):
    guard(identity)
    server = server_for(mosquitto, certificates, **changes)
    async with bridge_here(bus.url, server=server, wait=False):
        await until(lambda: "trying again" in caplog.text)
    assert cause in caplog.text
    assert not mosquitto.retained("ftbus/#")


async def test_a_wrong_password_is_explained_and_a_mended_file_is_picked_up(
    bus, mosquitto, certificates, guard, bridge_here, caplog, tmp_path
):
    guard()
    (file := tmp_path / "password").write_text("wrong\n")
    server = server_for(mosquitto, certificates, password=None, password_file=file)
    async with bridge_here(bus.url, server=server, wait=False):
        await until(lambda: "Not authorized" in caplog.text)
        file.write_text(PASSWORD + "\r\n", encoding="utf-8-sig")
        await mosquitto.status_is("online")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ca_file": "absent.pem"}, "absent.pem: No such file"),
        ({"key_file": "stranger.key"}, "stranger.key"),
        ({"cert_file": "encrypted.pem", "key_file": "encrypted.key"}, "is encrypted"),
    ],
)
def test_an_unusable_certificate_is_refused_at_the_start(mosquitto, certificates, changes, cause):
    with pytest.raises(InvalidInput, match=cause):
        server_for(mosquitto, certificates, **changes)
