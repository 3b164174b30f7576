import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ftbus.cli.commands import all_commands
from tests.deploy.probes import parsed
from tests.support.needs import ROOT, program

FOLDER = ROOT / "deploy/systemd"
UNITS = sorted(FOLDER.glob("*.service"))
AGENT = FOLDER / "ftbus-agent.service"
# The settings of systemd.exec(5) that make a mount namespace, or take away root or capabilities.
LIKE_A_CONTAINER = re.compile(
    r"Protect\w+|Private\w+|\w+Paths|Mount\w+|Root\w+|Extension\w+|TemporaryFileSystem|ProcSubset"
    r"|LogNamespace|NetworkNamespacePath|DynamicUser|User|CapabilityBoundingSet"
)
every_unit = pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.stem)


def analyze(*arguments):
    done = subprocess.run([program("systemd-analyze"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(unit, folder):
    here = str(Path(sys.executable).with_name("ftbus"))
    (folder / unit.name).write_text(unit.read_text().replace("/opt/ftbus/bin/ftbus", here))
    return folder / unit.name


@every_unit
def test_systemd_accepts_the_unit(unit, tmp_path):
    analyze("verify", "--recursive-errors=no", installed(unit, tmp_path))


@pytest.mark.parametrize("unit", sorted({*UNITS} - {AGENT}), ids=lambda unit: unit.stem)
def test_every_daemon_but_the_agent_is_confined(unit):
    analyze("security", "--offline=true", "--threshold=20", unit)


@pytest.mark.parametrize("drop_in", [None, "run-jobs.conf"])
def test_the_driver_takes_the_agent_for_a_process_of_the_host(drop_in, tmp_path):
    unit = installed(AGENT, tmp_path)
    unit.write_text(unit.read_text() + ((FOLDER / drop_in).read_text() if drop_in else ""))
    analyze("verify", "--recursive-errors=no", unit)
    settings = re.findall(r"^(\w+)=", unit.read_text(), re.MULTILINE)
    assert not [each for each in settings if LIKE_A_CONTAINER.fullmatch(each)]
    report = analyze("security", "--offline=true", unit)
    for finding in ("full access to the OS file", "full access to home", "has no device ACL"):
        assert finding in report


def test_every_daemon_has_a_unit_whose_command_the_cli_accepts(tmp_path):
    (settings := tmp_path / "ftbus.toml").touch()
    daemons = set()
    for unit in UNITS:
        [line] = re.findall(r"^ExecStart=/opt/ftbus/bin/ftbus (.*)", unit.read_text(), re.MULTILINE)
        arguments = shlex.split(line.replace("/etc/ftbus/ftbus.toml", str(settings)))
        assert not parsed(arguments).get("act")
        daemons.add(arguments[0])
    assert daemons == {name for name, command in all_commands().items() if command.daemon}
