"""Serves the local subscriptions that have the same filter from one subscription of the agent's.

So the broker delivers a job's event once for each node, however many ranks run there.

A program asks for this with `shared`. Its subscription first goes to the broker like any other,
which replays what it has missed. Once it has caught up, the agent cancels it there, and passes it
the events of the *upstream* subscription instead. The program cannot tell the difference. If it
falls far behind, as when it is stopped, the agent hands it back to the broker.

The upstream subscription gets no more credit than its readers have given. Ranks give little, so a
node whose ranks are ending is not sent the last reports of all the other nodes.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ftbus import limits
from ftbus.access import Principal
from ftbus.client.connection import Connection
from ftbus.errors import InvalidInput
from ftbus.events.event import Role
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus.wire.messages import CancelStream, Credit, Envelope, EventBatch, OpenSubscription
from ftbus_agents.node.localclient import LocalClient

# The broker limits the agent's own streams too. Beyond these, a subscription is simply not shared.
_MOST_UPSTREAMS = 128
_MOST_UPSTREAMS_PER_USER = 32


@dataclass(eq=False, slots=True)
class _LocalReader:
    """A local program's subscription, and how far it has got."""

    client: LocalClient
    id: int
    filter: str
    credit: int
    subscribed: messages.Subscribed | None = None  # the broker's answer to its opening
    position: int = 0  # it has been sent all that matches up to here
    upstream: "_Upstream | None" = None  # None while the broker serves it


@dataclass(eq=False, slots=True)
class _Upstream:
    """The agent's own subscription to a filter, and the readers that it serves."""

    id: int
    filter: str
    user: str  # who first needed it
    credit: int  # what the broker has left
    last_event: int  # a reader that has got this far misses nothing by joining
    readers: list[_LocalReader] = field(default_factory=list)


