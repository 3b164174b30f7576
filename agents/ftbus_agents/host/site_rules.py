"""Checks the rules of a health file, and fills in what a site may leave out."""

import contextlib
import difflib
import hashlib
import re
import warnings
from collections.abc import Iterator, Sequence

from ftbus import limits
from ftbus.events.catalog.kind import RESERVED_SPACES
from ftbus.events.catalog.node import ClosesBy, Remedy
from ftbus.events.filters import BadFilter, parse_filter
from ftbus_agents.host.engine import LONGEST_CODE
from ftbus_agents.host.patterns import PLACEHOLDER, PatternMatcher
from ftbus_agents.host.places import Place
from ftbus_agents.host.rules import HealthRule, RuleBook, code_and_parents

_LONGEST_PATTERN = 1000
_MOST_FILTERS = 64  # each is a subscription
_CODE = re.compile(r"[\w.:+-]+(/[\w.:+-]+)*")
_PATTERN_ADVICE = "A rule of this site's health file found this. See the kernel log."
_EVENT_ADVICE = (
    "A rule of this site's health file grades this event. If it is a condition, it lasts until"
    " its publisher closes it, or you do with `ftbus publish --close`."
)
# Nothing reports the end of what a site's rule has found, so it stays until its remedy is applied.
_CLOSED_BY: dict[Remedy, ClosesBy] = {Remedy.REPAIR: "person", Remedy.REBOOT: "reboot"}


class BadValue(Exception):
    """Something is wrong with the value at a place in a health file."""

    def __init__(self, place: Place, why: str) -> None:
        super().__init__(why)
        self.place = place


def complete_site_rules(written: Sequence[HealthRule], builtin: RuleBook) -> list[HealthRule]:
    """Return the rules, each with a code and a way to close, or raise BadValue."""
    rules: list[HealthRule] = []
    for index, rule in enumerate(written):
        with _in_rule(index):
            _check_alone(rule)
            rules.append(_completed(rule, rules, builtin))
            if rule.event and len({each.event for each in rules if each.event}) > _MOST_FILTERS:
                raise BadValue(["event"], f"a file has at most {_MOST_FILTERS} different filters")
    _try_patterns(rules)
    book = RuleBook(builtin.builtin, rules)
    raised = {rule.code for rule in rules if rule.pattern or rule.event}
    known = {each for code in (*builtin.codes(), *raised) for each in code_and_parents(code)}
    for index, rule in enumerate(rules):
        with _in_rule(index):
            _check_in_book(rule, book, builtin.knows(rule.code), known)
    return rules


@contextlib.contextmanager
def _in_rule(index: int) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise BadValue(["rule", index, *error.place], str(error)) from None


def _check_alone(rule: HealthRule) -> None:
    given = rule.model_fields_set
    if not given & {"code", "pattern", "event"}:
        raise BadValue([], "it needs a code, a pattern or an event")
    if {"pattern", "event"} <= given:
        raise BadValue(["event"], "a rule has a pattern or an event, not both")
    if "code" in given and not (len(rule.code) <= LONGEST_CODE and _CODE.fullmatch(rule.code)):
        raise BadValue(["code"], f"it must be like disk/io-error, in {LONGEST_CODE} characters")
    if rule.pattern is not None:
        groups = _compiled(rule.pattern).groupindex
        for name in set(PLACEHOLDER.findall(rule.component or "")) - groups.keys():
            raise BadValue(["component"], f"the pattern has no group (?P<{name}>...)")
    elif rule.event is not None:
        _check_filter(rule.event)
    elif rule.component is not None:
        raise BadValue(
            ["component"], "it names what a pattern or an event is about, and there is none"
        )
    elif given == {"code"}:
        raise BadValue([], "it changes nothing; give it an impact, for one")
    if rule.only_adds_wording and (
        given - {"code", "pattern", "event", "component"} or not rule.code
    ):
        raise BadValue(["impact"], "it is missing")
    if rule.quiet and "closes_by" in given and "quiet" not in rule.closes_by:
        raise BadValue(["quiet"], 'it has no effect unless closes_by has "quiet"')
    if rule.pattern and rule.closes_by == ("probe",) and "closes_by" in given and not rule.code:
        raise BadValue(["closes_by"], "no probe ends what a pattern has found")


