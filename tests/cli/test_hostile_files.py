"""Files that are too deep, too long or endless are refused by name, wherever ftbus reads one."""

import io
import json
import socket
import subprocess
import sys

import pytest

from ftbus import InvalidInput, limits
from ftbus.client.declared import DeclaredEvents
from ftbus.textfile import parse_json, read_json, read_stream, read_text, read_toml
from tests.support.waiting import PATIENCE_S

FTBUS_IN_2_GB = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
import ftbus.__main__
"""
PAST_LIMITS = "nested too deeply, or a number is too long; the limits are 100 levels and 100 digits"
TOML = {
    "arrays": "a = " + "[" * 5000 + "]" * 5000,
    "arrays that tomllib takes": "a = " + "[" * 150 + "]" * 150,
    "tables": "a = " + "{b=" * 5000 + "1" + "}" * 5000,
    "a dotted key": "a" + ".a" * 400_000 + " = 1",
    "a dotted key in quotes": "a" + ' . "\\"" .\'.\'' * 50_000 + " = 1",
    "a section": "[a" + ".a" * 5000 + "]",
    "a number": "a = " + "9" * 5000,
    "a number that tomllib takes": "a = -" + "9" * 400,
    "a number in hex": "a = 0x" + "f" * 5000,
}
JSON = {
    "arrays": "[" * 5000 + "]" * 5000,
    "objects that json takes": '{"a":' * 150 + "1" + "}" * 150,
    "a number": "9" * 5000,
    "a number that json takes": '{"a": [' + "9" * 400 + "]}",
}


@pytest.mark.parametrize(
    ("read", "text"),
    [pytest.param(read_toml, text, id=f"TOML, {name}") for name, text in TOML.items()]
    + [pytest.param(read_json, text, id=f"JSON, {name}") for name, text in JSON.items()],
)
def test_deep_nesting_and_long_numbers_are_refused(tmp_path, read, text):
    (path := tmp_path / "odd").write_text(text)
    with pytest.raises(InvalidInput, match=f"odd.*: {PAST_LIMITS}"):
        read(path)


def test_what_is_just_within_the_limits_is_read(tmp_path):
    text = "[" * 100 + "9" * 100 + "]" * 100
    assert parse_json(text, "a") == json.loads(text)
    (path := tmp_path / "a.toml").write_text(f"a = {[0.5] * 1000}\n".ljust(limits.FILE_BYTES, "#"))
    assert read_toml(path) == {"a": [0.5] * 1000}
    path.write_text("#" * (limits.FILE_BYTES + 1))
    with pytest.raises(InvalidInput, match=r"a\.toml is too large: the limit is 1 MiB"):
        read_text(path)


def test_a_long_text_in_utf_32_is_not_taken_for_zeros():
    text = "a\U00010000一 " * 100_000
    for encoding in ("utf-32-le", "utf-32-be"):
        assert read_stream(io.BytesIO(text.encode(encoding)), "a", 2**24) == text


def test_a_pipe_of_endless_text_ends_at_the_limit():
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        with pytest.raises(InvalidInput, match="the pipe is too large: the limit is 4 MiB"):
            read_stream(endless.stdout, "the pipe", 4 * 2**20)
        endless.kill()


# Each is refused before anything is dialled. Even so, every address is one that the test holds.
COMMANDS = [
    "status --config {endless}",
    "status --credentials {endless}",
    "rank-table {endless}",
    "publish --file {endless}",
    "publish --file -",
    "backtest {endless}",
    "demo --trace {endless}",
    "policy check {folder}/policy",
    "scheduler --queues {endless}",
    "scheduler --backend kubernetes --kubeconfig {endless}",
    "scheduler --backend kubernetes --kubeconfig {folder}/kubeconfig",
    "mqtt-bridge --mqtt mqtt://{address} --username u --password-file {endless}",
    "mqtt-bridge --mqtt mqtts://{address} --ca-file {endless}",
    "mqtt-bridge --mqtt mqtts://{address} --cert-file {endless}",
    "serve --jetstream nats://{address} --jetstream-credentials {endless}",
    "serve --jetstream tls://{address} --jetstream-ca {endless}",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_reads_an_endless_file_for_ever(cluster, fork_server, command):
    (policy := cluster.folder / "policy").mkdir()
    (endless := policy / "faultCode.json").symlink_to("/dev/zero")
    with socket.socket() as reserved, endless.open("rb") as zeros:
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        server = {"server": f"https://{address}", "certificate-authority": str(endless)}
        kubeconfig = {
            "clusters": [{"name": "c", "cluster": server}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (cluster.folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        words = command.format(endless=endless, folder=cluster.folder, address=address).split()
        process = fork_server.popen(
            [sys.executable, "-c", FTBUS_IN_2_GB, *words],
            env=cluster.environment,
            stdin=zeros,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        _, errors = process.communicate(timeout=PATIENCE_S)
    assert process.returncode in (1, 2) and "Traceback" not in errors, errors
    assert ("standard input" if command.endswith(" -") else str(endless)) in errors


def test_a_schema_file_is_limited_too():
    with pytest.raises(InvalidInput, match="/dev/zero is not text"):
        DeclaredEvents(print, "a.b.c", "/dev/zero")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TOML["arrays"], PAST_LIMITS),
        ('url = "ipc://a\\u0000"', "url holds a NUL character"),
        ('url = [["ipc://a"]]', "url takes plain values"),
    ],
    ids=["deep", "NUL", "nested"],
)
def test_the_settings_file_names_the_cause(cluster, text, cause):
    (path := cluster.folder / "ftbus.toml").write_text(text)
    done = cluster.run("status", "--config", path)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
