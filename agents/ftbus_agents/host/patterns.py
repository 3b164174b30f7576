"""Searches lines of the kernel log for the rules' patterns.

Python's regular expressions can take years on one line, and hold the interpreter's lock meanwhile.
The built-in ones are tested not to. A site's are searched for by a child process, `searcher.py`,
which gives up on one that is slow. Without such patterns there is no child.
"""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ftbus_agents.host.rules import HealthRule, RuleBook
from ftbus_agents.host.source import PatternMatch

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_LONGEST_LINE = 1024  # as in the kernel
_LINES_AT_ONCE = 256
_LINES_BETWEEN_PAUSES = 16
_SEARCHER_DEAD_S = 30.0


def fill_in(template: str, values: Mapping[str, object]) -> str:
    """Replace each {name} by its value. Unlike `str.format`, it knows no other syntax."""
    return PLACEHOLDER.sub(lambda found: str(values.get(found[1], "")), template)


class PatternMatcher:
    """Holds the compiled patterns of one rule book, and the child that searches for the site's."""

    def __init__(self, rules: RuleBook) -> None:
        self._builtin = [(re.compile(rule.pattern), rule) for rule in rules.builtin if rule.pattern]
        self._site = [rule for rule in rules.site if rule.pattern]
        self._child: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._closed = False
        self.too_slow: tuple[HealthRule, ...] = ()  # the site's rules that are no longer tried

    def match(self, lines: Sequence[str]) -> list[PatternMatch | None]:
        found: list[PatternMatch | None] = []
        for start in range(0, len(lines), _LINES_AT_ONCE):
            batch = [line[:_LONGEST_LINE] for line in lines[start : start + _LINES_AT_ONCE]]
            of_site = self._match_site(batch) if self._site else {}
            for number, line in enumerate(batch):
                found.append(of_site.get(number) or self._match_builtin(line))
                if number % _LINES_BETWEEN_PAUSES == _LINES_BETWEEN_PAUSES - 1:
                    time.sleep(0)  # or the event loop would wait 5 ms for each of its turns
        return found

    def _match_builtin(self, line: str) -> PatternMatch | None:
        for pattern, rule in self._builtin:
            if found := pattern.search(line):
                return _match_of(rule, found.groupdict(), builtin=True)
        return None

    def _match_site(self, lines: list[str]) -> dict[int, PatternMatch]:
        with self._lock:
            rules = [rule for rule in self._site if rule not in self.too_slow]
            answer = self._ask([[rule.pattern for rule in rules], lines]) if rules else None
            found, slow = json.loads(answer or "[[], []]")
            self.too_slow += tuple(rules[index] for index in slow)
            if self._closed:
                self._end_child()
        return {line: _match_of(rules[at], groups, builtin=False) for line, at, groups in found}

    def _ask(self, question: object) -> str:
        if self._child is None or self._child.poll() is not None:
            self._end_child()
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("searcher.py"))]
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
                start_new_session=True,
            )  # fmt: skip
        child = self._child
        assert child.stdin and child.stdout
        watchdog = threading.Timer(_SEARCHER_DEAD_S, child.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            print(json.dumps(question), file=child.stdin, flush=True)
            answer: str = child.stdout.readline()
        finally:
            watchdog.cancel()
        if not answer.endswith("\n"):
            # Not CannotRead: the source must be built anew, so that it reads these lines again.
            raise ChildProcessError("the process that searches for the site's patterns has died")
        return answer

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.communicate()

    def close(self) -> None:
        """End the child. If it is in use, its user ends it, so that this waits for no search."""
        self._closed = True
        if self._lock.acquire(blocking=False):
            self._end_child()
            self._lock.release()


def _match_of(rule: HealthRule, groups: Mapping[str, str | None], builtin: bool) -> PatternMatch:
    present = {name: text for name, text in groups.items() if text is not None}
    component = fill_in(rule.component, present) if rule.component else ""
    return PatternMatch(rule.code, present, component or "kernel", builtin)
