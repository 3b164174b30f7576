"""A source under the real rules, read round by round."""

import json

from ftbus_agents.host.engine import RuleEngine
from ftbus_agents.host.local import LocalHost
from ftbus_agents.host.patterns import PatternMatcher
from ftbus_agents.host.rules import RuleBook, read_builtin_rules
from ftbus_agents.host.scan import replay


def rules_of(kind):
    return RuleBook(read_builtin_rules(kind.rules_file))


def scan(kind, form, path):
    """The faults that are open at the file's end, by code."""
    rules = rules_of(kind)
    source = kind(LocalHost(PatternMatcher(rules)), kind.settings_type())
    return {fault.code: fault for fault in replay(kind.name, source.scan(form, path), rules).open}


class Watched:
    """`host` may be a subclass of LocalHost. The root is the test's, so it has no real BMC."""

    def __init__(self, kind, root, table=(), host=LocalHost):
        self.kind, rules = kind, rules_of(kind)
        self.settings = kind.settings_type(**{"every": "0.000001s", **dict(table)})
        self.host = host(PatternMatcher(rules), root)
        self.engine, self.changes, self.now = RuleEngine(rules), [], 1e9
        self.source, self.report = kind(self.host, self.settings), None

    def read(self, rounds=2):
        """The impact of each open fault, by code, after this many rounds of two minutes."""
        for _ in range(rounds):
            self.now += 120
            self.report = self.source.read()
            self.changes += self.engine.observe(self.kind.name, self.report, self.now)
        return {code: fault.impact for (code, _), fault in self.engine.faults().items()}

    def fault(self, code):
        [found] = [fault for fault in self.engine.faults().values() if fault.code == code]
        return found

    def pages(self):
        opened = (change.fault for change in self.changes if not change.closed_because)
        return [fault.code for fault in opened if fault.remedy == "repair"]

    def restart(self, rebooted=False):
        self.source.close()
        note = json.loads(json.dumps(self.report.note))
        self.source = self.kind(self.host, self.settings, note, rebooted)

    def release(self):
        self.source.pardon(list(self.engine.faults()))
