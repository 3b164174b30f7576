"""The commands as processes, and the manners of the CLI as a whole."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios
from importlib.metadata import version

import pytest

from ftbus.cli.commands import all_commands
from tests.console.rig import fault, inventory, send
from tests.support.cluster import FTBUS
from tests.support.waiting import PATIENCE_S

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[34][0-8]|9[0-7]|10[0-7])[;m]")


@pytest.fixture
async def stormy(cluster):
    cluster.broker()
    cluster.environment["FTBUS_AGENT_SOCKET"] = str(cluster.socket("n0"))
    async with cluster.connect() as bus:
        await send(bus, *(make(f"n{at}") for at in range(50) for make in (inventory, fault)))
        async with bus.subscribe(durable="pager"):
            await bus.publish("a.b.c", "UNREAD")
            yield cluster


def on_terminal(cluster, *arguments, quit_on=None, **variables):
    terminal, its_end = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    unset = ("NO_COLOR", "COLUMNS", "LINES")
    inherited = {key: value for key, value in cluster.environment.items() if key not in unset}
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    environment = {**inherited, "TERM": "xterm", **variables}
    with subprocess.Popen([*FTBUS, *arguments], env=environment, **ends) as process:
        os.close(its_end)
        shown = b""
        try:
            while select.select([terminal], [], [], PATIENCE_S)[0]:
                shown += os.read(terminal, 65536)
                if quit_on and quit_on in shown:
                    os.write(terminal, b"q")
                    quit_on = None
            process.kill()
        except OSError:
            pass  # it has closed the terminal
    os.close(terminal)
    assert process.returncode == 0, shown
    return shown.decode()


async def test_status_fits_the_terminal_and_its_json_has_everything(stormy):
    shown = on_terminal(stormy, "status")
    assert COLOUR.search(shown)
    assert len(shown.splitlines()) < 24
    assert "pager (operator): 1 event behind" in shown
    report = json.loads(stormy.run("status", "--json").stdout)
    assert (len(report["faults"]), report["nodes"]) == (50, {"degraded": 50})
    assert report["controllers"] == {"reset-controller": None, "scheduler": None}
    told = json.loads(stormy.run("explain", "--event", report["faults"][0]["seq"], "--json").stdout)
    assert told["faults"][0]["node"] == report["faults"][0]["node"]


async def test_no_color_is_obeyed(stormy):
    for command in (["status"], ["explain", "--node", "n1"], ["doctor"], ["top"]):
        shown = on_terminal(stormy, *command, quit_on=b"80E18005", NO_COLOR="1")
        assert ("policy" if command == ["doctor"] else "80E18005") in shown
        assert not COLOUR.search(shown), command


async def test_a_reader_that_has_left_is_no_error(stormy):
    for command in (
        "status",
        "explain --node n1 --json",
        "doctor",
        "node list",
        "--help",
        "--version",
    ):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run(
            [*FTBUS, *command.split()],
            env=stormy.environment, stdout=writer, stderr=subprocess.PIPE, timeout=PATIENCE_S,
        )  # fmt: skip
        os.close(writer)
        assert (done.returncode, done.stderr) == (0, b""), command


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("top", "needs a terminal"),
        ("explain", "give one of"),
        ("explain --node a --job b", "give one of"),
    ],
)
def test_a_wrong_call_gets_one_line(cluster, arguments, cause):
    done = cluster.run(*arguments.split())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


def test_the_version_is_the_packages(cluster):
    assert cluster.run("--version").stdout == f"ftbus {version('ftbus')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("", set(all_commands())), ("node rel", {"release"}), ("explain --j", {"--job", "--json"})],
)
def test_the_shell_completes_commands_and_flags(cluster, typed, offered):
    words = {"COMP_WORDS": f"ftbus {typed}", "COMP_CWORD": str(typed.count(" ") + 1)}
    done = cluster.run(env={"_FTBUS_COMPLETE": "complete_bash", **words})
    assert set(done.stdout.split()) == offered
