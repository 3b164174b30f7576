"""The broker without its sockets and clocks: frames and the time go in, and messages come out."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ftbus.access import Principal
from ftbus.broker import keys, own_events, records, requests
from ftbus.broker.archiver import Archiver
from ftbus.broker.delivery import Delivery
from ftbus.broker.presence import Presence
from ftbus.broker.replica import Outcome, Replica
from ftbus.broker.retention import enforce_retention
from ftbus.broker.session import ClientSession, Outgoing, PeerIdentity
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.event import Role
from ftbus.wire import messages
from ftbus.wire.frames import checked_name, unpack_frame
from ftbus.wire.messages import PROTOCOL, BaseRequest, ChannelHello, Envelope, Hello

CLIENT_TIMEOUT_S = 20.0
_PINGS_PER_TIMEOUT = 4
_SLEW = 0.9  # the rate of the bus's clock while the host's clock is behind it

Identify = Callable[[Hashable], PeerIdentity]  # tells who is at the other end of a connection


class Broker:
    """Keeps the clients' sessions, and hands each message to the part that deals with it.

    Its driver calls `set_time`, `receive` for each frame, `tick` now and then, `commit` with the
    replica's proposals once the log has ordered them, and last `take_outgoing`.
    """

    def __init__(
        self, replica: Replica, identify: Identify, timeout_s: float = CLIENT_TIMEOUT_S
    ) -> None:
        self.replica = replica
        self.delivery = Delivery(replica)
        self.presence = Presence(replica, timeout_s)
        self.archiver = Archiver(replica, self.now)  # the driver runs it
        self.timeout_s = timeout_s
        self.tick_s = min(1.0, timeout_s / 10)
        # Set in a cluster: how long a client waits for an answer before it tries another broker.
        self.failover_s: float | None = None
        self.wall = self.uptime = 0.0  # the Unix time, and a monotonic clock
        self.sessions: dict[Hashable, ClientSession] = {}  # by connection; channels are inside
        self._identify = identify
        self._by_client_key: dict[tuple[str, str], ClientSession] = {}
        self._outgoing: Outgoing = {}
        self._last_tick: float | None = None
        self._handlers: dict[type[messages.Message], Callable[[ClientSession, Any], None]] = {
            messages.PublishBatch: self._publish,
            messages.Ping: self._ping,
            messages.OpenSubscription: self.delivery.subscribe,
            messages.OpenWatch: self.delivery.watch,
            messages.Credit: self.delivery.credit,
            messages.Ack: self.delivery.ack,
            messages.CancelStream: self._cancel,
            messages.Bye: lambda session, _: self._close(session),
            **dict.fromkeys(requests.COMMANDS, self._propose),
            **dict.fromkeys(requests.KEY_COMMANDS, self._change_keys),
            **dict.fromkeys(requests.QUERIES, self._query),
            messages.CoverageRequest: self._query,
            messages.IncidentsRequest: self._query,
        }

    def set_time(self, wall: float, uptime: float) -> None:
        """Advance the clocks.

        If the host's clock steps back, the bus's clock runs slow until they meet. It may not stand
        still, because leases must still run out.
        """
        slewed = self.wall + _SLEW * (uptime - self.uptime)
        self.wall, self.uptime = max(wall, slewed, self.replica.state.header.clock), uptime

    def now(self) -> float:
        """Return the bus's clock, which in a cluster another broker may have moved ahead."""
        return max(self.wall, self.replica.state.header.clock)

    def receive(self, peer: Hashable, frame: bytes) -> None:
        if session := self.sessions.get(peer):
            session.last_heard = self.uptime
        try:
            for message in unpack_frame(frame):
                self._dispatch(peer, message)
        except Rejected as error:
            self._outgoing.setdefault(peer, []).append(messages.SessionRefused.of(error))
            self.disconnect(peer)
        session = self.sessions.get(peer)
        if session and session.is_agent and session.principal.node:
            self.presence.heard(session.principal.node, session.instance, self.uptime)

    def _dispatch(self, peer: Hashable, message: Envelope) -> None:
        """Find or open the message's session. Raises Rejected if the connection is at fault."""
        session, kind, channel = self.sessions.get(peer), message.kind, message.via
        if not (channel is None or (type(channel) is int and 0 <= channel < messages.NUMBER_LIMIT)):
            raise InvalidInput("the field 'via' must be a channel's number")
        if kind is Hello and channel is None:
            self._open_session(peer, messages.read_hello(message))
        elif session is None:
            if kind is not messages.Bye and not self._outgoing.get(peer):
                self._outgoing[peer] = [messages.Stranger()]
        elif kind is Hello and channel is not None:
            self._open_channel(session, channel, message.read(ChannelHello))
        elif target := session if channel is None else session.channels.get(channel):
            self._handle(target, message)

    def _handle(self, session: ClientSession, message: Envelope) -> None:
        """A bad message with an `id` is answered with an error. One without ends its session."""
        try:
            if (kind := message.kind) and (handler := self._handlers.get(kind)):
                if kind in requests.RESTRICTED:
                    requests.authorize(session.principal, kind)
                handler(session, message.read(kind))
            elif message.id is not None:
                raise InvalidInput(f"this broker does not know the request {message.tag[:40]!r}")
        except Rejected as error:
            if type(message.id) is int:
                session.send(messages.reply(message.id, error))
            else:
                self._close(session, error)

    def _open_session(self, peer: Hashable, hello: Hello) -> None:
        identity = self._identify(peer)
        principal = identity.principal(hello, self.replica.state)
        session = self._new_session(peer, None, principal, hello)
        session.public_key, session.is_agent = identity.public_key, hello.role == Role.AGENT
        self.disconnect(peer)
        # A client that reconnects must not wait for its own old session to time out.
        if previous := self._by_client_key.get(session.client_key):
            is_same = previous.instance == session.instance
            self._close(previous, None if is_same else _replaced_agent(principal.node))
        self.sessions[peer] = self._by_client_key[session.client_key] = session
        if self.failover_s is None:
            self._welcome(session)
        else:
            # After a barrier, this broker knows all that another broker has told the client.
            self.replica.propose(records.BARRIER, lambda _: self._welcome(session, self.failover_s))

    def _open_channel(self, agent: ClientSession, channel: int, hello: ChannelHello) -> None:
        principal = agent.principal.on_behalf_of(checked_name(hello.user, "a user"))
        if previous := agent.channels.get(channel):
            self._close(previous)
        session = agent.channels[channel] = self._new_session(agent.peer, channel, principal, hello)
        self._welcome(session)

    def _new_session(
        self, peer: Hashable, channel: int | None, principal: Principal, hello: Hello | ChannelHello
    ) -> ClientSession:
        checked_name(hello.client or "client", "a client's name")
        instance = checked_name(hello.instance, "a client's instance")
        return ClientSession(peer, channel, principal, instance, self.uptime, self._outgoing)

    def _welcome(self, session: ClientSession, failover_s: float | None = None) -> None:
        # Pings are most of an idle broker's work, and only an agent's silence has consequences.
        pings = _PINGS_PER_TIMEOUT if session.is_agent else _PINGS_PER_TIMEOUT - 1
        header, ping_s = self.replica.state.header, self.timeout_s / pings
        who = session.principal.role.value, session.principal.user, session.principal.node
        extras = failover_s, header.restored_at
        session.send(messages.Welcome(PROTOCOL, header.log, self.now(), ping_s, *who, *extras))

    def _ping(self, session: ClientSession, _: messages.Ping) -> None:
        session.send(messages.Pong(self.now()))
        for each in (session, *session.channels.values()):
            self.delivery.report_progress(each)

    def _publish(self, session: ClientSession, batch: messages.PublishBatch) -> None:
        producer = batch.producer

        def acknowledge(outcome: Outcome) -> None:
            if isinstance(outcome, Rejected):
                outcome = messages.Receipts(outcome.code, str(outcome))
            assert isinstance(outcome, messages.Receipts)
            outcome.producer = producer
            session.send(outcome)

        record = requests.publish(session.principal, batch)
        if closings := own_events.displacements(record, self.replica.state):
            for own in own_events.to_publish(closings, self.now()):
                self.replica.propose(own, lambda _: None)  # never retried: it must come first
        if requests.needs_growing_quota(record.author, self.replica.state):
            self.replica.propose(records.GrowQuotas(), lambda _: None)  # a resend brings another
        self.replica.propose(record, acknowledge)

    def _propose(self, session: ClientSession, request: BaseRequest) -> None:
        """Put a request in the log, and answer it once it has been committed."""
        request_id = request.required_id()
        record = requests.to_record(session.principal, request)
        self.replica.propose(record, lambda body: session.send(messages.reply(request_id, body)))

    def _change_keys(self, session: ClientSession, request: keys.KeyRequest) -> None:
        """Put a change of keys in the log, then the events that tell of it, and then answer."""
        request_id, state, operator = request.required_id(), self.replica.state, session.principal
        in_use = {each.public_key for each in self.sessions.values()}
        record = keys.to_record(request, state, operator.user, in_use)
        drafts = list(keys.events_for(record, state, operator.user))

        def announce(outcome: Outcome) -> None:
            for batch in (
                () if isinstance(outcome, Rejected) else own_events.to_publish(drafts, self.now())
            ):
                self.replica.propose(batch)
            reply = messages.reply(request_id, outcome)
            self.replica.propose(records.BARRIER, lambda _: session.send(reply))

        self.replica.propose(record, announce)

    def _query(self, session: ClientSession, request: BaseRequest) -> None:
        """Answer at once a request that changes nothing. The reply to a sync has no fields."""
        body: object = None
        if isinstance(request, messages.KeysRequest):
            body = keys.list_keys(self.replica.state, request.skip or 0)
        elif isinstance(request, messages.StatusRequest):
            load = self.replica.store.used_bytes(), bool(self.replica.full), len(self.sessions)
            body = requests.status(self.replica.state, session.principal, self.now(), *load)
        elif isinstance(request, messages.CoverageRequest):
            body = self.archiver.coverage(request)
        elif isinstance(request, messages.IncidentsRequest):
            body = self.replica.store.archive.page(request, session.principal)
        session.send(messages.reply(request.required_id(), body))

    def _cancel(self, session: ClientSession, request: messages.CancelStream) -> None:
        self.delivery.close(session, request.stream)
        if request.id is not None:
            self._propose(session, request)

    def commit(self, entries: Sequence[records.LogEntry]) -> None:
        """Apply entries that have their place in the log, then deliver, then acknowledge.

        In that order, a publisher's own watches show its event by the time it has its receipt.
        """
        appended, outcomes = self.replica.commit(entries)
        self.delivery.deliver(appended)
        self.presence.stop_expecting_forgotten(appended)
        # A revoked client must be gone before the events are sent. But they must have been
        # offered to it first, or its durable cursor would be saved past them.
        if any(isinstance(entry.record, records.RevokeKeys) for entry in entries):
            for session in list(self.sessions.values()):
                if session.public_key and not self.replica.state.valid_key(session.public_key):
                    self._close(session, NotPermitted("this client's key was revoked"))
        self.delivery.flush()
        self.replica.answer(entries, outcomes)
        if not self.replica.full:
            self.delivery.promote_standbys()

    def on_remote_record(self, record: records.Record) -> None:
        """Do what another broker's record, now committed, means for the sessions here."""
        match record:
            case records.AgentHeard(node=node) if self.presence.is_elsewhere(node):
                ours = self._by_client_key.get((Principal(Role.AGENT, node, node).scope, ""))
                if ours and ours.instance != record.instance:
                    self._close(ours, _replaced_agent(node))
            case records.ClaimCursor():
                self.delivery.claimed_elsewhere.add(record.key)

    def tick(self) -> None:
        """Do all that depends on time passing. Call this every `tick_s`."""
        stall_s = self.timeout_s / _PINGS_PER_TIMEOUT
        if self._last_tick is None or self.uptime - self._last_tick > stall_s:
            # The broker itself has been away, so the clients' silence proves nothing.
            self.presence.restart_timers()
            for session in self.sessions.values():
                session.last_heard = self.uptime
        self._last_tick = self.uptime
        oldest = self.uptime - self.timeout_s
        for session in [each for each in self.sessions.values() if each.last_heard < oldest]:
            self._close(session)
        self.presence.check(self.uptime)
        self.replica.retry_postponed()
        self.delivery.promote_standbys()
        # A send to a dead process fails at once, so its standby need not wait for the time-out.
        for session in self.delivery.sessions_to_probe():
            session.send(messages.Pong(self.now()))
        enforce_retention(self.replica, self.now())

    def disconnect(self, peer: Hashable) -> None:
        if session := self.sessions.get(peer):
            self._close(session)

    def _close(self, session: ClientSession, refusal: Rejected | None = None) -> None:
        if refusal:
            session.send(messages.SessionRefused.of(refusal))
        for channel in list(session.channels.values()):
            self._close(channel)
        self.delivery.close_all(session)
        session.open = False
        if session.channel is None:
            del self.sessions[session.peer], self._by_client_key[session.client_key]
        else:
            del self.sessions[session.peer].channels[session.channel]

    def take_outgoing(self) -> Outgoing:
        self.delivery.flush()
        outgoing = dict(self._outgoing)
        self._outgoing.clear()
        return outgoing


def _replaced_agent(node: str | None) -> Rejected:
    return Rejected(f"another agent has connected as {node}")
