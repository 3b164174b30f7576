"""Turns a site's own events about a node into symptoms, by the rules that have an `event`."""

import json
from collections.abc import Iterable

from ftbus.events.catalog.kind import RESERVED_SPACES
from ftbus.events.event import Event, Role
from ftbus.events.filters import Filter, parse_filter, quote
from ftbus_agents.host.patterns import fill_in
from ftbus_agents.host.rules import HealthRule
from ftbus_agents.host.source import Symptom, SymptomKind

EVENTS = "events"  # the name of this source

_KEY_HOLDERS = frozenset({Role.PUBLISHER, Role.AGENT, Role.CONTROLLER, Role.OPERATOR})
_WORDS_FOR_PEOPLE = ("description", "summary", "message", "reason")  # fields of a payload


def may_grade(event: Event) -> bool:
    """Whether its publisher may take a node out of service: root there, or the holder of a key.

    ftbus's own events are left out, since a rule that graded a hold would feed itself.
    """
    trusted = event.role in _KEY_HOLDERS or (event.role, event.user) == (Role.LOCAL, "root")
    return trusted and event.space.lower() not in RESERVED_SPACES


class EventRules:
    """The site's event rules, with their filters parsed."""

    def __init__(self, rules: Iterable[HealthRule], node: str) -> None:
        self._node = node
        self._rules: dict[Filter, HealthRule] = {}
        for rule in rules:
            if rule.event:
                self._rules.setdefault(parse_filter(rule.event), rule)

    def subscriptions(self) -> dict[str, HealthRule]:
        """Return for each rule a filter by which the broker sends only this node's events."""
        found = {}
        for filter, rule in self._rules.items():
            if (nodes := dict(filter.texts).get("node")) is None:
                found[f"node={quote(self._node)},{filter.source}"] = rule
            elif self._node.lower() in nodes:
                found[filter.source] = rule
        return found

    def rule_for(self, event: Event) -> HealthRule | None:
        """Return the first rule that matches, if the event is about this node and is trusted."""
        if event.node != self._node or not may_grade(event):
            return None
        return next((rule for filter, rule in self._rules.items() if filter.matches(event)), None)


def symptom_of(event: Event, rule: HealthRule, time: float) -> Symptom:
    """Return an open condition as a state, and a one-off event as an occurrence."""
    fields = {"space": event.space, "name": event.name, "condition": event.condition or ""}
    component = fill_in(rule.component or "", event.payload | fields)
    component = component or event.condition or event.space
    texts = (event.payload.get(name) for name in _WORDS_FOR_PEOPLE)
    said = next((text for text in texts if text and isinstance(text, str)), None)
    if said is None and event.payload:
        said = json.dumps(event.payload, ensure_ascii=False)
    description = f"{event.space} {event.name} from {event.user or event.role}"
    description += f": {said}" if said else ""
    if event.condition is None:
        return Symptom(rule.code, component, SymptomKind.OCCURRED, description, time=time)
    return Symptom(rule.code, component, SymptomKind.HOLDS, description, count=0, time=time)
