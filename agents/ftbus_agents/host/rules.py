"""Defines a rule, which says when symptoms are a fault, how bad it is, and how it closes.

A source's built-in rules are a TOML file of `[[rule]]` tables, just as a site writes them:

    [[rule]]
    code = "disk/io-error"
    pattern = 'I/O error, dev (?P<disk>\\w+)'   # only for the kernel log
    component = "disk/{disk}"
    impact = "drain"
    remedy = "repair"
    count = 3
    window = "10m"
    closes_by = ["quiet", "reboot"]
    quiet = "1h"
    advice = "Check the disk with smartctl, and replace it if it is failing."

Several rules may have one code, and the worst whose count is reached grades the fault. So a first
error can be a note, and the fiftieth a drain. A rule with a pattern and no impact only adds one
more wording of its code. A code is graded in one file only, and any source may report it.
"""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from ftbus.events.catalog.node import ClosesBy, Impact, Remedy
from ftbus_agents.host.values import Count, Duration, Sentence, SettingsTable

USUAL_QUIET_S = 3600.0


def _not_a_reset(value: object) -> object:
    """Only a chip's own code is evidence enough for a reset."""
    if value not in (Remedy.NONE, Remedy.REBOOT, Remedy.REPAIR):
        raise ValueError(f"it must be 'none', 'reboot' or 'repair', not {repr(value)[:60]}")
    return value


NodeRemedy = Annotated[Remedy, BeforeValidator(_not_a_reset)]


