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
def test_systemd_accepts_the_unit_and_finds_it_confined(unit, tmp_path):
    analyze("verify", "--recursive-errors=no", installed(unit, tmp_path))
    analyze("security", "--offline=true", f"--threshold={60 if unit == AGENT else 20}", unit)


def test_the_drop_in_opens_homes_to_jobs_and_neither_closes_the_devices(tmp_path):
    unit = installed(AGENT, tmp_path)
    before = analyze("security", "--offline=true", unit)
    unit.write_text(unit.read_text() + (FOLDER / "run-jobs.conf").read_text())
    analyze("verify", "--recursive-errors=no", unit)
    after = analyze("security", "--offline=true", unit)
    assert ["full access to home" in each for each in (before, after)] == [False, True]
    assert all("Service has no device ACL" in each for each in (before, after))


def test_every_daemon_has_a_unit_whose_command_the_cli_accepts(tmp_path):
    (settings := tmp_path / "ftbus.toml").touch()
    daemons = set()
    for unit in UNITS:
        [line] = re.findall(r"^ExecStart=/opt/ftbus/bin/ftbus (.*)", unit.read_text(), re.MULTILINE)
        arguments = shlex.split(line.replace("/etc/ftbus/ftbus.toml", str(settings)))
        assert not parsed(arguments).get("act")
        daemons.add(arguments[0])
    assert daemons == {name for name, command in all_commands().items() if command.daemon}
