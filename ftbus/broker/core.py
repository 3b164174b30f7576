"""The broker without its sockets and clocks: frames and the time go in, messages come out."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ftbus.access import Principal
from ftbus.broker import records, reports, requests
from ftbus.broker.callers import PeerIdentity
from ftbus.broker.delivery import Delivery
from ftbus.broker.presence import Presence
from ftbus.broker.replica import Outcome, Replica
from ftbus.broker.retention import enforce_retention
from ftbus.broker.session import Outgoing, Session
from ftbus.broker.streams import Subscription
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.event import Role
from ftbus.wire import messages
from ftbus.wire.frames import checked_name, unpack_frame
from ftbus.wire.messages import Envelope, ErrorReply, Message, SessionRefused

CLIENT_TIMEOUT_S = 20.0
_PINGS_PER_TIMEOUT = 4
_SLEW = 0.9
_AnyHello = messages.Hello | messages.ChannelHello


class Broker:
    """`wall` is the Unix time and `uptime` a steady clock. The driver keeps both up to date."""

    def __init__(
        self,
        replica: Replica,
        identify: Callable[[Hashable], PeerIdentity],
        timeout_s: float = CLIENT_TIMEOUT_S,
    ) -> None:
        self.replica = replica
        self.delivery = Delivery(replica)
        self.presence = Presence(replica, timeout_s)
        self.timeout_s = timeout_s
        # Set in a cluster: how long a client waits for an answer before it tries another broker.
        self.failover_s: float | None = None
        self.wall = self.uptime = 0.0
        self.sessions: dict[Hashable, Session] = {}
        self._identify = identify
        self._instances: dict[tuple[str, str], Session] = {}
        self._outgoing: Outgoing = {}
        self._ticked: float | None = None
        self._claimed_elsewhere: set[tuple[str, str]] = set()
        self._handlers: dict[type[Message], Callable[[Session, Any], None]] = {
            messages.PublishBatch: self._publish,
            messages.Ping: self._ping,
            messages.OpenSubscription: self.delivery.subscribe,
            messages.OpenWatch: self.delivery.watch,
            messages.Credit: self.delivery.credit,
            messages.Ack: self.delivery.ack,
            messages.CancelStream: self._cancel,
            messages.LeaseRequest: self._propose,
            messages.ReleaseRequest: self._propose,
            messages.AddKeysRequest: self._propose,
            messages.RevokeKeysRequest: self._propose,
            messages.KeysRequest: self._report,
            messages.StatusRequest: self._report,
            messages.SyncRequest: self._report,
            messages.Bye: lambda session, _: self._close(session),
        }

    @property
    def tick_s(self) -> float:
        return min(1.0, self.timeout_s / 10)

    def set_time(self, wall: float, uptime: float) -> None:
        """If the host's clock steps back, ours runs slow until they meet: leases must still end."""
        slewed = self.wall + _SLEW * (uptime - self.uptime)
        self.wall, self.uptime = max(wall, slewed, self.replica.state.header.clock), uptime

    def receive(self, peer: Hashable, frame: bytes) -> None:
        if session := self.sessions.get(peer):
            session.heard = self.uptime
        try:
            for message in unpack_frame(frame):
                self._dispatch(peer, message)
        except Rejected as error:
            self._outgoing.setdefault(peer, []).append(SessionRefused.of(error))
            self.disconnect(peer)
        session = self.sessions.get(peer)
        if session and session.is_agent and session.principal.node:
            self.presence.heard(session.principal.node, session.instance, self.uptime)

    def _dispatch(self, peer: Hashable, message: Envelope) -> None:
        """Raises Rejected where the whole connection is at fault."""
        session, kind, channel = self.sessions.get(peer), message.kind, message.via
        if not (channel is None or (type(channel) is int and 0 <= channel < messages.NUMBER_LIMIT)):
            raise InvalidInput("the field 'via' must be a channel's number")
        if kind is messages.Hello and channel is None:
            self._greet(peer, messages.read_hello(message))
        elif session is None:
            if kind is not messages.Bye and not self._outgoing.get(peer):
                self._outgoing[peer] = [messages.Stranger()]
        elif kind is messages.Hello and channel is not None:
            self._open_channel(session, channel, message.read(messages.ChannelHello))
        elif target := session if channel is None else session.channels.get(channel):
            self._handle(target, message)

    def _handle(self, session: Session, message: Envelope) -> None:
        """A bad message with an `id` is answered with an error. One without ends its session."""
        try:
            if (kind := message.kind) and (handler := self._handlers.get(kind)):
                if kind is not messages.PublishBatch:  # whose events are authorized one by one
                    requests.authorize(session.principal, kind)
                handler(session, message.read(kind))
            elif message.id is not None:
                raise InvalidInput(f"this broker does not know the request {message.tag[:40]!r}")
        except Rejected as error:
            if type(message.id) is int:
                session.send(ErrorReply.of(error, message.id))
            else:
                self._refuse(session, error)

    def _refuse(self, session: Session, why: Rejected) -> None:
        session.send(SessionRefused.of(why))
        self._close(session)

    def _greet(self, peer: Hashable, hello: messages.Hello) -> None:
        caller = self._identify(peer)
        session = self._new_session(peer, None, caller.principal(hello, self.replica.state), hello)
        session.public_key = caller.public_key
        session.is_agent = hello.role == Role.AGENT
        self.disconnect(peer)
        # A client that reconnects must not wait for its own old session to time out.
        if previous := self._instances.get(_identity(session)):
            if previous.instance != session.instance:
                previous.send(SessionRefused.of(_supplanted(previous)))
            self._close(previous)
        self.sessions[peer] = self._instances[_identity(session)] = session
        if self.failover_s is None:
            self._welcome(session)
        else:
            # So that it knows all that another broker told the client.
            self.replica.propose(records.BARRIER, lambda _: self._welcome(session, self.failover_s))

    def _open_channel(self, agent: Session, channel: int, hello: messages.ChannelHello) -> None:
        principal = agent.principal.on_behalf_of(checked_name(hello.user, "a user"))
        if previous := agent.channels.get(channel):
            self._close(previous)
        session = agent.channels[channel] = self._new_session(agent.peer, channel, principal, hello)
        self._welcome(session)

    def _new_session(
        self, peer: Hashable, channel: int | None, principal: Principal, hello: _AnyHello
    ) -> Session:
        client = checked_name(hello.client or "client", "a client's name")
        instance = checked_name(hello.instance, "a client's instance")
        return Session(
            peer, channel, principal, client, instance, None, self.uptime, self._outgoing
        )

    def _welcome(self, session: Session, failover_s: float | None = None) -> None:
        # Pings are most of an idle broker's work, and only an agent's silence has consequences.
        pings = _PINGS_PER_TIMEOUT if session.is_agent else _PINGS_PER_TIMEOUT - 1
        who, log, ping_s = session.principal, self.replica.state.header.log, self.timeout_s / pings
        identity = (who.role.value, who.user, who.node)
        session.send(
            messages.Welcome(
                messages.PROTOCOL, log, self._bus_time(), ping_s, *identity, failover_s
            )
        )

    def _bus_time(self) -> float:
        return max(self.wall, self.replica.state.header.clock)

    def _ping(self, session: Session, _: Message) -> None:
        session.send(messages.Pong(self._bus_time()))
        for each in (session, *session.channels.values()):
            self.delivery.report_progress(each)

    def _publish(self, session: Session, batch: messages.PublishBatch) -> None:
        producer = batch.producer

        def acknowledge(outcome: Outcome) -> None:
            if isinstance(outcome, Rejected):
                outcome = messages.Receipts(outcome.code, str(outcome))
            assert isinstance(outcome, messages.Receipts)
            outcome.producer = producer
            session.send(outcome)

        self.replica.propose(requests.publish(session.principal, batch), acknowledge)

    def _propose(self, session: Session, request: messages.Request) -> None:
        """Put a request in the log, and answer it once it has been committed."""
        request_id = request.required_id()

        def answer(outcome: Outcome) -> None:
            if isinstance(outcome, Rejected):
                session.send(ErrorReply.of(outcome, request_id))
            else:
                session.send(messages.reply(request_id, outcome))

        self.replica.propose(requests.to_record(session.principal, request), answer)

    def _cancel(self, session: Session, request: messages.CancelStream) -> None:
        if stream := session.streams.get(request.stream):
            self.delivery.close(stream)
        if request.id is not None:
            self._propose(session, request)

    def _report(self, session: Session, request: messages.Request) -> None:
        """Answer at once a request that changes nothing."""
        body: object = None
        if isinstance(request, messages.KeysRequest):
            body = reports.keys(self.replica.state, request.skip or 0)
        elif isinstance(request, messages.StatusRequest):
            clients = len(self.sessions)
            body = reports.status(self.replica, session.principal, self._bus_time(), clients)
        session.send(messages.reply(request.required_id(), body))

    def commit(self, entries: Sequence[records.LogEntry]) -> None:
        """Apply entries that have their place in the log, then deliver, then acknowledge.

        In that order, a publisher's own watches show its event by the time it has its receipt.
        """
        appended, outcomes = self.replica.commit(entries)
        self.delivery.deliver(appended)
        # Before anything is sent; but after it is offered, or a cursor would pass over it.
        if any(isinstance(entry.record, records.RevokeKeys) for entry in entries):
            self._expel_revoked()
        self.delivery.flush()
        self.replica.answer(entries, outcomes)
        if not self.replica.full:
            self.delivery.promote_standbys()

    def notice(self, record: records.Record) -> None:
        """What another broker's record, now committed, means for the sessions here."""
        match record:
            case records.AgentHeard(node=node) if self.presence.is_elsewhere(node):
                rival = self._instances.get((Principal(Role.AGENT, node, node).scope, ""))
                if rival and rival.instance != record.instance:
                    self._refuse(rival, _supplanted(rival))
            case records.ClaimCursor():
                self._claimed_elsewhere.add((record.scope, record.name))

    def _expel_revoked(self) -> None:
        for session in list(self.sessions.values()):
            if session.public_key and not self.replica.state.admitted(session.public_key):
                self._refuse(session, NotPermitted("this client's key was revoked"))

    def tick(self) -> None:
        """Call this every `tick_s`."""
        if self._ticked is None or self.uptime - self._ticked > self.timeout_s / _PINGS_PER_TIMEOUT:
            self.presence.count_afresh()
            for session in self.sessions.values():
                session.heard = self.uptime
        self._ticked = self.uptime
        oldest = self.uptime - self.timeout_s
        for session in [each for each in self.sessions.values() if each.heard < oldest]:
            self._close(session)
        self.presence.check(self.uptime)
        self.replica.retry_postponed()
        self.delivery.promote_standbys()
        self._probe_contested()
        enforce_retention(self.replica, self._bus_time())

    def _probe_contested(self) -> None:
        """A send to a dead process fails at once, so its standby need not wait for the time-out."""
        cursors = self.replica.state.cursors
        self._claimed_elsewhere = {
            key
            for key in self._claimed_elsewhere
            if key in cursors and cursors[key].broker == self.replica.broker
        }
        if contested := self.delivery.contested() | self._claimed_elsewhere:
            for session in self.sessions.values():
                if any(
                    isinstance(stream, Subscription)
                    and (session.principal.scope, stream.durable) in contested
                    for stream in session.streams.values()
                ):
                    session.send(messages.Pong(self._bus_time()))

    def disconnect(self, peer: Hashable) -> None:
        if session := self.sessions.get(peer):
            self._close(session)

    def _close(self, session: Session) -> None:
        for channel in list(session.channels.values()):
            self._close(channel)
        for stream in list(session.streams.values()):
            self.delivery.close(stream)
        session.open = False
        if session.channel is None:
            del self.sessions[session.peer]
            del self._instances[_identity(session)]
        else:
            del self.sessions[session.peer].channels[session.channel]

    def take_outgoing(self) -> Outgoing:
        self.delivery.flush()
        outgoing = dict(self._outgoing)
        self._outgoing.clear()
        return outgoing


def _supplanted(agent: Session) -> Rejected:
    return Rejected(f"another agent has connected as {agent.principal.node}")


def _identity(session: Session) -> tuple[str, str]:
    """A node has one agent: two would undo each other's conditions."""
    return session.principal.scope, "" if session.is_agent else session.instance
