"""A notice says that a page has opened or ended. This module also puts notices into words."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ftbus import Event, catalog
from ftbus.cli.text import escape_controls, shorten
from ftbus.hostlist import ranges

_TITLE_CHARS = 150
_DIGEST_LINES = 15


@dataclass(frozen=True)
class Notice:
    """The news of one event: an OPERATOR_NEEDED, or the event that closed one."""

    event: Event
    opened: Event | None  # the OPERATOR_NEEDED; None if it is older than the history that is kept

    @property
    def status(self) -> Literal["firing", "resolved"]:
        return "resolved" if self.event.closes else "firing"

    @property
    def key(self) -> str:
        """The page's name, which its end shares: its node if it has one, and its condition."""
        return "/".join(filter(None, [self.event.node, self.event.condition or self.event.id]))

    @cached_property
    def page(self) -> catalog.bus.Page:
        """The page's payload. One that cannot be read still reaches a person, as it is."""
        if self.opened is None:
            return catalog.bus.Page(reason=self.event.condition or "")
        unreadable = catalog.bus.Page(reason=str(self.opened.payload or self.key))
        return catalog.bus.OPERATOR_NEEDED.read(self.opened) or unreadable

    @property
    def title(self) -> str:
        job = self.event.job and f"job {self.event.job}"
        text = f"{self.event.node or job or 'fleet'}: {self.page.reason}"
        line = shorten(text.partition("\n")[0], _TITLE_CHARS)
        return f"Resolved: {line}" if self.event.closes else line

    @property
    def text(self) -> str:
        """All that a person needs to know. The next step comes first, so that no cut loses it."""
        facts = (f"{name}: {value}" for name, value in self._facts() if value)
        return "\n".join(escape_controls(line) for fact in facts for line in fact.split("\n"))

    def _facts(self) -> Iterator[tuple[str, str | None]]:
        page, event = self.page, self.event
        if event.closes:
            yield "Ended", str(event.payload.get("reason") or event.name)
        else:
            yield "Next", page.remedy
        yield "Node", event.node
        yield "Chips", ranges(page.devices)
        yield from (("Fault", _describe_fault(fault)) for fault in page.faults or ())
        yield "Jobs", ", ".join(page.jobs or filter(None, [event.job]))
        yield "Tried", "; ".join(page.tried or ())
        if not self.title.endswith(page.reason):
            yield "Reason", page.reason
        if self.opened:
            yield "Opened", f"{self.opened.stored:%Y-%m-%d %H:%M:%S} UTC"
            yield "More", shlex.join(["ftbus", "explain", "--event", str(self.opened.seq)])


def _describe_fault(fault: catalog.bus.PagedFault) -> str:
    chip = None if fault.device is None else f"chip {fault.device}"
    where = ", ".join(filter(None, [fault.component, chip, fault.die_id and f"die {fault.die_id}"]))
    return fault.code + f" ({where})" * bool(where) + f": {fault.meaning}" * bool(fault.meaning)


def digest(notices: Sequence[Notice]) -> tuple[str, str]:
    """Return the title and the text of one message that stands for many notices."""
    latest = {notice.key: notice for notice in notices}.values()
    counts: Counter[str] = Counter(notice.status for notice in latest)
    words = {"firing": "opened", "resolved": "ended"}
    title = ", ".join(
        f"{counts[status]} {word}" for status, word in words.items() if counts[status]
    )
    lines = [notice.title for notice in sorted(latest, key=lambda notice: notice.event.closes)]
    if more := len(lines[_DIGEST_LINES:]):
        lines[_DIGEST_LINES:] = [f"and {more} more"]
    return f"ftbus pages: {title}", "\n".join(["Next: ftbus status", *lines])
