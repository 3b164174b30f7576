import subprocess
import sys
from pathlib import Path

import pytest

from ftbus import InvalidInput
from ftbus_agents.gateways.mqtt.settings import ServerAddress, ServerSettings

PLAIN = ServerAddress("127.0.0.1", 1883, False)


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("mqtt://head", ServerAddress("head", 1883, False)),
        ("MQTTS://head/", ServerAddress("head", 8883, True)),
        ("mqtt://[::1]:7", ServerAddress("::1", 7, False)),
    ],
)
def test_an_address_has_the_usual_ports(url, address):
    assert ServerAddress.parse(url) == address == ServerAddress.parse(str(address))


@pytest.mark.parametrize(
    "url",
    ["head", "ws://head:80", "mqtt://", "mqtt://h:0", "mqtt://h:x", "mqtt://h/t", "mqtt://a..b"],
)
def test_a_bad_address_is_refused(url):
    with pytest.raises(InvalidInput, match="mqtt://HOST"):
        ServerAddress.parse(url)


def test_a_password_in_the_address_is_refused_and_not_repeated():
    with pytest.raises(InvalidInput, match="--password-file") as refusal:
        ServerAddress.parse("mqtt://me:secret@head")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"password": "p"}, "needs --username"),
        ({"username": "u", "password": "p", "password_file": Path("p")}, "not both"),
        ({"username": "u", "password_file": Path("/dev/null")}, "on one line"),
        ({"ca_file": Path("ca.pem")}, "need an mqtts://"),
        ({"key_file": Path("key.pem")}, "needs --cert-file"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        ServerSettings(PLAIN, **fields)


def test_without_paho_the_command_says_how_to_install_it(cluster):
    hidden = "import sys; sys.modules.update(paho=None); import ftbus.__main__"
    done = subprocess.run(
        [sys.executable, "-c", hidden, "mqtt-bridge"],
        env=cluster.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr == "ftbus: the MQTT bridge needs paho-mqtt: pip install 'ftbus[mqtt]'\n"