class HealthRule(SettingsTable):
    """One `[[rule]]` table."""

    code: str = ""  # it also grades longer codes that have no rule: bmc/alarm grades bmc/alarm/2C
    pattern: str | None = None  # a regular expression, searched for in a kernel message
    event: str | None = None  # a filter for a site's own events
    component: str | None = None  # of what the pattern matches; {name} is its group of that name
    shared: Sentence | None = None  # names something outside the node that is the likely cause
    impact: Impact | None = None
    remedy: NodeRemedy = Remedy.NONE
    # It takes this many occurrences within `window`. A state occurs when it begins, and it also
    # reaches the count with this many readings in a row.
    count: Count = 1
    window: Duration | None = None
    lasts: Duration | None = None  # it must also have lasted this long without ending
    # Any of these closes the fault, and a person always can. "probe" is a report that it has ended.
    closes_by: Annotated[
        tuple[ClosesBy, ...],
        Field(min_length=1),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = ("probe",)
    quiet: Duration | None = None  # with "quiet": for how long it must not be seen
    advice: Sentence = ""

    @property
    def grade(self) -> Impact:
        return self.impact or Impact.NOTE

    @property
    def quiet_s(self) -> float | None:
        """The time without a symptom that closes the fault, or None if no time does."""
        return (self.quiet or USUAL_QUIET_S) if "quiet" in self.closes_by else None

    @property
    def only_adds_wording(self) -> bool:
        return self.impact is None and (self.pattern is not None or self.event is not None)


# A source may report a code that nobody has graded. That is recorded, and costs no job.
_UNGRADED = HealthRule(impact=Impact.NOTE, closes_by=("probe", "quiet"))
_NOT_INHERITED = {"code", "pattern", "event", "component"}
_THRESHOLDS = {"count", "window", "lasts"}


class RuleBook:
    """The rules in force: the built-in ones, and the site's, which take precedence."""

    def __init__(
        self,
        builtin: Iterable[HealthRule],
        site: Iterable[HealthRule] = (),
        at_most: Impact | None = None,
        limited_by: str = "the health file's at_most",
    ) -> None:
        self.at_most = at_most  # no fault is graded worse than this
        self._limited_by = limited_by  # for the advice of the rules that it lowers
        self.builtin, self.site = tuple(builtin), tuple(site)
        self._builtin, self._site = _by_code(self.builtin), _by_code(self.site)
        self.grading = lru_cache(maxsize=1024)(self._grading)

    def codes(self) -> list[str]:
        """Return every code that has a rule of its own."""
        return sorted(self._builtin.keys() | self._site.keys())

    def knows(self, code: str) -> bool:
        return bool(_nearest(self._builtin, code) or _nearest(self._site, code))

    def is_builtin(self, code: str) -> bool:
        return bool(_nearest(self._builtin, code))

    def is_regraded(self, code: str) -> bool:
        """Whether a rule of the site applies to this code."""
        return bool(_nearest(self._site, code))

    def _grading(
        self, code: str, own: Impact | None = None, at_most: Impact | None = None
    ) -> tuple[HealthRule, ...]:
        """Return the rules that grade a code, worst first. The arguments are a symptom's fields.

        Of two with one impact, the later in its file counts as worse.
        """
        rules = _nearest(self._builtin, code) or [_UNGRADED]
        if own is not None:
            rules = [_regraded(rule, {"impact": own}) for rule in rules]
        if site := _nearest(self._site, code):
            rules = _overlaid(rules, site)
        if at_most is not None:
            rules = [_capped(rule, at_most) for rule in rules]
        if self.at_most is not None:
            why = f"Only {self._limited_by} keeps this from being {{}}. {{}}"
            rules = [_capped(r, self.at_most, advice=why.format(r.grade, r.advice)) for r in rules]
        return tuple(sorted(rules, key=lambda rule: rule.grade))[::-1]


def _overlaid(builtin: list[HealthRule], site: list[HealthRule]) -> list[HealthRule]:
    """Return the rules of one code, as the site's have changed them.

    A site's rule inherits what it leaves out. One with a threshold takes the place of the worst
    built-in rules, and the milder ones stay. One without keeps all thresholds: an impact that is
    milder than the worst is then a ceiling, and any other applies from the first threshold on.
    """
    worst = max(rule.grade for rule in builtin)
    rules: list[HealthRule] = []
    for rule in site:
        changes = rule.model_dump(exclude_unset=True, exclude=_NOT_INHERITED)
        least = worst
        if rule.impact is not None and not changes.keys() & _THRESHOLDS:
            least = rule.impact if rule.impact < worst else Impact.NOTE
        rules += (_regraded(old, changes) for old in builtin if old.grade >= least)
    mildest = min(worst, *(rule.grade for rule in rules))
    return [
        rule for rule in builtin if rule.grade < mildest and not _is_covered(rule, rules)
    ] + rules


def _is_covered(rule: HealthRule, others: list[HealthRule]) -> bool:
    threshold = rule.model_dump(include=_THRESHOLDS)
    return any(other.model_dump(include=_THRESHOLDS) == threshold for other in others)


def _capped(rule: HealthRule, at_most: Impact, **more: object) -> HealthRule:
    if rule.grade <= at_most:
        return rule
    return rule.model_copy(update={"impact": at_most, "remedy": Remedy.NONE, **more})


def _regraded(rule: HealthRule, changes: Mapping[str, object]) -> HealthRule:
    implied: dict[str, object] = {}
    if changes.get("impact") is Impact.NOTE and rule.impact is not Impact.NOTE:
        implied["remedy"] = Remedy.NONE  # what has been made a mere note must not page or reboot
    if "quiet" in changes and "quiet" not in rule.closes_by:
        implied["closes_by"] = (*rule.closes_by, "quiet")
    return rule.model_copy(update=implied | dict(changes))


def _by_code(rules: Iterable[HealthRule]) -> dict[str, list[HealthRule]]:
    found: dict[str, list[HealthRule]] = {}
    for rule in rules:
        if not rule.only_adds_wording:
            found.setdefault(rule.code, []).append(rule)
    return found


def _nearest(rules: Mapping[str, list[HealthRule]], code: str) -> list[HealthRule]:
    return next((rules[each] for each in code_and_parents(code) if each in rules), [])


def code_and_parents(code: str) -> Iterator[str]:
    """Yield a/b/c, then a/b, then a."""
    while code:
        yield code
        code = code.rpartition("/")[0]


@cache
def read_builtin_rules(path: Path) -> tuple[HealthRule, ...]:
    return tuple(map(HealthRule.model_validate, tomllib.loads(path.read_text("utf-8"))["rule"]))