def _compiled(pattern: str) -> re.Pattern[str]:
    if len(pattern) > _LONGEST_PATTERN:
        raise BadValue(["pattern"], f"it has more than {_LONGEST_PATTERN} characters")
    if not pattern.isprintable():
        raise BadValue(["pattern"], r"it has a control character; \b needs 'single quotes'")
    try:
        with warnings.catch_warnings(action="error"):  # such as for [[:digit:]], which it misreads
            compiled = re.compile(pattern)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise BadValue(["pattern"], f"it is no regular expression of Python's: {error}") from None
    return compiled


def _try_patterns(rules: Sequence[HealthRule]) -> None:
    """Search an empty line, in the child process: even that can take a pattern for ever."""
    numbered = [rule.model_copy(update={"code": str(index)}) for index, rule in enumerate(rules)]
    with contextlib.closing(PatternMatcher(RuleBook([], numbered))) as matcher:
        try:
            [found] = matcher.match([""])
        except OSError as error:
            raise BadValue(["rule"], f"the patterns cannot be tried: {error}") from None
    if found:
        why = "it matches an empty line, and so perhaps every line"
        raise BadValue(["rule", int(found.code), "pattern"], why)
    for rule in matcher.too_slow:
        raise BadValue(["rule", int(rule.code), "pattern"], "it takes too long on any line")


def _check_filter(text: str) -> None:
    try:
        filter = parse_filter(text)
    except BadFilter as error:
        raise BadValue(["event"], str(error)) from None
    if len(text) > limits.FILTER_CHARS // 2:  # the agent adds its node's name
        raise BadValue(["event"], f"it has more than {limits.FILTER_CHARS // 2} characters")
    if not (filter.spaces or "name" in dict(filter.texts)):
        raise BadValue(["event"], "it must have a space or a name, such as space=site.disk.smart")
    for space in filter.spaces & {tuple(each.split(".")) for each in RESERVED_SPACES}:
        raise BadValue(["event"], f"{'.'.join(map(str, space))} is ftbus's own, and not graded")


def _completed(rule: HealthRule, earlier: Sequence[HealthRule], builtin: RuleBook) -> HealthRule:
    if not (rule.pattern or rule.event) or rule.only_adds_wording:
        return rule
    code = rule.code or _code_for(rule, earlier)
    if builtin.knows(code):
        return rule.model_copy(update={"code": code})
    ways: list[ClosesBy] = ["quiet" if rule.quiet else _CLOSED_BY.get(rule.remedy, "quiet")]
    ways += ["probe"] if rule.event else []  # a condition closes with its publisher's
    if "closes_by" in rule.model_fields_set:
        ways = list(rule.closes_by)
    advice = rule.advice or (_PATTERN_ADVICE if rule.pattern else _EVENT_ADVICE)
    return rule.model_copy(update={"code": code, "closes_by": tuple(ways), "advice": advice})


def _code_for(rule: HealthRule, earlier: Sequence[HealthRule]) -> str:
    """Make a code that stays the same when the rule's grade is edited."""
    if rule.event:
        names = sorted(dict(parse_filter(rule.event).texts).get("name", ()))
        space = re.search(r"space\s*=\s*([\w.]*\w)", rule.event)
        code = "event/" + (names[0].upper() if names else space[1] if space else "any")
    else:
        words = re.findall(r"[A-Za-z]{2,}", re.sub(r"\\.|\(\?P<\w+>", " ", rule.pattern or ""))
        code = "pattern/" + ("-".join(words[:5]).lower() or "any")
    code = code[: LONGEST_CODE - 7]
    matches = rule.pattern, rule.event
    if any(each.code == code and (each.pattern, each.event) != matches for each in earlier):
        return f"{code}-{hashlib.sha256(str(matches).encode()).hexdigest()[:6]}"
    return code


def _check_in_book(rule: HealthRule, book: RuleBook, is_builtin: bool, known: set[str]) -> None:
    if not (is_builtin or rule.code in known):
        close = difflib.get_close_matches(rule.code, known, n=1)
        hint = f"did you mean {close[0]}?" if close else "see `ftbus health rules`"
        raise BadValue(["code"], f"no source reports {rule.code}; {hint}")
    if not book.knows(rule.code):
        raise BadValue(["impact"], "it is missing")
    if (rule.pattern or rule.event) and rule.count > 1 and not (rule.window or is_builtin):
        raise BadValue(["count"], 'it needs a window, such as window = "10m"')