class SharedSubscriptions:
    """Owns the upstream subscriptions, and follows each local one that may join them.

    The relay shows it every message that goes up or down a local program's channel.
    """

    def __init__(self, connection: Connection, node: str) -> None:
        # Each is called with an encoded event and its readers, before they are sent it.
        self.on_event: list[Callable[[bytes, list[LocalClient]], None]] = []
        self._connection, self._node = connection, node
        self._readers: dict[LocalClient, dict[int, _LocalReader]] = {}
        self._upstreams: dict[str, _Upstream] = {}  # by filter

    def take_request(self, client: LocalClient, message: Envelope) -> bool:
        """Look at a message on its way to the broker, and return whether it should stop here."""
        readers = self._readers.get(client, {})
        with contextlib.suppress(InvalidInput):  # the broker says what is wrong with it
            if message.kind is OpenSubscription and message.fields.get("shared") is True:
                self._add(client, message.read(OpenSubscription))
            elif message.kind is Credit and readers:
                credit = message.read(Credit)
                if reader := readers.get(credit.id):
                    reader.credit = min(reader.credit + credit.size, limits.CREDIT_BYTES)
                    if reader.upstream:
                        self._pass_on_credit(reader.upstream)
                    return reader.upstream is not None
            elif message.kind is CancelStream and readers:
                cancel = message.read(CancelStream)
                if reader := readers.pop(cancel.stream, None):
                    return self._leave_upstream(reader) and cancel.id is None
        return False

    def _add(self, client: LocalClient, opening: OpenSubscription) -> None:
        readers = self._readers.setdefault(client, {})
        has_room = opening.id not in readers and len(readers) < limits.STREAMS_PER_CLIENT
        if has_room and opening.durable is None:
            credit = limits.CREDIT_BYTES if opening.credit is None else opening.credit
            credit = min(credit, limits.CREDIT_BYTES)
            readers[opening.id] = _LocalReader(client, opening.id, opening.filter or "", credit)

    def take_delivery(self, client: LocalClient, message: Envelope) -> bool:
        """Look at a message on its way from the broker, and return whether it should stop here."""
        reader = self._readers.get(client, {}).get(message.id)
        if reader is None:
            return False
        if reader.upstream:
            return True  # it was sent before the broker had read the cancellation
        if message.kind is messages.Subscribed:
            reader.subscribed = message.read(messages.Subscribed)
        elif message.kind is messages.ErrorReply:
            del self._readers[client][reader.id]
        elif reader.subscribed is None:
            return True  # likewise, and the reader has been handed back since
        elif message.kind is EventBatch:
            batch = message.read(EventBatch)
            reader.position = batch.seq
            reader.credit -= sum(map(len, batch.events))
            if reader.position >= reader.subscribed.head and reader.credit > 0:
                self._join_upstream(reader, reader.subscribed.log)
        return False

    def _join_upstream(self, reader: _LocalReader, log: str) -> None:
        upstream = self._upstreams.get(reader.filter) or self._open_upstream(reader, log)
        if upstream and upstream.last_event <= reader.position:
            self._send_for(reader, CancelStream(reader.id))
            reader.upstream = upstream
            upstream.readers.append(reader)
            self._pass_on_credit(upstream)

    def _open_upstream(self, first: _LocalReader, log: str) -> _Upstream | None:
        user = first.client.user
        theirs = sum(each.user == user for each in self._upstreams.values())
        if theirs >= _MOST_UPSTREAMS_PER_USER or len(self._upstreams) >= _MOST_UPSTREAMS:
            return None
        stream_id = next(self._connection.ids)
        upstream = _Upstream(stream_id, first.filter, user, first.credit, first.position)
        self._upstreams[first.filter] = upstream
        self._connection.by_id[stream_id] = partial(self._on_upstream_message, upstream)
        self._connection.send(_resuming(first, stream_id, log))
        return upstream

    def _on_upstream_message(self, upstream: _Upstream, message: object) -> None:
        if isinstance(message, EventBatch):
            self._fan_out(upstream, message)
        elif isinstance(message, messages.Gap | messages.ErrorReply):
            for reader in list(upstream.readers):  # the broker then tells each one itself
                self._hand_back(reader)

    def _fan_out(self, upstream: _Upstream, batch: EventBatch) -> None:
        due: dict[_LocalReader, list[bytes]] = {reader: [] for reader in upstream.readers}
        for data in batch.events:
            event = wire.read(data)
            upstream.last_event = event.seq
            upstream.credit -= len(data)
            readers = [
                each
                for each in upstream.readers
                if event.seq > each.position
                and Principal(Role.LOCAL, each.client.user, self._node).may_read(event)
            ]
            for tell in self.on_event if readers else ():
                tell(data, [each.client for each in readers])
            for reader in readers:
                due[reader].append(data)
        for reader, events in due.items():
            if batch.seq > reader.position:
                reader.position = batch.seq
                reader.credit -= sum(map(len, events))
                reader.client.send(EventBatch(reader.id, events, batch.seq))
            if reader.credit < -limits.CREDIT_BYTES:
                self._hand_back(reader)
        if upstream.readers:
            self._pass_on_credit(upstream)

    def _pass_on_credit(self, upstream: _Upstream) -> None:
        """Keep up with the fastest reader, so that a stopped one holds back no other."""
        wanted = max(reader.credit for reader in upstream.readers)
        if wanted > 0 and upstream.credit < wanted / 2:
            self._connection.send(Credit(upstream.id, wanted - upstream.credit))
            upstream.credit = wanted

    def _hand_back(self, reader: _LocalReader) -> None:
        """Have the broker serve a reader again, from where it has got to."""
        assert reader.subscribed is not None
        self._leave_upstream(reader)
        self._send_for(reader, _resuming(reader, reader.id, reader.subscribed.log))
        reader.subscribed = None

    def _leave_upstream(self, reader: _LocalReader) -> bool:
        """Take a reader off its upstream subscription, and return whether it had one."""
        if (upstream := reader.upstream) is None:
            return False
        reader.upstream = None
        upstream.readers.remove(reader)
        if not upstream.readers:
            del self._upstreams[upstream.filter], self._connection.by_id[upstream.id]
            self._connection.send(CancelStream(upstream.id))
        return True

    def _send_for(self, reader: _LocalReader, message: messages.Message) -> None:
        self._connection.send(Envelope.wrap(message).forward(reader.client.channel))

    def channel_closed(self, client: LocalClient) -> None:
        for reader in self._readers.pop(client, {}).values():
            self._leave_upstream(reader)

    def session_ended(self) -> None:
        """Forget everything. The programs subscribe again in their next session."""
        for upstream in self._upstreams.values():
            del self._connection.by_id[upstream.id]
        self._upstreams.clear()
        self._readers.clear()


def _resuming(reader: _LocalReader, stream_id: int, log: str) -> OpenSubscription:
    credit = max(0, reader.credit)
    return OpenSubscription(
        id=stream_id, filter=reader.filter, log=log, after=reader.position, credit=credit
    )
