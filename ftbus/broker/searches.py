"""Remembers what recent searches of a job's history have found.

Every rank of a job asks for the same few events when it starts, and again after an outage. The
index finds all the job's events, its thousands of bindings too, so each rank would have the broker
read the binding of every other.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from ftbus.broker.blocks import EventsUnreadable
from ftbus.broker.history import EventHistory
from ftbus.events.filters import Filter
from ftbus.wire.events import read

_MOST_FILTERS = 64
_MOST_STRETCHES = 256  # of one filter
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
    """Keeps the searched stretches of each recent filter. Stored events never change.

    A filter may have several, since ranks begin at different times and a search reads one page.
    """

    def __init__(self) -> None:
        # The least recently used filter comes first. Its stretches are in the order of the log.
        self._searched: OrderedDict[Filter, list[_Searched]] = OrderedDict()

    def page(
        self, history: EventHistory, wanted: Filter, after: int, head: int
    ) -> Iterator[tuple[int, bytes | None]]:
        """Yield what `EventHistory.page` would, but only the events that really match."""
        stretches = self._stretches_of(wanted)
        at = bisect.bisect_right(stretches, after, key=attrgetter("through"))
        if at < len(stretches) and stretches[at].after <= after:
            searched = stretches[at]
        else:
            ends = stretches[at].after if at < len(stretches) else head
            searched = _insert(stretches, at, _search(history, wanted, after, ends))
        yield from searched.found[bisect.bisect_right(searched.found, after, key=itemgetter(0)) :]
        yield searched.through, None

    def _stretches_of(self, wanted: Filter) -> list[_Searched]:
        stretches = self._searched.setdefault(wanted, [])
        self._searched.move_to_end(wanted)
        if len(self._searched) > _MOST_FILTERS:
            self._searched.popitem(last=False)
        return stretches


def _insert(stretches: list[_Searched], at: int, new: _Searched) -> _Searched:
    """Put a new stretch in its place, and return it joined to those that it touches.

    The oldest stretches make room, since every reader is on its way to the newest.
    """
    if not _is_full(stretches):
        if at < len(stretches) and stretches[at].after == new.through:
            new = new.join(stretches.pop(at))
        if at and stretches[at - 1].through == new.after:
            at -= 1
            new = stretches.pop(at).join(new)
    stretches.insert(at, new)
    while len(stretches) > 1 and _is_full(stretches):
        del stretches[0]
    return new


def _is_full(stretches: list[_Searched]) -> bool:
    size = sum(each.size for each in stretches)
    return size >= _BYTES_PER_FILTER or len(stretches) > _MOST_STRETCHES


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
