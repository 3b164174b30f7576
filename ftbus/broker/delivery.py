"""Gets stored events to the subscriptions and watches that want them."""

import logging
from collections.abc import Iterable
from functools import partial

from ftbus import limits
from ftbus.broker import records
from ftbus.broker.blocks import Unreadable
from ftbus.broker.machine import Appended
from ftbus.broker.replica import Outcome, Replica
from ftbus.broker.session import Session
from ftbus.broker.state import Cursor
from ftbus.broker.streams import FilterIndex, Stream, Subscription, Watch
from ftbus.errors import InvalidInput, Rejected, StoreFull
from ftbus.events.filters import Filter, parse_filter
from ftbus.wire import messages
from ftbus.wire.events import read
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import OpenSubscription, OpenWatch

log = logging.getLogger(__name__)

_REPLAYS_PER_TURN = 4
_EVERYTHING = Filter()
_NEW_LOG = "the bus's store was restored or wiped: events since then may be lost"


class Delivery:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._subscriptions: FilterIndex[Subscription] = FilterIndex()
        self._watches: FilterIndex[Watch] = FilterIndex()
        self._replaying: dict[Subscription, None] = {}
        self._standbys: dict[Subscription, None] = {}
        self._touched: dict[Subscription | Watch, None] = {}

    @property
    def has_replays(self) -> bool:
        return bool(self._replaying)

    def subscribe(self, session: Session, request: OpenSubscription) -> None:
        credit = limits.CREDIT_BYTES if request.credit is None else request.credit
        stream = Subscription(session, request.id, _filter_of(session, request), credit)
        header = self._replica.state.header
        stream.log_changed = request.log not in (None, header.log)
        stream.start = self._start_of(request, stream.log_changed)
        if request.durable is not None:
            stream.durable = checked_name(request.durable, "a durable subscriber's name")
            stream.position = 0 if request.log is None else stream.start
            stream.acked = 0 if stream.log_changed else min(request.acked or 0, header.head)
        session.streams[stream.id] = stream
        self._subscriptions.add(stream)
        if stream.durable is not None:
            self._standbys[stream] = None
            self._claim(stream)
        else:
            has_start = request.after is not None or request.since is not None
            stream.from_oldest = bool(request.first) and not has_start
            self._begin(stream, stream.start, stream.log_changed)

    def _start_of(self, request: OpenSubscription, log_changed: bool) -> int:
        header = self._replica.state.header
        if (after := request.after) is not None:
            if not log_changed:
                return after
            # Its reader drops what it holds of the old log, so what it has not dealt with is due.
            return min(after, header.began_after, after if request.acked is None else request.acked)
        if request.since is not None:
            return self._replica.store.history.last_before(request.since, header)
        return header.trimmed if request.first else header.head

    def _begin(self, stream: Subscription, after: int, log_changed: bool) -> None:
        self._confirm(stream, after)
        if log_changed:
            stream.session.send(messages.Gap(stream.id, after, _NEW_LOG))
        stream.position = stream.last_sent = after
        self._replaying[stream] = None
        if after >= self._replica.state.header.head:  # else it waits for its turn
            self._replay(stream)

    def _confirm(self, stream: Subscription, after: int | None) -> None:
        header = self._replica.state.header
        stream.session.send(messages.Subscribed(stream.id, header.log, header.head, after))

    def _claim(self, stream: Subscription) -> None:
        assert stream.durable is not None
        stream.claim = "asked"
        claim = records.ClaimCursor(
            stream.session.principal.scope,
            stream.durable,
            stream.filter.source,
            min(stream.start, self._replica.state.header.head),
            self._replica.broker,
            _holder(stream),
        )
        self._replica.propose(claim, partial(self._claimed, stream))

    def _claimed(self, stream: Subscription, outcome: Outcome) -> None:
        if stream not in self._standbys:
            return
        stream.claim = "waiting"
        if isinstance(outcome, Cursor):
            del self._standbys[stream]
            stream.claim = "held"
            stream.acked = max(stream.acked, outcome.seq)
            log_changed = stream.log_changed or outcome.log_changed
            self._begin(stream, max(stream.position, outcome.seq), log_changed)
        elif isinstance(outcome, Rejected) and not isinstance(outcome, StoreFull):
            stream.session.send(messages.ErrorReply.of(outcome, stream.id))
            self.close(stream)
        else:
            self._confirm(stream, None)

    def promote_standbys(self) -> None:
        cursors = self._replica.state.cursors
        for stream in self._standbys:
            cursor = cursors.get((stream.session.principal.scope, stream.durable or ""))
            if stream.claim == "waiting" and (cursor is None or cursor.holder is None):
                self._claim(stream)

    def contested(self) -> set[tuple[str, str | None]]:
        """The durable subscribers of which a copy stands by."""
        return {(each.session.principal.scope, each.durable) for each in self._standbys}

    def watch(self, session: Session, request: OpenWatch) -> None:
        wanted = _filter_of(session, request)
        watch = session.streams[request.id] = Watch(session, request.id, wanted)
        self._watches.add(watch)
        for stored in self._replica.state.conditions.matching(wanted):
            watch.change(stored, None)
        self._touched[watch] = None

    def credit(self, session: Session, message: messages.Credit) -> None:
        stream = session.streams.get(message.id)
        if stream is None:
            return
        stream.add_credit(message.size)
        if isinstance(stream, Watch):
            self._touched[stream] = None
        elif isinstance(stream, Subscription) and not stream.live and stream not in self._standbys:
            self._replaying[stream] = None

    def ack(self, session: Session, message: messages.Ack) -> None:
        stream = session.streams.get(message.id)
        if isinstance(stream, Subscription):
            stream.acked = max(stream.acked, min(message.seq, stream.told))
            self._save_cursor(stream)

    def _save_cursor(self, stream: Subscription) -> None:
        if stream.durable is None or stream.claim != "held":
            return
        state = self._replica.state
        # With all that it was sent acknowledged, it has also passed what its filter left out.
        settled = stream.acked >= stream.last_sent
        seq = stream.reached(state.header.head) if settled else stream.acked
        scope = stream.session.principal.scope
        cursor = state.cursors.get((scope, stream.durable))
        if cursor is not None and seq > cursor.seq:
            # A move that a full disk refuses is not kept: the next one covers it.
            self._replica.propose(records.MoveCursor(scope, stream.durable, seq), lambda _: None)

    def report_progress(self, session: Session) -> None:
        """Keep idle subscribers' positions fresh, so that resuming never rereads old history."""
        for stream in session.streams.values():
            if isinstance(stream, Subscription) and stream.live:
                self._touched[stream] = None
                self._save_cursor(stream)

    def close(self, stream: Stream) -> None:
        del stream.session.streams[stream.id]
        if isinstance(stream, Watch):
            self._watches.remove(stream)
            self._touched.pop(stream, None)
        elif isinstance(stream, Subscription):
            self._save_cursor(stream)
            self._subscriptions.remove(stream)
            for group in (self._replaying, self._standbys, self._touched):
                group.pop(stream, None)
            if stream.durable is not None and stream.claim != "waiting":
                scope, broker = stream.session.principal.scope, self._replica.broker
                self._replica.propose(
                    records.ReleaseCursor(scope, stream.durable, broker, _holder(stream))
                )

    def deliver(self, appended: Iterable[Appended]) -> None:
        if not (self._subscriptions or self._watches):
            return
        touched = self._touched
        for stored, replaced in appended:
            event, data = stored.event, stored.data
            for stream in self._subscriptions.matching(event):
                if stream.live and (
                    event.owner is None or stream.session.principal.may_read(event)
                ):
                    if stream.credit > 0:
                        if event.seq > stream.position:
                            stream.push(event.seq, data)
                    else:
                        stream.live, stream.position = False, max(stream.position, event.seq - 1)
                    touched[stream] = None
            if event.condition is not None and self._watches:
                watches = dict.fromkeys(self._watches.matching(event))
                if replaced is not None:
                    watches.update(dict.fromkeys(self._watches.matching(replaced.event)))
                for watch in watches:
                    watch.change(stored, replaced)
                    touched[watch] = None

    def flush(self) -> None:
        head = self._replica.state.header.head
        for stream in self._touched:
            stream.flush(head)
        self._touched.clear()

    def replay_some(self) -> None:
        """A bounded amount of catching up, the subscriptions in turn."""
        for _ in range(min(len(self._replaying), _REPLAYS_PER_TURN)):
            self._replay(next(iter(self._replaying)))

    def _replay(self, stream: Subscription) -> None:
        del self._replaying[stream]
        header = self._replica.state.header
        if stream.from_oldest:
            stream.position, stream.from_oldest = header.trimmed, False
        if stream.position < header.trimmed:
            self._skip(stream, header.trimmed, "retention removed")
        if stream.position < header.head and stream.credit > 0:
            try:
                self._read_page(stream)
            except Unreadable as error:
                log.error("the store is damaged: %s", error)
                stream.position = error.first - 1
                self._skip(stream, error.last, "damage to the store took")
        if stream.position >= header.head:
            stream.live = True
        elif stream.credit > 0:
            self._replaying[stream] = None
        self._touched[stream] = None

    def _read_page(self, stream: Subscription) -> None:
        history, head = self._replica.store.history, self._replica.state.header.head
        takes_all = stream.filter == _EVERYTHING and stream.session.principal.reads_everything
        for seq, data in history.page(stream.filter, stream.position, head):
            if data is not None and (takes_all or stream.shows(read(data))):
                stream.push(seq, data)
            stream.position = seq
            if stream.credit <= 0:
                break

    def _skip(self, stream: Subscription, last: int, why: str) -> None:
        stream.flush(self._replica.state.header.head)
        reason = f"{why} events {stream.position + 1} to {last} before they were read"
        stream.session.send(messages.Gap(stream.id, last, reason))
        stream.position = stream.last_sent = stream.told = last


def _filter_of(session: Session, request: OpenSubscription | OpenWatch) -> Filter:
    """Check that the session may open this stream, and return its filter."""
    if request.id in session.streams:
        raise InvalidInput(f"the id {request.id} is in use")
    if len(session.streams) >= limits.STREAMS_PER_CLIENT:
        raise InvalidInput(
            f"a client has at most {limits.STREAMS_PER_CLIENT} subscriptions and watches"
        )
    return parse_filter(request.filter or "")


def _holder(stream: Subscription) -> str:
    return f"{stream.session.instance}/{stream.id}"
