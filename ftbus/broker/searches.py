"""Remembers what recent searches of a job's history have found.

Every rank of a job asks for the same few events when it starts, and again after an outage. The
index finds all the job's events, its thousands of bindings too, so each rank would have the broker
read the binding of every other.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from ftbus.broker.blocks import EventsUnreadable
from ftbus.broker.history import EventHistory
from ftbus.events.filters import Filter
from ftbus.wire.events import read

_MOST_FILTERS = 64
_BYTES_PER_FILTER = 256 * 1024  # and at most one page more


@dataclass(slots=True)
class _Searched:
    """A stretch of the log, with the seq and bytes of each event in it that matches a filter."""

    after: int
    through: int
    found: list[tuple[int, bytes]]
    size: int = 0

    def join(self, later: "_Searched") -> "_Searched":
        return _Searched(
            self.after, later.through, self.found + later.found, self.size + later.size
        )


class SearchCache:
    """Keeps one searched stretch for each recent filter. Stored events never change."""

    def __init__(self) -> None:
        self._searched: OrderedDict[Filter, _Searched] = OrderedDict()  # least recently used first

    def page(
        self, history: EventHistory, wanted: Filter, after: int, head: int
    ) -> Iterator[tuple[int, bytes | None]]:
        """Yield what `EventHistory.page` would, but only the events that really match."""
        searched = self._searched.get(wanted)
        if searched is None or not searched.after <= after < searched.through:
            ends = searched.after if searched and after < searched.after else head
            searched = self._keep(wanted, _search(history, wanted, after, ends))
        self._searched.move_to_end(wanted)
        yield from searched.found[bisect.bisect_right(searched.found, after, key=itemgetter(0)) :]
        yield searched.through, None

    def _keep(self, wanted: Filter, new: _Searched) -> _Searched:
        """Join a stretch to the one that is known, or else keep the later of the two."""
        known = self._searched.get(wanted)
        if known and known.size < _BYTES_PER_FILTER:
            if new.through == known.after:
                new = new.join(known)
            elif new.after == known.through:
                new = known.join(new)
        if known is None or new.through >= known.through:
            self._searched[wanted] = new
        if len(self._searched) > _MOST_FILTERS:
            self._searched.popitem(last=False)
        return new


def _search(history: EventHistory, wanted: Filter, after: int, head: int) -> _Searched:
    """Search one page. It ends short of a damaged event, unless that comes first."""
    searched = _Searched(after, after, [])
    try:
        for seq, data in history.page(wanted, after, head):
            searched.through = seq
            if data is not None and wanted.matches(read(data)):
                searched.found.append((seq, data))
                searched.size += len(data)
    except EventsUnreadable:
        if searched.through == after:
            raise
    return searched
