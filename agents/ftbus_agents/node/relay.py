"""Carries local programs' messages over the agent's one connection, each on its own channel.

The broker treats a channel as a session of that Unix user, so every guarantee holds from end to
end. Messages go up in small rounds, the users in turn, and the broker confirms each round. So a
flood waits here, and the agent's own events never queue behind much of it.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ftbus import limits
from ftbus.access import Principal
from ftbus.client.connection import Connection
from ftbus.client.spool import Spool
from ftbus.errors import InvalidInput, Rejected
from ftbus.events.event import Event, Role
from ftbus.events.raw import to_event
from ftbus.wire import messages
from ftbus.wire.frames import checked_name, pack
from ftbus.wire.messages import Envelope, PostRequest
from ftbus_agents.node.localclient import LocalClient
from ftbus_agents.node.shared import SharedSubscriptions

_ROUNDS_IN_FLIGHT = 2
_ROUND_BYTES = 64 * 1024
_LEAST_MESSAGE_BYTES = 512  # what a small message counts as
_LARGEST_MESSAGE_BYTES = limits.FRAME_BYTES - 1024
_WAITING_BYTES_PER_USER = 128 * 2**20
_POSTS_AHEAD = 1024
_POSTERS_NOTE = "posters"
_POSTERS_KEPT = 256


@dataclass(eq=False)
class Relay:
    """Owns the local clients' channels, and decides whose waiting message goes up next."""

    connection: Connection
    spool: Spool
    amend_post: Callable[[LocalClient, Event], Event]  # may replace a posted event by a copy

    def __post_init__(self) -> None:
        self.shared = SharedSubscriptions(self.connection, self.spool.node)
        self._channels: dict[int, LocalClient] = {}
        self._turns: dict[str, dict[LocalClient, None]] = {}  # users, and their waiting clients
        self._waiting_bytes: Counter[str] = Counter()
        self._rounds = 0  # sent, and not yet confirmed
        self._round_id = next(self.connection.ids)
        self._due = False
        # By user and producer: the first number not yet spooled. It makes a resent post harmless.
        self._next_posts: dict[str, int] = self.spool.recall(_POSTERS_NOTE) or {}
        self.connection.relayed = self._pass_down
        self.connection.by_id[self._round_id] = self._round_confirmed
        self.connection.listeners[self] = None

    def open_channel(self, client: LocalClient) -> None:
        self._channels[client.channel] = client
        if self.connection.up:
            self._send_hello(client)

    def _send_hello(self, client: LocalClient) -> None:
        hello = messages.ChannelHello(
            client=client.name, instance=client.instance, via=client.channel, user=client.user
        )
        self.connection.send(hello)

    def client_left(self, client: LocalClient) -> None:
        if self._channels.pop(client.channel, None):
            self.shared.channel_closed(client)
            # Behind what it has said, so that a program may publish and exit at once.
            self.enqueue(client, Envelope.wrap(messages.Bye()))

    def suspend(self, client: LocalClient) -> None:
        """Close a hung program's channel, so that a standby can take over its durable cursors."""
        del self._channels[client.channel]
        self.shared.channel_closed(client)
        self.connection.send(messages.Bye(via=client.channel))
        client.send(messages.Away())

    def _pass_down(self, message: Envelope) -> None:
        client = self._channels.get(message.via)
        if client and not self.shared.take_delivery(client, message):
            message.via = None
            client.send(message)

    def enqueue(self, client: LocalClient, message: Envelope) -> None:
        """Queue a client's message for the broker. Raise InvalidInput if it is past a limit."""
        # Measured as it will be sent, since the broker drops a connection for too large a frame.
        try:
            size = max(len(pack([[message.fields]])), _LEAST_MESSAGE_BYTES)
        except ValueError:
            raise InvalidInput("the message nests too deeply") from None
        if size > _LARGEST_MESSAGE_BYTES:
            raise InvalidInput(f"a message has at most {_LARGEST_MESSAGE_BYTES:,} bytes here")
        user = client.user
        if client.open and self._waiting_bytes[user] + size > _WAITING_BYTES_PER_USER:
            raise InvalidInput(f"{user}'s programs sent more than the protocol's windows allow")
        self._waiting_bytes[user] += size
        client.waiting.append((message, size))
        self._turns.setdefault(user, {})[client] = None
        self.pump_soon()

    def pump_soon(self) -> None:
        if self._turns and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._pump)

    def _pump(self) -> None:
        """Send one round of waiting messages."""
        self._due = False
        room, relayed = _ROUND_BYTES, False
        while room > 0 and (client := self._next_in_turn()):
            message, size = client.waiting.popleft()
            self._waiting_bytes[client.user] -= size
            room -= size
            if message.kind is PostRequest:
                client.answer(message, self._post)
            elif not self.connection.up:
                continue  # its client says it again when it is welcomed
            elif message.kind is messages.CancelStream and not client.open:
                continue  # the Bye that follows ends all its streams, shared or not
            elif not (client.open and self.shared.take_request(client, message)):
                self.connection.send(message.forward(client.channel))
                relayed = True
        if relayed:
            self._rounds += 1
            self.connection.send(messages.SyncRequest(id=self._round_id))
            self.connection.link.flush()
        if room <= 0:
            self.pump_soon()

    def _next_in_turn(self) -> LocalClient | None:
        """Pick the next client that may send, and move it and its user to the back of the line."""
        for user, clients in self._turns.items():
            if client := next(filter(self._may_proceed, clients), None):
                del clients[client], self._turns[user]
                if len(client.waiting) > 1:
                    clients[client] = None
                if clients:
                    self._turns[user] = clients
                return client
        return None

    def _may_proceed(self, client: LocalClient) -> bool:
        if not self.connection.up:
            return True
        if client.waiting[0][0].kind is PostRequest:
            # While the broker takes events, a flood is slowed rather than dropped.
            return self.spool.waiting_for(client.user) < _POSTS_AHEAD
        return self._rounds < _ROUNDS_IN_FLIGHT

    def _round_confirmed(self, _: Envelope) -> None:
        self._rounds -= 1
        self.pump_soon()

    def _post(self, client: LocalClient, post: PostRequest) -> None:
        """Take charge of events, for a program that cannot wait for the broker's receipt."""
        bodies, first, request_id = post.events, post.n, post.required_id()
        if len(bodies) > limits.BATCH_EVENTS:
            raise InvalidInput(f"a batch has at most {limits.BATCH_EVENTS} events")
        poster = f"{client.user}/{checked_name(post.producer, 'a producer')}"
        taken = self._next_posts.pop(poster, 0)
        author = Principal(Role.LOCAL, client.user, self.spool.node)
        refused = []
        for number, body in enumerate(bodies, first):
            try:
                if number >= taken:
                    event = self.amend_post(client, to_event(author.admit(body)))
                    self.spool.hand_over(event, client.user)
            except Rejected as error:
                refused.append(messages.Receipt(number, code=error.code, reason=str(error)))
        self._next_posts[poster] = max(taken, first + len(bodies))
        if len(self._next_posts) > _POSTERS_KEPT:
            del self._next_posts[next(iter(self._next_posts))]
        self.spool.remember(_POSTERS_NOTE, self._next_posts)
        reply = messages.reply(request_id, messages.PostReply(refused))
        self.spool.after_sync(partial(client.send, reply))

    def session_started(self) -> None:
        self._rounds = 0
        for client in self._channels.values():
            self._send_hello(client)

    def session_ended(self) -> None:
        self.shared.session_ended()
        for client in self._channels.values():
            client.send(messages.Away())
        self.pump_soon()
