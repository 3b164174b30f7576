"""Who is calling: from what the transport vouches for and what a hello asks, to its rights."""

from dataclasses import dataclass

from ftbus.access import Principal
from ftbus.broker.state import State
from ftbus.errors import InvalidInput, NotPermitted
from ftbus.events.event import Role
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import Hello


@dataclass(frozen=True, slots=True)
class PeerIdentity:
    """A CURVE key, or a user who is trusted with any role."""

    public_key: str | None = None
    trusted_user: str | None = None

    def principal(self, hello: Hello, state: State) -> Principal:
        role, node = hello.role, hello.node
        if self.trusted_user is not None:
            if role not in (None, Role.AGENT, Role.CONTROLLER, Role.OPERATOR, Role.READER):
                raise InvalidInput("the role must be agent, controller, operator or reader")
            node = checked_name(node or "", "an agent's node") if role == Role.AGENT else None
            return Principal(Role(role or Role.OPERATOR), self.trusted_user, node)
        key = state.admitted(self.public_key)
        if key is None:
            raise NotPermitted("the broker does not know this client's key, or it was revoked")
        if role not in (None, key.role):
            raise NotPermitted(f"the key {key.name!r} has the role {key.role}, not {role!r:.40}")
        if key.node is not None and node not in (None, key.node):
            raise NotPermitted(f"the key {key.name!r} is for that node only, not for {node!r:.80}")
        return Principal(Role(key.role), key.name, key.node, key.spaces)
