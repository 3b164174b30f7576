"""Gets stored events to the subscriptions and watches that want them."""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial

from ftbus import limits
from ftbus.broker import records
from ftbus.broker.blocks import EventsUnreadable
from ftbus.broker.machine import Appended
from ftbus.broker.replica import Outcome, Replica
from ftbus.broker.searches import SearchCache
from ftbus.broker.session import ClientSession
from ftbus.broker.state import Cursor
from ftbus.broker.streams import FilterIndex, ServerSubscription, ServerWatch
from ftbus.errors import InvalidInput, Rejected, StoreFull
from ftbus.events.filters import Filter, parse_filter
from ftbus.wire.events import read
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import Ack, Credit, Gap, OpenSubscription, OpenWatch, Subscribed, reply

log = logging.getLogger(__name__)

_REPLAYS_PER_TURN = 4
_EVERYTHING = Filter()
_NEW_LOG = "the bus's store was restored or wiped: events since then may be lost"
_AnyStream = ServerSubscription | ServerWatch
# Every agent of a fleet, and every rank of a job, asks for some filter that the others have too.
_shared_filter = lru_cache(maxsize=256)(parse_filter)


class Delivery:
    """Owns the streams of all sessions: it opens them, feeds them, and saves their cursors.

    A subscription is on standby while it waits for a durable cursor, then replaying until it has
    caught up with the log, and then live. Dicts whose values are None serve as ordered sets.
    """

    def __init__(self, replica: Replica) -> None:
        # The cursors that clients of other brokers have asked for, while a client here holds them.
        self.claimed_elsewhere: set[tuple[str, str]] = set()
        self._replica = replica
        self._streams: dict[ClientSession, dict[int, _AnyStream]] = defaultdict(dict)
        self._subscriptions: FilterIndex[ServerSubscription] = FilterIndex()
        self._watches: FilterIndex[ServerWatch] = FilterIndex()
        # Behind the log, and with credit. A plain dict is slow to find its first key in a queue.
        self._replaying: OrderedDict[ServerSubscription, None] = OrderedDict()
        self._standbys: dict[ServerSubscription, None] = {}
        self._unflushed: dict[_AnyStream, None] = {}
        self._searches = SearchCache()

    @property
    def has_replays(self) -> bool:
        return bool(self._replaying)

    def subscribe(self, session: ClientSession, request: OpenSubscription) -> None:
        wanted, header = self._check_opening(session, request), self._replica.state.header
        stream = ServerSubscription(session, request.id, wanted, limits.CREDIT_BYTES)
        if request.credit is not None:
            stream.credit = min(request.credit, limits.CREDIT_BYTES)
        stream.log_changed = request.log not in (None, header.log)
        stream.start = self._start_of(request, stream.log_changed)
        if request.durable is not None:
            stream.durable = checked_name(request.durable, "a durable subscriber's name")
        self._streams[session][stream.id] = stream
        self._subscriptions.add(stream)
        if stream.durable:
            # Only a reader that resumes, and so names a log, may be further on than its cursor.
            stream.position = 0 if request.log is None else stream.start
            stream.acked = 0 if stream.log_changed else min(request.acked or 0, header.head)
            self._standbys[stream] = None
            self._claim_cursor(stream)
        else:
            stream.from_oldest = bool(request.first) and {request.after, request.since} == {None}
            self._begin(stream, stream.start)

    def watch(self, session: ClientSession, request: OpenWatch) -> None:
        wanted = self._check_opening(session, request)
        watch = ServerWatch(session, request.id, wanted, limits.CREDIT_BYTES)
        self._streams[session][watch.id] = watch
        self._watches.add(watch)
        watch.begin(self._replica.state.conditions.matching(wanted))
        self._unflushed[watch] = None

    def _check_opening(self, session: ClientSession, asked: OpenSubscription | OpenWatch) -> Filter:
        """Check that the session may open this stream, and return its filter."""
        if asked.id in self._streams[session]:
            raise InvalidInput(f"the id {asked.id} is in use")
        if len(self._streams[session]) >= (most := limits.STREAMS_PER_CLIENT):
            raise InvalidInput(f"a client has at most {most} subscriptions and watches")
        return _shared_filter(asked.filter or "")

    def _start_of(self, request: OpenSubscription, log_changed: bool) -> int:
        """Return the seq after which the subscription asks to start."""
        header = self._replica.state.header
        if (after := request.after) is not None:
            if not log_changed:
                return after
            # Its reader drops what it holds of the old log, so what it has not dealt with is due.
            return min(after, header.began_after, after if request.acked is None else request.acked)
        if request.since is not None:
            return self._replica.store.history.last_before(request.since, header)
        return header.trimmed if request.first else header.head

    def _begin(self, stream: ServerSubscription, after: int) -> None:
        header = self._replica.state.header
        stream.session.send(Subscribed(stream.id, header.log, header.head, after))
        if stream.log_changed:
            stream.session.send(Gap(stream.id, after, _NEW_LOG))
        stream.position = stream.last_sent = after
        self._replaying[stream] = None
        if after >= header.head:  # it goes live at once; any other waits for `replay_some`
            self._replay(stream)

    def _claim_cursor(self, stream: ServerSubscription) -> None:
        stream.claim, broker = "asked", self._replica.broker
        start, source = min(stream.start, self._replica.state.header.head), stream.filter.source
        claim = records.ClaimCursor(*stream.cursor_key, source, start, broker, stream.holder)
        self._replica.propose(claim, partial(self._on_claim_outcome, stream))

    def _on_claim_outcome(self, stream: ServerSubscription, outcome: Outcome) -> None:
        if stream not in self._standbys:  # it was closed meanwhile
            return
        stream.claim = "waiting"
        if isinstance(outcome, Cursor):
            del self._standbys[stream]
            stream.claim, stream.acked = "held", max(stream.acked, outcome.seq)
            stream.log_changed |= outcome.log_changed
            self._begin(stream, max(stream.position, outcome.seq))
        elif isinstance(outcome, Rejected) and not isinstance(outcome, StoreFull):
            stream.session.send(reply(stream.id, outcome))
            self.close(stream.session, stream.id)
        else:
            header = self._replica.state.header
            stream.session.send(Subscribed(stream.id, header.log, header.head, None))

    def promote_standbys(self) -> None:
        """Let each standby whose cursor has become free claim it."""
        for stream in self._standbys:
            cursor = self._replica.state.cursors.get(stream.cursor_key)
            if stream.claim == "waiting" and (cursor is None or cursor.holder is None):
                self._claim_cursor(stream)

    def sessions_to_probe(self) -> list[ClientSession]:
        """Return the connections that use a durable cursor for which some copy is waiting."""
        for key in list(self.claimed_elsewhere):
            cursor = self._replica.state.cursors.get(key)
            if cursor is None or cursor.broker != self._replica.broker:
                self.claimed_elsewhere.remove(key)
        contested = self.claimed_elsewhere | {each.cursor_key for each in self._standbys}
        return [
            session
            for session, streams in (self._streams.items() if contested else ())
            if session.channel is None
            if any(getattr(each, "cursor_key", None) in contested for each in streams.values())
        ]

    def credit(self, session: ClientSession, credit: Credit) -> None:
        if stream := self._streams[session].get(credit.id):
            stream.credit = min(stream.credit + credit.size, limits.CREDIT_BYTES)
            if isinstance(stream, ServerWatch):
                self._unflushed[stream] = None
            elif not stream.live and stream not in self._standbys:
                self._replaying[stream] = None

    def ack(self, session: ClientSession, ack: Ack) -> None:
        if isinstance(stream := self._streams[session].get(ack.id), ServerSubscription):
            stream.acked = max(stream.acked, min(ack.seq, stream.reported))
            self._save_cursor(stream)

    def _save_cursor(self, stream: ServerSubscription) -> None:
        state = self._replica.state
        if stream.claim == "held" and (cursor := state.cursors.get(stream.cursor_key)):
            # With all that it was sent acknowledged, it has also passed what its filter left out.
            is_settled = stream.acked >= stream.last_sent
            seq = stream.reached(state.header.head) if is_settled else stream.acked
            if seq > cursor.seq:
                # A move that a full disk refuses is not tried again: the next one covers it.
                self._replica.propose(records.MoveCursor(*stream.cursor_key, seq), lambda _: None)

    def report_progress(self, session: ClientSession) -> None:
        """Keep idle subscribers' positions fresh, so that resuming never rereads old history."""
        for stream in self._streams[session].values():
            if isinstance(stream, ServerSubscription) and stream.live:
                self._unflushed[stream] = None
                self._save_cursor(stream)

    def close(self, session: ClientSession, stream_id: int) -> None:
        """End a stream if it is open, and save and release its cursor if it has one."""
        stream = self._streams[session].pop(stream_id, None)
        if isinstance(stream, ServerWatch):
            self._watches.remove(stream)
            self._unflushed.pop(stream, None)
        elif stream:
            self._save_cursor(stream)
            self._subscriptions.remove(stream)
            for group in (self._replaying, self._standbys, self._unflushed):
                group.pop(stream, None)
            if stream.claim != "waiting":
                key, broker = stream.cursor_key, self._replica.broker
                self._replica.propose(records.ReleaseCursor(*key, broker, stream.holder))

    def close_all(self, session: ClientSession) -> None:
        for stream_id in list(self._streams[session]):
            self.close(session, stream_id)
        del self._streams[session]

    def deliver(self, appended: Iterable[Appended]) -> None:
        """Offer newly committed events to the live subscriptions, and to the watches."""
        if not (self._subscriptions or self._watches):
            return
        unflushed = self._unflushed
        for stored, replaced in appended:
            event, data = stored.event, stored.data
            for stream in self._subscriptions.matching(event):
                if stream.live and (
                    event.owner is None or stream.session.principal.may_read(event)
                ):
                    if stream.credit <= 0:
                        stream.live, stream.position = False, max(stream.position, event.seq - 1)
                    elif event.seq > stream.position:
                        stream.push(event.seq, data)
                    unflushed[stream] = None
            if event.condition is not None and self._watches:
                watches = dict.fromkeys(self._watches.matching(event))
                if replaced is not None:
                    watches.update(dict.fromkeys(self._watches.matching(replaced.event)))
                for watch in watches:
                    watch.change(stored, replaced)
                    unflushed[watch] = None

    def flush(self) -> None:
        for stream in self._unflushed:
            stream.flush(self._replica.state.header.head)
        self._unflushed.clear()

    def replay_some(self) -> None:
        """Read one page for each of a few subscriptions in turn, so that replays delay nobody."""
        for _ in range(min(len(self._replaying), _REPLAYS_PER_TURN)):
            self._replay(next(iter(self._replaying)))

    def _replay(self, stream: ServerSubscription) -> None:
        del self._replaying[stream]
        header = self._replica.state.header
        if stream.from_oldest:
            stream.position, stream.from_oldest = header.trimmed, False
        if stream.position < header.trimmed:
            self._report_gap(stream, header.trimmed, "retention removed")
        if stream.position < header.head and stream.credit > 0:
            try:
                self._read_page(stream, header.head)
            except EventsUnreadable as error:
                log.error("the store is damaged: %s", error)
                stream.position = error.first - 1
                self._report_gap(stream, error.last, "damage to the store took")
        if stream.position >= header.head:
            stream.live = True
        elif stream.credit > 0:
            self._replaying[stream] = None
        self._unflushed[stream] = None

    def _read_page(self, stream: ServerSubscription, head: int) -> None:
        takes_all = stream.filter == _EVERYTHING and stream.session.principal.reads_everything
        history = self._replica.store.history
        is_of_job = any(key == "job" for key, _ in stream.filter.texts)
        page = partial(self._searches.page, history) if is_of_job else history.page
        for seq, data in page(stream.filter, stream.position, head):
            if data is not None and (takes_all or stream.shows(read(data))):
                stream.push(seq, data)
            stream.position = seq
            if stream.credit <= 0:
                break

    def _report_gap(self, stream: ServerSubscription, last: int, cause: str) -> None:
        """Tell the reader that the events up to `last` are lost, and move it past them."""
        stream.flush(self._replica.state.header.head)
        reason = f"{cause} events {stream.position + 1} to {last} before they were read"
        stream.session.send(Gap(stream.id, last, reason))
        stream.position = stream.last_sent = stream.reported = last
