"""Gets stored events to the subscriptions and watches that want them."""

import logging
from collections.abc import Iterable
from functools import partial

from ftbus import limits
from ftbus.broker import records
from ftbus.broker.blocks import Unreadable
from ftbus.broker.ledger import Ledger, Outcome
from ftbus.broker.machine import Appended
from ftbus.broker.session import Session
from ftbus.broker.streams import FilterIndex, Stream, Subscription, Watch
from ftbus.errors import InvalidInput, Rejected, StoreFull
from ftbus.events.filters import Filter, parse_filter
from ftbus.wire.events import read
from ftbus.wire.frames import Message, checked_name, error_message, optional, required

log = logging.getLogger(__name__)

_REPLAYS_PER_TURN = 4
_EVERYTHING = Filter()
_NEW_LOG = "the bus's store was restored or wiped: events since then may be lost"


class Delivery:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._subscriptions: FilterIndex[Subscription] = FilterIndex()
        self._watches: FilterIndex[Watch] = FilterIndex()
        self._replaying: dict[Subscription, None] = {}
        self._standbys: dict[Subscription, None] = {}
        self._touched: dict[Subscription | Watch, None] = {}

    @property
    def has_replays(self) -> bool:
        return bool(self._replaying)

    def subscribe(self, session: Session, message: Message) -> None:
        stream_id, wanted = _new_stream(session, message)
        credit = optional(message, "credit", int)
        stream = Subscription(
            session, stream_id, wanted, limits.CREDIT_BYTES if credit is None else credit
        )
        header = self._ledger.state.header
        log_changed = optional(message, "log", str) not in (None, header.log)
        stream.start = self._start_of(message, log_changed)
        resumes = "log" in message
        if (durable := optional(message, "durable", str)) is not None:
            stream.durable = checked_name(durable, "a durable subscriber's name")
            stream.position = stream.start if resumes else 0
            stream.acked = (
                0 if log_changed else min(optional(message, "acked", int) or 0, header.head)
            )
        session.streams[stream_id] = stream
        self._subscriptions.add(stream)
        if stream.durable is not None:
            self._standbys[stream] = None
            stream.log_changed = log_changed
            self._claim(stream)
        else:
            stream.from_oldest = bool(message.get("first")) and not message.keys() & {
                "after",
                "since",
            }
            self._begin(stream, stream.start, log_changed)

    def _start_of(self, message: Message, log_changed: bool) -> int:
        header = self._ledger.state.header
        if (after := optional(message, "after", int)) is not None:
            if not log_changed:
                return after
            # Its reader drops what it holds of the old log, so what it has not dealt with is due.
            acked = optional(message, "acked", int)
            return min(after, header.began_after, after if acked is None else acked)
        if (since := optional(message, "since", float)) is not None:
            return self._ledger.store.history.last_before(since, header)
        return header.trimmed if optional(message, "first", bool) else header.head

    def _begin(self, stream: Subscription, after: int, log_changed: bool) -> None:
        self._confirm(stream, after)
        if log_changed:
            stream.session.send({"t": "gap", "id": stream.id, "seq": after, "reason": _NEW_LOG})
        stream.position = stream.last_sent = after
        self._replaying[stream] = None
        if after >= self._ledger.state.header.head:  # else it waits for its turn
            self._replay(stream)

    def _confirm(self, stream: Subscription, after: int | None) -> None:
        header = self._ledger.state.header
        stream.session.send(
            {
                "t": "subscribed",
                "id": stream.id,
                "log": header.log,
                "head": header.head,
                "seq": after,
            }
        )

    def _claim(self, stream: Subscription) -> None:
        assert stream.durable is not None
        stream.claim = "asked"
        claim = records.ClaimCursor(
            stream.session.principal.scope,
            stream.durable,
            stream.filter.source,
            min(stream.start, self._ledger.state.header.head),
            self._ledger.broker,
            _holder(stream),
        )
        self._ledger.propose(claim, partial(self._claimed, stream))

    def _claimed(self, stream: Subscription, outcome: Outcome) -> None:
        if stream not in self._standbys:
            return
        stream.claim = "waiting"
        if isinstance(outcome, StoreFull) or not outcome:
            self._confirm(stream, None)
        elif isinstance(outcome, Rejected):
            stream.session.send(error_message("error", outcome, id=stream.id))
            self.close(stream)
        else:
            del self._standbys[stream]
            stream.claim = "held"
            stream.acked = max(stream.acked, outcome["seq"])
            log_changed = stream.log_changed or outcome["log_changed"]
            self._begin(stream, max(stream.position, outcome["seq"]), log_changed)

    def promote_standbys(self) -> None:
        cursors = self._ledger.state.cursors
        for stream in self._standbys:
            cursor = cursors.get((stream.session.principal.scope, stream.durable or ""))
            if stream.claim == "waiting" and (cursor is None or cursor.holder is None):
                self._claim(stream)

    def contested(self) -> set[tuple[str, str | None]]:
        """The durable subscribers of which a copy stands by."""
        return {(each.session.principal.scope, each.durable) for each in self._standbys}

    def watch(self, session: Session, message: Message) -> None:
        stream_id, wanted = _new_stream(session, message)
        watch = session.streams[stream_id] = Watch(session, stream_id, wanted)
        self._watches.add(watch)
        for stored in self._ledger.state.conditions.matching(wanted):
            watch.change(stored, None)
        self._touched[watch] = None

    def credit(self, session: Session, message: Message) -> None:
        stream = session.streams.get(required(message, "id", int))
        if stream is None:
            return
        stream.add_credit(required(message, "bytes", int))
        if isinstance(stream, Watch):
            self._touched[stream] = None
        elif isinstance(stream, Subscription) and not stream.live and stream not in self._standbys:
            self._replaying[stream] = None

    def ack(self, session: Session, message: Message) -> None:
        stream = session.streams.get(required(message, "id", int))
        if isinstance(stream, Subscription):
            stream.acked = max(stream.acked, min(required(message, "seq", int), stream.told))
            self._save_cursor(stream)

    def _save_cursor(self, stream: Subscription) -> None:
        if stream.durable is None or stream.claim != "held":
            return
        state = self._ledger.state
        # With all that it was sent acknowledged, it has also passed what its filter left out.
        settled = stream.acked >= stream.last_sent
        seq = stream.reached(state.header.head) if settled else stream.acked
        scope = stream.session.principal.scope
        cursor = state.cursors.get((scope, stream.durable))
        if cursor is not None and seq > cursor.seq:
            # A move that a full disk refuses is not kept: the next one covers it.
            self._ledger.propose(records.MoveCursor(scope, stream.durable, seq), lambda _: None)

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
                scope, broker = stream.session.principal.scope, self._ledger.broker
                self._ledger.propose(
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
        head = self._ledger.state.header.head
        for stream in self._touched:
            stream.flush(head)
        self._touched.clear()

    def replay_some(self) -> None:
        """A bounded amount of catching up, the subscriptions in turn."""
        for _ in range(min(len(self._replaying), _REPLAYS_PER_TURN)):
            self._replay(next(iter(self._replaying)))

    def _replay(self, stream: Subscription) -> None:
        del self._replaying[stream]
        header = self._ledger.state.header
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
        history, head = self._ledger.store.history, self._ledger.state.header.head
        takes_all = stream.filter == _EVERYTHING and stream.session.principal.reads_everything
        for seq, data in history.page(stream.filter, stream.position, head):
            if data is not None and (takes_all or stream.shows(read(data))):
                stream.push(seq, data)
            stream.position = seq
            if stream.credit <= 0:
                break

    def _skip(self, stream: Subscription, last: int, why: str) -> None:
        stream.flush(self._ledger.state.header.head)
        reason = f"{why} events {stream.position + 1} to {last} before they were read"
        stream.session.send({"t": "gap", "id": stream.id, "seq": last, "reason": reason})
        stream.position = stream.last_sent = stream.told = last


def _new_stream(session: Session, message: Message) -> tuple[int, Filter]:
    stream_id = required(message, "id", int)
    if stream_id in session.streams:
        raise InvalidInput(f"the id {stream_id} is in use")
    if len(session.streams) >= limits.STREAMS_PER_CLIENT:
        raise InvalidInput(
            f"a client has at most {limits.STREAMS_PER_CLIENT} subscriptions and watches"
        )
    return stream_id, parse_filter(optional(message, "filter", str) or "")


def _holder(stream: Subscription) -> str:
    return f"{stream.session.instance}/{stream.id}"
