"""Each mistake gets one message that names its cause, and the right exit status."""

import pytest
import typer

from ftbus.cli.app import app, leaves, load
from ftbus.cli.commands import all_commands
from ftbus.cli.options import duration, size
from ftbus.errors import InvalidInput
from ftbus.hostlist import expand

AGENT = ("agent", "--node", "n1", "--socket", "{}/n1.sock")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("monitor", "severity=loud"), 2, "unknown severity 'loud'"),
        (("publish", "nonsense", "X"), 2, "space must be region.category.component"),
        (("publish", "a.b.c", "X", "--payload", "{{"), 2, "--payload, line 1, column 2"),
        (("publish", "a.b.c", "X", "--url", "head:7420"), 2, "expected tcp://HOST:PORT"),
        (("publish", "a.b.c", "X", "--credentials", "{}/none.key"), 2, "none.key: No such file"),
        (("publish", "a.b.c", "X"), 1, "no broker answers at ipc://"),
        (("status",), 1, "check --url, and that `ftbus serve` runs"),
        ((*AGENT, "--dcmi", "{}/libdcmi.so"), 2, "libdcmi.so"),
        ((*AGENT, "--simulate", "H100"), 2, "choose one of 910, 910B"),
        ((*AGENT, "--simulate", "910B", "--policy", "{}"), 2, "faultCode.json, line 1"),
        ((*AGENT, "--simulate", "910B", "--rank-table", "{}"), 2, "expected --rank-table JOB=FILE"),
        (("serve", "--listen", "ipc://{}/faultCode.json"), 1, "exists, and is not a socket"),
        (("backup", "{}/copy.db"), 1, "there is no store"),
    ],
)
def test_a_mistake_gets_one_line(cluster, arguments, status, cause):
    (cluster.folder / "faultCode.json").write_text("{oops")
    done = cluster.run(*(each.format(cluster.folder) for each in arguments))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.stderr
    assert cause in done.stderr


def test_a_wrong_flag_or_command_gets_a_suggestion(cluster):
    for arguments, hint in [(("monitor", "--jsno"), "--json"), (("monitr",), "'monitor'")]:
        done = cluster.run(*arguments)
        assert (done.returncode, hint in done.stderr) == (2, True), done.stderr


def test_a_data_folder_or_socket_in_use_names_its_user(cluster):
    broker = cluster.broker()
    same_folder = cluster.run("serve", "--data", cluster.folder / "broker")
    same_socket = cluster.run("serve", "--listen", cluster.url)
    for done in (same_folder, same_socket):
        assert done.returncode == 1
        assert f"already in use by process {broker.pid}" in done.stderr
    assert cluster.run("publish", "a.b.c", "X").returncode == 0
    assert broker.stop() == 0


def test_a_broker_and_its_clients_find_each_other_with_no_flags(cluster):
    del cluster.environment["FTBUS_URL"]
    cluster.start("serve").wait_for("listening on")
    assert cluster.run("keys", "list", "--json").stdout == "[]\n"


def parsed(monkeypatch, tmp_path, settings, *arguments, command="agent", **variables):
    (path := tmp_path / "ftbus.toml").write_text(settings, encoding="utf-16", newline="\r\n")
    for name, value in {"FTBUS_CONFIG": str(path), **variables}.items():
        monkeypatch.setenv(name, value)
    return load(command, all_commands()[command]).make_context(command, list(arguments)).params


def test_flags_outrank_variables_which_outrank_the_file(monkeypatch, tmp_path):
    settings = """
        url = ["tcp://a:1", "tcp://b:1"]
        [agent]
        node = "file"
        simulate = 910
        Probe_Timeout = "1m"
        poll = 3
        observe = "true"
        label = { rack = "r7" }
    """
    variables = {"FTBUS_NODE": "variable", "FTBUS_POLL": "4", "FTBUS_AGENT_POLL": "500ms"}
    values = parsed(monkeypatch, tmp_path, settings, "--node", "flag", **variables)
    assert (values["node"], values["poll"], values["probe_timeout"]) == ("flag", 0.5, 60)
    assert (values["url"], values["simulate"], values["observe"]) == (
        "tcp://a:1,tcp://b:1",
        "910",
        True,
    )
    assert list(values["label"]) == ["rack=r7"]


@pytest.mark.parametrize("command", ["reset-controller", "scheduler"])
def test_no_shared_variable_or_setting_switches_act_on(monkeypatch, tmp_path, command):
    assert not parsed(monkeypatch, tmp_path, "", command=command, FTBUS_ACT="1")["act"]
    assert parsed(monkeypatch, tmp_path, f"[{command}]\nact = true", command=command)["act"]
    with pytest.raises(InvalidInput, match="unknown setting 'act'"):
        parsed(monkeypatch, tmp_path, "act = true", command=command)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            "[agent]\nnoed = 'x'",
            r"ftbus.toml, \[agent\]: unknown setting 'noed'; did you mean node",
        ),
        ("[agent]\nnode = x", r"ftbus.toml: not valid TOML: .*line 2"),
        ("[agent]\nrun-as = 'a'\nrun_as = 'b'", "given twice"),
        ("[agent]\nobserve = ''", "observe is empty"),
        ("[agent]\nnode = ['a', 'b']", "node takes one value"),
        ("[agent]\npoll = 'soon'", r"ftbus.toml, \[agent\]: poll: 'soon' is not a duration"),
    ],
)
def test_a_bad_settings_file_is_placed(monkeypatch, tmp_path, settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        parsed(monkeypatch, tmp_path, settings)


@pytest.mark.parametrize("name", all_commands())
def test_every_command_has_an_example_in_its_help(name):
    for command in leaves(typer.main.get_command(app).get_command(None, name)):
        assert f"ftbus {name}" in command.help.partition("Example")[2]


def test_durations_sizes_and_host_lists():
    assert [duration(text) for text in ("90", "1.5m", "2 H", "250ms")] == [90, 90, 7200, 0.25]
    assert [size(text) for text in ("512", "1k", "1.5GiB")] == [512, 1024, 3 * 2**29]
    assert expand("r[1-2]n[09-10],head") == ["r1n09", "r1n10", "r2n09", "r2n10", "head"]
    for text in ("n[1-", "n[3-1]", "a,,b", "n[]", "n[1-999999999]", ""):
        with pytest.raises(InvalidInput, match="host list"):
            expand(text)
