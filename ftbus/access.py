"""Who may publish, change and read what. docs/security.md states these rules for users.

The broker enforces them. The agent applies them too, to the events that it takes over from local
programs, so that it can refuse those at once.
"""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from ftbus.errors import NotPermitted
from ftbus.events import catalog
from ftbus.events.catalog import kind as spaces
from ftbus.events.event import Role
from ftbus.events.filters import parse_space_pattern, space_matches
from ftbus.events.raw import RawEvent
from ftbus.wire.events import from_publisher

# Here a controller finishes what others began: a submitted job, the result of a reset.
_CONTROL_SPACES = frozenset({spaces.SCHEDULER_SPACE, spaces.RESET_SPACE})
# These roles have quotas, and may not say whose job an event is about.
UNTRUSTED = frozenset({Role.LOCAL, Role.PUBLISHER, Role.READER})


class Principal(Struct, frozen=True, cache_hash=True):
    """An authenticated client: its role, its name, and the limits of its key."""

    role: Role
    user: str
    node: str | None = None  # an agent's or a local program's
    spaces: tuple[str, ...] = ()  # a publisher's

    @property
    def scope(self) -> str:
        """Name the group that shares conditions, leases and durable subscriptions.

        It is `role` for controllers and operators, `agent:node`, or else `role:user`.
        """
        if self.role in (Role.CONTROLLER, Role.OPERATOR, Role.BROKER):
            return self.role.value
        return f"{self.role}:{self.node if self.role is Role.AGENT else self.user}"

    @property
    def reads_everything(self) -> bool:
        # Root on a node could read the agent's key anyway.
        return self.role is not Role.LOCAL or self.user == "root"

    def may_read(self, event: RawEvent) -> bool:
        return event.owner is None or event.owner == self.user or self.reads_everything

    def on_behalf_of(self, user: str) -> "Principal":
        """Return the principal of a program that this agent relays for."""
        if self.role is not Role.AGENT:
            raise NotPermitted("only an agent speaks for local programs")
        return Principal(Role.LOCAL, user, self.node)

    def admit(self, body: object) -> RawEvent:
        return self.admit_all((body,))[0]

    def admit_all(self, bodies: Iterable[object]) -> list[RawEvent]:
        """Read events that this principal sent, and apply the rules that need no state.

        Raises Rejected if any of them breaks a rule.
        """
        events, node, allowed = from_publisher(bodies), self.node, None
        for event in events:
            if (kind := (event.space, event.name, event.condition is not None)) != allowed:
                _check_kind_once(self, *kind)
                allowed = kind
            if node is not None and event.node != node:
                if event.node is not None:
                    raise NotPermitted(f"{self} speaks for {node} only, not for {event.node}")
                event.node = node
        return events

    def _check_kind(self, space: str, name: str, conditional: bool) -> None:
        """Raise NotPermitted unless it may publish this name in this space."""
        if self.role is Role.READER:
            raise NotPermitted(f"{self} may not publish")
        space = space.lower()
        # Names are guarded in every space, or `name=NPU_FAULT` could be fed a forgery.
        kind = catalog.KINDS.get(name.upper())
        if kind is not None and kind.space != space and not kind.guarded_everywhere:
            kind = None
        if kind is not None and self.role not in kind.roles:
            allowed = " or ".join(f"{role}s" for role in sorted(kind.roles))
            if self.role is Role.LOCAL and Role.OPERATOR in kind.roles:
                allowed += ", so connect to the broker's URL, and not to a node socket"
            raise NotPermitted(f"{self} may not publish {kind.name}: it is for {allowed}")
        if kind is not None and kind.space == space and space in spaces.RESERVED_SPACES:
            if kind.space == spaces.BUS_SPACE and self.role in UNTRUSTED and conditional:
                raise NotPermitted(f"{self} may not open or close conditions in {space}")
        elif self._is_kept_out_of(space):
            raise NotPermitted(f"{self} may not publish in {space}")
        elif self.role is Role.PUBLISHER and not space_matches(
            map(parse_space_pattern, self.spaces), space
        ):
            raise NotPermitted(f"{self} may publish in {', '.join(self.spaces)} only, not {space}")

    def _is_kept_out_of(self, space: str) -> bool:
        """Whether it may publish in this space nothing but the space's own built-in events."""
        if space not in spaces.RESERVED_SPACES:
            return self.role is Role.LOCAL and space == catalog.npu.SWITCH_FAULT.space
        if space in (spaces.NPU_SPACE, spaces.NODE_SPACE):
            return self.role not in (Role.AGENT, Role.OPERATOR)
        return self.role not in (Role.CONTROLLER, Role.OPERATOR)

    def may_change(self, condition: RawEvent, opener: str) -> bool:
        """Whether it may replace or close a condition that the scope `opener` opened."""
        return (
            opener == self.scope
            or self.role in (Role.OPERATOR, Role.BROKER)
            or (self.role is Role.AGENT and role_of(opener) == Role.LOCAL)
            or (self.role is Role.CONTROLLER and condition.space.lower() in _CONTROL_SPACES)
        )

    def displaces(self, condition: RawEvent, opener: str) -> bool:
        """Whether it may take the name of a site's condition from the local user who opened it.

        Root and keys can report a node's faults. A user who took the name of such a condition first
        could otherwise keep it from being opened, or close it afterwards.
        """
        root = f"{Role.LOCAL}:root"
        is_trusted = self.role is not Role.LOCAL or self.scope == root
        is_ours = condition.space.lower() in (spaces.MPI_SPACE, *spaces.RESERVED_SPACES)
        return role_of(opener) == Role.LOCAL and opener != root and is_trusted and not is_ours

    def __str__(self) -> str:
        return f"the {'local user' if self.role is Role.LOCAL else self.role} {self.user}"


# A flood repeats itself, so the same checks need not be made for each of its events.
_check_kind_once = lru_cache(maxsize=1024)(Principal._check_kind)

BROKER = Principal(Role.BROKER, "broker")


def role_of(scope: str) -> str:
    """Return the role with which a `Principal.scope` begins."""
    return scope.partition(":")[0]
