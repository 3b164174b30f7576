"""Merges what the ranks of a large job report at about the same time into one event for the node.

An abort, a roll call, a checkpoint and a recovery each make every rank report. Reports that say the
same become one event, which names all their ranks. A batch goes out as soon as every rank of the
attempt on this node has reported, and otherwise after a moment.
"""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ftbus.events.event import Draft, Event
from ftbus.launches import LAUNCHES, LaunchId, launches_of, with_launches
from ftbus.wire.frames import pack

# Well under the second after which a roll call takes a silent rank for hung.
_LINGER_S = 0.1
_MOST_BATCHES = 256
_MOST_MERGED = 16  # an event has room for only so many launches


class PendingReport(NamedTuple):
    """What one process has to say, and what to do once that has been published."""

    sender: Hashable
    draft: Draft
    then: Callable[[Event], None]


class _BatchKey(NamedTuple):
    user: str
    job: str | None
    attempt: str | None
    cause: str | None


@dataclass(slots=True)
class _ReportBatch:
    """The reports of one attempt about one cause. `heard` includes a sender that did not wait."""

    timer: asyncio.TimerHandle
    reports: list[PendingReport] = field(default_factory=list)
    heard: set[Hashable] = field(default_factory=set)


class ReportBatches:
    """Holds reports until their batch is complete, and then has `publish` send them for a user."""

    def __init__(self, publish: Callable[[Draft, str], Event]) -> None:
        self._publish = publish
        self._batches: dict[_BatchKey, _ReportBatch] = {}

    def add(self, report: PendingReport, user: str, local_ranks: int) -> None:
        """Take a report. `local_ranks` is how many ranks of its attempt run on this node."""
        draft = report.draft
        key = _BatchKey(user, draft.job, draft.attempt, draft.cause)
        if key in self._batches and report.sender in self._batches[key].heard:
            self._send(key)  # a rank's reports must stay in order
        if len(self._batches) >= _MOST_BATCHES:
            self.send_all()
        is_first = key not in self._batches
        if is_first:
            timer = asyncio.get_running_loop().call_later(_LINGER_S, self._send, key)
            self._batches[key] = _ReportBatch(timer)
        batch = self._batches[key]
        batch.heard.add(report.sender)
        # A report with no cause is news, such as a crash, and the whole job may be waiting for it.
        is_news = is_first and draft.cause is None
        if not is_news:
            batch.reports.append(report)
        if len(batch.heard) >= local_ranks:
            self._send(key)
        if is_news:
            report.then(self._publish(draft, user))

    def send_all(self) -> None:
        while self._batches:
            self._send(next(iter(self._batches)))

    def _send(self, key: _BatchKey) -> None:
        batch = self._batches.pop(key)
        batch.timer.cancel()
        alike: dict[Hashable, list[PendingReport]] = {}
        for report in batch.reports:
            alike.setdefault(_content(report.draft), []).append(report)
        for reports in alike.values():
            for at in range(0, len(reports), _MOST_MERGED):
                merged = reports[at : at + _MOST_MERGED]
                event = self._publish(_merge([each.draft for each in merged]), key.user)
                for report in merged:
                    report.then(event)


def _content(draft: Draft) -> Hashable:
    """Return all that must agree for two reports to be merged.

    torchrun starts each rank at a moment of its own, which is part of its launch and may differ.
    """
    said = {name: value for name, value in draft.payload.items() if name != LAUNCHES}
    launches = tuple(LaunchId(each.name, each.scope) for each in launches_of(draft))
    return draft.space, draft.name, draft.severity, bool(draft.ranks), pack(said), launches


def _merge(drafts: list[Draft]) -> Draft:
    ranks = sorted({rank for draft in drafts for rank in draft.ranks})
    launches = (launch for draft in drafts for launch in launches_of(draft))
    return replace(drafts[0], ranks=ranks, payload=with_launches(drafts[0].payload, launches))
