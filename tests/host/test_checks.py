"""Check scripts, as real processes."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from ftbus.workload import processes
from ftbus_agents.host import programs
from ftbus_agents.host.checks import CheckSettings, CheckSource
from ftbus_agents.host.engine import RuleEngine
from ftbus_agents.host.programs import end_program_of, run_program
from ftbus_agents.host.rules import RuleBook
from ftbus_agents.host.source import CannotRead
from tests.support.needs import absent
from tests.support.waiting import until_blocking


def outcome(*command, **settings):
    """Return the impact and description of the check's fault, or why it cannot tell."""
    check = CheckSettings(name="c", command=tuple(map(str, command)), impact="drain", **settings)
    engine = RuleEngine(RuleBook([check.rule]))
    try:
        engine.observe(check.code, CheckSource(None, check).read(), 0)
    except CannotRead as error:
        return "unknown", str(error)
    return next(((f.impact, f.description) for f in engine.faults().values()), ("ok", ""))


@pytest.mark.parametrize(
    ("convention", "expected"),
    [
        ("nagios", ["ok", "note", "drain", "unknown", "unknown", "unknown"]),
        ("npd", ["ok", "drain", "unknown", "unknown", "unknown", "unknown"]),
        ("nhc", ["ok", "drain", "drain", "drain", "unknown", "drain"]),
    ],
)
def test_each_convention_has_its_own_exit_statuses(convention, expected):
    scripts = (f"exit {status}" for status in (0, 1, 2, 3, 127, 142))
    assert [outcome("sh", "-c", each, convention=convention)[0] for each in scripts] == expected


@pytest.mark.plugins
def test_real_plugins_are_found_and_understood(tmp_path):
    if not Path("/usr/lib/nagios/plugins/check_disk").exists():
        absent("the Monitoring Plugins are not installed")
    assert outcome("check_dummy", 1, "warm", warning="avoid") == ("avoid", "WARNING: warm")
    assert (
        outcome("check_dummy", 3, "lost")[0] == outcome("check_disk", "--nonsense")[0] == "unknown"
    )
    assert outcome("check_disk", "-w", "0%", "-c", "0%", "-p", tmp_path) == ("ok", "")
    impact, description = outcome("check_disk", "-w", "100%", "-c", "100%", "-p", tmp_path)
    assert (impact, description.startswith("DISK CRITICAL"), "|" in description) == ("drain", 1, 0)


def test_nhc_is_told_to_leave_the_node_alone(tmp_path):
    (nhc := tmp_path / "nhc").write_text(
        '#!/bin/sh\necho hi; echo "ERROR: $MARK_OFFLINE $*"; exit 1'
    )
    nhc.chmod(0o755)
    assert outcome(nhc, "-a") == (
        "drain",
        "ERROR: 0 -a MARK_OFFLINE=0 OFFLINE_NODE=: ONLINE_NODE=:",
    )


def test_a_program_that_cannot_run_or_is_killed_is_no_fault(tmp_path):
    assert outcome(tmp_path / "none") == (
        "unknown",
        f"cannot run {tmp_path}/none: No such file or directory",
    )
    assert outcome("sh", "-c", "kill -9 $$") == ("unknown", "sh was ended by Killed")


FAMILY = "sleep 600 & echo $!; (setsid sleep 600 & echo $!); echo $$"


def test_the_time_out_ends_even_an_orphan_in_a_session_of_its_own():
    for timeout_s in (0.3, 3, 30):  # a busy host may need longer to start them all
        result = run_program(
            ["sh", "-c", f"trap '' TERM; {FAMILY}; wait"], timeout_s, may_fork=True
        )
        if len(pids := result.stdout.split()) == 3:
            break
    assert (result.status, len(pids)) == (None, 3)
    until_blocking(lambda: not any(processes.look_up(int(pid)) for pid in pids))
    assert (
        outcome("sleep", 600, timeout="50ms")[1] == "sleep did not end within 50 ms, and was killed"
    )


def test_a_site_can_make_a_time_out_a_failure_for_as_long_as_the_check_is_stuck(monkeypatch):
    unkillable = processes.look_up(os.getpid())
    settings = {"timeout": "50ms", "on_timeout": "fail"}
    assert outcome("sleep", 600, **settings) == (
        "drain",
        "sleep did not end within 50 ms, and was killed",
    )
    monkeypatch.setattr(programs, "_stuck", {(shutil.which("sleep"), "600"): [unkillable]})
    assert [outcome("sleep", 600, **each)[0] for each in (settings, {})] == ["drain", "unknown"]


def test_a_stopped_source_has_its_program_ended(tmp_path):
    script = f"({FAMILY}) > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pids; sleep 600"
    thread = threading.Thread(target=outcome, args=("sh", "-c", script))
    thread.start()
    until_blocking((tmp_path / "pids").exists)
    end_program_of(thread)
    thread.join()
    pids = (tmp_path / "pids").read_text().split()
    until_blocking(lambda: not any(processes.look_up(int(pid)) for pid in pids))


def test_a_check_has_ended_although_something_still_holds_its_output():
    result = run_program(["sh", "-c", "sleep 600 & echo $!"], 600)
    processes.send(int(result.stdout), 9)
    assert result.status == 0


def test_output_is_bounded_and_stays_text():
    result = run_program([shutil.which("head"), "-c", "3000000", "/dev/zero"], 60, max_bytes=100)
    assert (result.status, len(result.stdout)) == (0, 100)
    said = outcome("sh", "-c", r"printf '\n\033[2J$(id) \377|x=1\nmore'; exit 2")
    assert said == ("drain", "\\x1b[2J$(id) \ufffd")
