"""Turns Alertmanager's notifications into conditions that a health rule can grade. No I/O.

An alert is one condition, keyed by its fingerprint. All that is remembered of it is on the bus, so
a restart loses nothing, and several copies of the server agree.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Annotated, Literal

import msgspec

from ftbus import Draft, Event, Severity, catalog, limits
from ftbus.events.event import NAME_PATTERN, draft_of

SPACE = "site.alerts.prometheus"

_OWN_PREFIX = "ftbus"  # of the names in deploy/prometheus/alerts.yaml, and of the notifier's pages
_NODE_LABELS = ("node", "nodename", "hostname", "instance")
_SEVERITIES = {
    "fatal": Severity.FATAL, "critical": Severity.ERROR, "error": Severity.ERROR,
    "info": Severity.INFO, "none": Severity.INFO,
}  # fmt: skip
# These keep an event under the bus's limit, whatever its characters.
_MOST_LABELS, _LABEL_CHARS, _TEXT_CHARS = 40, 200, 1000
# A repeat is stored only if this share of the expiry has passed since the last that was.
REFRESH_SHARE = 0.1


class Alert(msgspec.Struct):
    """One alert of a notification. Its own status counts, and not its group's."""

    status: Literal["firing", "resolved"]
    labels: dict[str, str]
    fingerprint: Annotated[str, msgspec.Meta(pattern=r"\A[0-9A-Za-z_-]{1,64}\Z")]
    annotations: dict[str, str] = {}

    @property
    def name(self) -> str:
        """The alert's name as an event's, which cannot be taken for a built-in event's."""
        word = re.sub(r"\W", "_", self.labels.get("alertname", ""), flags=re.ASCII) or "ALERT"
        return f"{'ALERT_' * (word.upper() in catalog.KINDS)}{word}"[: limits.WORD_CHARS]

    @property
    def condition(self) -> str:
        """The fingerprint alone is the identity. The name is there for whoever reads the fault."""
        return f"{self.name}/{self.fingerprint}"

    @property
    def is_own(self) -> bool:
        """Whether ftbus caused it, so that grading it would let a fault feed itself."""
        return self.name.lower().startswith(_OWN_PREFIX)


class AlertGroup(msgspec.Struct, rename="camel"):
    """The body of one webhook call."""

    alerts: list[Alert]
    version: Literal["4"] = "4"
    status: Literal["firing", "resolved"] = "firing"
    group_key: str = ""
    truncated_alerts: int = 0  # how many more the group has, which `max_alerts` has cut off

    @property
    def id(self) -> str:
        return hashlib.sha256(self.group_key.encode()).hexdigest()[:16]


class NodeNames:
    """Finds the node that an alert is about, among the names of the fleet."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._by_lower = {name.lower(): name for name in names}
        self._by_short: dict[str, str | None] = {}  # None: several nodes have that short name
        for name in names:
            short = name.lower().partition(".")[0]
            self._by_short[short] = None if short in self._by_short else name

    def of(self, alert: Alert) -> str | None:
        """Only the first label that is there counts: `instance` may be just the exporter's host."""
        label = next(filter(None, map(alert.labels.get, _NODE_LABELS)), "")
        if label in self._names:
            return label
        host = re.sub(r":\d+$", "", label)
        short, _, domain = host.lower().partition(".")
        if short.isdigit():  # an address, whose first part is no name
            by_short = None
        else:
            by_short = self._by_lower.get(short) if domain else self._by_short.get(short)
        is_name = len(host) <= limits.NAME_CHARS and re.fullmatch(NAME_PATTERN, host)
        return self._by_lower.get(host.lower()) or by_short or (host if is_name else None)


def changes(
    group: AlertGroup, open: Iterable[Event], nodes: NodeNames, now: float, expiry_s: float
) -> Iterator[Draft]:
    """Yield what brings the open conditions into line with one notification."""
    by_condition: dict[str | None, list[Event]] = {}
    for event in open:
        by_condition.setdefault(event.condition, []).append(event)

    def is_due(event: Event) -> bool:
        return now - event.stored.timestamp() >= REFRESH_SHARE * expiry_s

    for alert in {each.condition: each for each in group.alerts if not each.is_own}.values():
        standing = by_condition.pop(alert.condition, [])
        if alert.status == "resolved":
            yield from (_closing(each, "ALERT_RESOLVED", "it is resolved") for each in standing)
            continue
        draft = _opening(alert, nodes.of(alert), group.id)
        for each in standing:
            if each.node != draft.node:  # its node has joined the fleet since
                yield _closing(each, "ALERT_MOVED", f"it is about {draft.node}")
        if not any(each.node == draft.node and not is_due(each) for each in standing):
            yield draft
    if group.truncated_alerts > 0:
        unlisted = (each for events in by_condition.values() for each in events)
        for each in (each for each in unlisted if each.payload.get("alert_group") == group.id):
            if group.status == "resolved":
                yield _closing(each, "ALERT_RESOLVED", "its whole group is resolved")
            elif is_due(each):  # it may be among those that were cut off, so it must not expire
                yield replace(draft_of(each), time=None)


def expiries(open: Iterable[Event], now: float, expiry_s: float) -> Iterator[Draft]:
    """Yield the end of each alert that Alertmanager has stopped repeating."""
    for event in open:
        is_ours = "alert_group" in event.payload
        if is_ours and now - event.stored.timestamp() >= (1 + REFRESH_SHARE) * expiry_s:
            closing = _closing(event, "ALERT_EXPIRED", "Alertmanager has not repeated it")
            yield replace(closing, expect=event)


def _opening(alert: Alert, node: str | None, group: str) -> Draft:
    labels = islice(alert.labels.items(), _MOST_LABELS)
    payload = {key[: limits.WORD_CHARS]: value[:_LABEL_CHARS] for key, value in labels}
    for key in ("summary", "description", "message"):
        if text := alert.annotations.get(key):
            payload[key] = text[:_TEXT_CHARS]
    payload.setdefault("summary", alert.labels.get("alertname", "")[:_LABEL_CHARS])
    payload |= {"fingerprint": alert.fingerprint, "alert_group": group}
    severity = _SEVERITIES.get(alert.labels.get("severity", "").lower(), Severity.WARNING)
    return Draft(SPACE, alert.name, severity, node, condition=alert.condition, payload=payload)


def _closing(opened: Event, name: str, reason: str) -> Draft:
    payload: Mapping[str, str] = {"reason": reason}
    return Draft(
        SPACE, name, node=opened.node, condition=opened.condition, closes=True, cause=opened.id,
        payload=payload,
    )  # fmt: skip
