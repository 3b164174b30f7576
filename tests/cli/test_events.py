import json
import os
import pty
import signal
import subprocess

import pytest

from tests.support.cluster import FTBUS


@pytest.fixture
def ftbus(cluster):
    cluster.broker()
    return cluster.run


def lines(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_what_is_published_is_monitored_and_can_be_published_again(ftbus):
    flags = (
        "--severity",
        "error",
        "--job",
        "llama",
        "--rank",
        "3",
        "--rank",
        "4",
        "--condition",
        "c",
    )
    [sent] = lines(
        ftbus(
            "publish", "site.disk.smart", "FAILING", *flags, "--payload", '{"disk": "é"}', "--json"
        )
    )
    assert (sent["seq"], sent["ranks"], sent["payload"]) == (1, [3, 4], {"disk": "é"})
    exported = ftbus("monitor", "severity>=error", "--no-follow", "--json")
    assert lines(exported) == [sent] == lines(ftbus("monitor", "--open", "--no-follow", "--json"))
    [again] = lines(ftbus("publish", "--file", "-", "--json", input=exported.stdout))
    assert {key for key in sent if sent[key] != again[key]} == {"seq", "id", "stored"}
    assert lines(ftbus("monitor", "--since", "1h", "--no-follow", "--json", "--durable", "d")) == [
        sent,
        again,
    ]
    assert lines(ftbus("monitor", "--no-follow", "--json", "--durable", "d")) == []


def test_a_look_under_another_filter_leaves_a_durable_subscriber_its_events(ftbus):
    pager = ("monitor", "--durable", "pager", "--no-follow", "--json")
    ftbus(*pager, "name=PAGE")
    assert (
        "nothing is open" in ftbus("publish", "a.b.c", "PAGE", "--condition", "c", "--close").stderr
    )
    assert "'pager' reads 'name=PAGE'" in ftbus(*pager, "name=OTHER").stderr
    assert len(lines(ftbus(*pager, "name=page"))) == 1


def test_a_file_as_windows_saves_it_gives_the_same_events(ftbus, tmp_path):
    path = tmp_path / "events.jsonl"
    text = '{"Name": "A", "space": "a.b.c", "severity": "ERROR", "job": 42, "ranks": ["3"]}\r\n\r\n'
    path.write_text(text, encoding="utf-16", newline="")
    [event] = lines(ftbus("publish", "--file", path, "--json"))
    assert (event["name"], event["severity"], event["job"], event["ranks"]) == (
        "A",
        "error",
        "42",
        [3],
    )


def test_a_bad_line_is_placed_and_nothing_is_published(ftbus):
    refused = ftbus(
        "publish",
        "--file",
        "-",
        input='{"space": "a.b.c", "name": "A"}\n{"space": "a.b.c", "nmae": "B"}',
    )
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "line 2: unknown field 'nmae'" in refused.stderr
    assert ftbus("monitor", "--no-follow").stdout == ""


def test_monitor_is_live_coloured_and_shows_users_text_as_text(ftbus, cluster):
    payload = {"k\x1b]0;x\x07": "\x1b[2J[bold]:smile:\u202e\n", "c1": "\x9b31m"}
    terminal, its_end = pty.openpty()
    environment = {**cluster.environment, "TERM": "xterm"}
    environment.pop("NO_COLOR", None)
    with subprocess.Popen(
        [*FTBUS, "monitor", "--start", "1"], stdout=its_end, env=environment
    ) as monitor:
        try:
            ftbus(
                "publish", "a.b.c", "X", "--job", "[red]j[/red]", "--payload", json.dumps(payload)
            )
            shown = b""
            while not shown.endswith(b"\n"):
                shown += os.read(terminal, 4096)
        finally:
            monitor.send_signal(signal.SIGINT)
    os.close(terminal)
    os.close(its_end)
    assert monitor.returncode == 0
    assert b"\x1b[32minfo" in shown
    assert b"job=[red]j[/red]" in shown
    assert rb"k\x1b]0;x\x07=\x1b[2J[bold]:smile:\u202e\n c1=\x9b31m" in shown


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_monitor_is_quiet_when_its_reader_leaves(ftbus, cluster, form):
    ftbus("publish", "--file", "-", input='{"space": "a.b.c", "name": "A"}\n' * 3000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*FTBUS, "monitor", "--start", "first", *form], env=cluster.environment, **pipes
    ) as monitor:
        monitor.stdout.readline()
        monitor.stdout.close()
        assert (monitor.stderr.read(), monitor.wait()) == (b"", 0)
