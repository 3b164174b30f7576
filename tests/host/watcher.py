"""Runs real host sources against the built-in rules, without an agent and on a clock of its own."""

import json
import os
import subprocess
import sys
import time

from ftbus.events.catalog.npu import Chip
from ftbus_agents.host.engine import RuleEngine
from ftbus_agents.host.local import LocalHost
from ftbus_agents.host.patterns import PatternMatcher
from ftbus_agents.host.registry import rules_of_all_sources
from ftbus_agents.host.rules import RuleBook
from ftbus_agents.host.scan import replay
from tests.support.needs import ROOT, absent, program

RULES = RuleBook(rules_of_all_sources())
MATCHER = PatternMatcher(RULES)
NO_PAUSE = {"every": "0.000001s"}  # so that a source which backs off by real time is due again


def graded(faults):
    return {f"{fault.code} {fault.component}": fault.impact.value for fault in faults}


def scan(kind, path, form=None):
    source = kind(LocalHost(MATCHER), kind.settings_type())
    return replay(kind.name, source.scan(form or kind.scan_forms[0], path), RULES)


def open_at_end(kind, form, path):
    return {fault.code: fault for fault in scan(kind, path, form).open}


def chip_at(device, address):
    return Chip.model_construct(device=device, pci_address=address)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


class Watcher:
    """Some sources under one root, with their notes and the engine that they report to.

    `table` has their settings. A round takes `round_s`, or else the last source's period.
    """

    def __init__(self, root, *kinds, table=(), host=LocalHost, round_s=None):
        self.host = host(MATCHER, root)
        self.settings = {kind: kind.settings_type(**dict(table)) for kind in kinds}
        self.round_s = round_s
        self.engine = RuleEngine(RULES)
        self.kinds, self.notes, self.sources = kinds, {}, []
        self.ahead_s = 0.0
        self.symptoms, self.changes, self.report = [], [], None
        self.restart()

    def restart(self, rebooted=False):
        self.close()
        if rebooted:
            self.engine.reboot(time.time() + self.ahead_s)
        self.sources = [
            kind(self.host, self.settings[kind], self.notes.get(kind), rebooted)
            for kind in self.kinds
        ]

    def look(self, rounds=1):
        """Read each source in each round, as if its period had passed, and give the faults."""
        for _ in range(rounds):
            for source in self.sources:
                while self._read(source).more:
                    pass
            self.ahead_s += self.round_s or self.sources[-1].every_s
        return graded(self.faults)

    def read(self, rounds=2):
        """Like `look`, but by the code alone, and long enough for a rule that wants it twice."""
        self.look(rounds)
        return {fault.code: fault.impact for fault in self.faults}

    def _read(self, source):
        self.report = report = source.read()
        if report.note is not None:
            self.notes[type(source)] = json.loads(json.dumps(report.note))
        self.symptoms += report.symptoms
        self.changes += self.engine.observe(source.name, report, time.time() + self.ahead_s)
        return report

    @property
    def faults(self):
        return list(self.engine.faults().values())

    def fault(self, code):
        [found] = [fault for fault in self.faults if fault.code == code]
        return found

    def pages(self):
        opened = (change.fault for change in self.changes if not change.closed_because)
        return [fault.code for fault in opened if fault.remedy == "repair"]

    def pardon(self):
        for source in self.sources:
            source.pardon(list(self.engine.faults()))

    def close(self):
        for source in self.sources:
            source.close()


def in_namespaces(scenario, folder):
    """Call `scenario(folder)` in a process with mounts and a network of its own."""
    unshare = [
        program("unshare"),
        "--mount",
        "--net",
        *(["--map-root-user"] if os.getuid() else []),
    ]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        absent("this user may not create namespaces")
    call = (
        "import pathlib\n"
        f"from {scenario.__module__} import {scenario.__name__} as scenario\n"
        f"scenario(pathlib.Path({str(folder)!r}))"
    )
    done = subprocess.run([*unshare, sys.executable, "-c", call], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def expect(found, wanted):
    """An assertion for a scenario, where pytest does not show the values."""
    assert found == wanted, f"{found} != {wanted}"
