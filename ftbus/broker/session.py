"""A client as the broker knows it: who it is, which rights it has, and where its messages go."""

from collections.abc import Hashable

from msgspec import Struct, field

from ftbus.access import Principal
from ftbus.broker.state import State
from ftbus.errors import InvalidInput, NotPermitted
from ftbus.events.event import Role
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import Envelope, Hello, Routed

# The messages that wait for the end of the broker's turn, by the connection that they go to.
Outgoing = dict[Hashable, list[Routed | Envelope]]


class PeerIdentity(Struct, frozen=True):
    """What the transport vouches for: a CURVE key, or a user who is trusted with any role."""

    public_key: str | None = None
    trusted_user: str | None = None

    def principal(self, hello: Hello, state: State) -> Principal:
        """Grant the role and node that a hello asks for, or raise Rejected."""
        role, node = hello.role, hello.node
        if self.trusted_user is not None:
            if role not in (None, Role.AGENT, Role.CONTROLLER, Role.OPERATOR, Role.READER):
                raise InvalidInput("the role must be agent, controller, operator or reader")
            node = checked_name(node or "", "an agent's node") if role == Role.AGENT else None
            return Principal(Role(role or Role.OPERATOR), self.trusted_user, node)
        key = state.valid_key(self.public_key)
        if key is None:
            raise NotPermitted("the broker does not know this client's key, or it was revoked")
        if role not in (None, key.role):
            raise NotPermitted(f"the key {key.holder!r} has the role {key.role}, not {role!r:.40}")
        if key.node is not None and node not in (None, key.node):
            raise NotPermitted(
                f"the key {key.holder!r} is for that node only, not for {node!r:.80}"
            )
        return Principal(Role(key.role), key.holder, key.node, key.spaces)


class ClientSession(Struct, eq=False):
    """One client, from its hello until it leaves or times out.

    A client has either a connection of its own, or one channel of an agent's connection. The
    agent opens a channel for each program on its node.
    """

    peer: Hashable  # the connection
    channel: int | None
    principal: Principal
    instance: str  # the same across one client's reconnects
    last_heard: float
    outgoing: Outgoing  # shared by all sessions
    public_key: str | None = None
    is_agent: bool = False  # the node's daemon itself, and not a command that holds its key
    open: bool = True
    channels: dict[int, "ClientSession"] = field(default_factory=dict)

    @property
    def client_key(self) -> tuple[str, str]:
        """A new session replaces the one that has the same key.

        All agents of a node share a key, because two would undo each other's conditions.
        """
        return self.principal.scope, "" if self.is_agent else self.instance

    def send(self, message: Routed | Envelope) -> None:
        if self.open:
            message.via = self.channel
            self.outgoing.setdefault(self.peer, []).append(message)
