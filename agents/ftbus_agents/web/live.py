"""What all requests share: the console's feed, its summary, and the reads from the log."""

import asyncio
import itertools

import ftbus
from ftbus.events.kinds import kind_of
from ftbus.incidents.grouping import CHATTER, ROUTINE
from ftbus_agents.console.explain.report import IncidentReport, Subject
from ftbus_agents.console.explain.search import fetch_report
from ftbus_agents.console.report.fetch import fetch_history
from ftbus_agents.console.report.figures import FleetReport, make_report
from ftbus_agents.console.report.period import read_period
from ftbus_agents.console.summary import FleetSummary, summarize_fleet
from ftbus_agents.console.top.feed import Feed
from ftbus_agents.web.history import HistoryRead, SharedReads

KEPT_EVENTS = 5_000
_REREAD_S = 10.0  # an open incident's length and cost grow with no event
_REPORT_S = 60.0  # so do a report's, but it costs the broker more


class LiveFleet:
    """The fleet as the bus last gave it. Whatever is derived from it is derived once for all."""

    def __init__(self, bus: ftbus.Bus) -> None:
        self.bus = bus
        self.feed = Feed(bus, KEPT_EVENTS)
        self.is_closing = False  # the server is stopping, so streams must end
        self._summary: tuple[int, FleetSummary] | None = None  # with the feed's version
        self._incidents: SharedReads[IncidentReport | None] = SharedReads(self._position)
        self._reports: SharedReads[FleetReport] = SharedReads(self._position)

    def _position(self) -> int:
        return self.feed.events_read

    @property
    def is_loaded(self) -> bool:
        return self.feed.broker is not None

    @property
    def is_current(self) -> bool:
        return self.feed.stale_since() is None and self.is_loaded

    async def until_loaded(self) -> None:
        while not self.is_loaded:
            await asyncio.sleep(0.05)

    def check_current(self) -> None:
        """Refuse to pass the last known state off as the present one."""
        if not self.is_current:
            raise ftbus.Unreachable(f"the bus at {self.bus.url} is away, or is still being read")

    def summary(self) -> FleetSummary:
        feed = self.feed
        assert feed.broker is not None
        if self._summary is None or self._summary[0] != feed.version:
            self._summary = feed.version, summarize_fleet(feed.fleet, feed.broker, self.bus.now())
        return self._summary[1]

    def events_after(self, position: int) -> list[ftbus.Event]:
        """Return the events since the feed had read this many, as far as they are still kept."""
        newest_first = reversed(self.feed.events)
        return list(itertools.islice(newest_first, self.feed.events_read - position))[::-1]

    async def incident(
        self, subject: Subject, patience_s: float | None
    ) -> HistoryRead[IncidentReport | None] | None:
        """Return what `ftbus explain` says. It is read again when an event may have changed it."""

        def is_stale(last: HistoryRead[IncidentReport | None]) -> bool:
            if not self.is_current:
                return False
            if last.age_s > _REREAD_S or isinstance(last.result, ftbus.Unreachable):
                return True
            entries = last.result.timeline if isinstance(last.result, IncidentReport) else []
            nodes, jobs = {each.node for each in entries}, {each.job for each in entries} - {None}
            return any(
                subject.concerns(each)
                or (kind_of(each) and (each.node in nodes or each.job in jobs))
                for each in self.events_after(last.position)
            )

        return await self._incidents.read(
            subject, lambda: fetch_report(self.bus, subject), is_stale, patience_s
        )

    async def report(
        self, asked: dict[str, str], patience_s: float | None
    ) -> HistoryRead[FleetReport] | None:
        """Return what `ftbus report` says. It is read again after any step of an incident."""

        async def fetch() -> FleetReport:
            since, until, month = map(asked.get, ("since", "until", "month"))
            period = read_period(since, until, month, self.bus.now())
            history = await fetch_history(self.bus, period)
            return await asyncio.to_thread(make_report, history, period)  # a year takes a while

        def is_stale(last: HistoryRead[FleetReport]) -> bool:
            if not self.is_current:
                return False
            if last.age_s > _REPORT_S or isinstance(last.result, ftbus.Unreachable):
                return True
            kinds = map(kind_of, self.events_after(last.position))
            return any(each and each not in ROUTINE and each not in CHATTER for each in kinds)

        return await self._reports.read(tuple(asked.items()), fetch, is_stale, patience_s)
