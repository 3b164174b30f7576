"""One open condition, as it is read from its event.

Most kinds are few, and are parsed once. But every node has an inventory, and every job has
conditions on each of its nodes. When those arrive packed they stay so: they are checked once, and
parsed only while somebody reads them. What is asked of every node is in its `NodeOutline`.
"""

import functools
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from ftbus import Event, PackedEvent, catalog
from ftbus.health import Problem, read_problem

npu, scheduling = catalog.npu, catalog.scheduling

P = TypeVar("P", bound=catalog.Payload | None)

# The conditions that a node has when nothing is wrong with it.
ROUTINE_KINDS: tuple[catalog.Kind[Any], ...] = (
    npu.NPU_INVENTORY, scheduling.CHIPS_ALLOCATED, scheduling.RANKS_ORDERED,
    scheduling.RANKS_REPORTED, catalog.ranks.RANK_BOUND,
)  # fmt: skip
ROUTINE_NAMES = frozenset(kind.name for kind in ROUTINE_KINDS)
_KEPT_PARSED = 1024


class ChipLayout(NamedTuple):
    """A node's chips without what identifies them, so that nodes of one build share this."""

    devices: tuple[int, ...]
    reset_groups: Mapping[int, tuple[int, ...]]  # by device
    super_pod: int | None  # of the first chip


class NodeOutline(msgspec.Struct, frozen=True, gc=False):
    """The part of an inventory that is read of every node. The fields are those of `Inventory`."""

    chips: ChipLayout
    state: str
    simulated: bool
    labels: Mapping[str, str]
    cores: int
    memory_mb: int
    runs_jobs_as: str | None
    synced_log: str | None
    policy: str | None
    version: str | None
    boot_id: str | None
    remedies: tuple[str, ...] | None
    replaced: tuple[int, ...] | None
    runs_standbys: bool | None


class OpenCondition(Generic[P]):
    """The event that holds a condition open, with what has been read from it. It never changes."""

    __slots__ = ("event", "header", "kind", "outline", "payload", "problem")

    def __init__(self, event: Event, payload: P, problem: Problem | None = None) -> None:
        self.event = event
        self.payload = payload  # None only for a problem whose payload could be read in part
        self.problem = problem
        # For a walk over a whole fleet: the event's names, such as its job, with no unpacking.
        self.header: Event | PackedEvent = event
        self.kind = catalog.KINDS[event.name.upper()].name if payload is not None else ""
        self.outline = _outline(payload) if isinstance(payload, npu.Inventory) else None

    @property
    def stored_at(self) -> float:
        """When the broker stored the event, on the bus's clock."""
        stored = self.header.stored
        return stored if isinstance(stored, float) else stored.timestamp()

    def peek(self) -> P:
        """Return the payload's fields in the cheapest form, which may be no pydantic model."""
        return self.payload

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OpenCondition):
            return NotImplemented
        return (self.header, self.problem) == (other.header, other.problem)

    def __hash__(self) -> int:
        return self.header.seq

    def __repr__(self) -> str:
        return f"OpenCondition({self.event!r})"


AnyCondition = OpenCondition[Any]


class _PackedCondition(OpenCondition[Any]):
    """A condition that holds only its event's bytes. The latest few that were read stay parsed."""

    __slots__ = ()

    def __init__(self, event: PackedEvent, kind: str, outline: NodeOutline | None) -> None:
        self.header, self.kind, self.outline, self.problem = event, kind, outline, None

    @property
    def event(self) -> Event:  # type: ignore[override]
        return _unpacked(self)

    @property
    def payload(self) -> Any:
        return _parsed(self)

    def peek(self) -> Any:
        decode = _DECODERS.get(self.kind)
        return decode(self.header.payload) if decode else self.payload


@functools.lru_cache(maxsize=_KEPT_PARSED)
def _unpacked(condition: _PackedCondition) -> Event:
    assert isinstance(condition.header, PackedEvent)
    return condition.header.unpack()


@functools.lru_cache(maxsize=_KEPT_PARSED)
def _parsed(condition: _PackedCondition) -> Any:
    return catalog.KINDS[condition.kind].read(condition.event)


def read_condition(event: Event | PackedEvent) -> AnyCondition | None:
    """Read a built-in condition. It is None for a site's own, and for one that makes no sense."""
    kind = catalog.KINDS.get(event.name.upper())
    if isinstance(event, PackedEvent):
        is_routine = kind and kind.name in ROUTINE_NAMES and kind.space == event.space.lower()
        if kind and is_routine and (packed := _keep_packed(event, kind)):
            return packed
        event = event.unpack()
    problem = read_problem(event)
    payload = (problem and problem.fault) or (kind.read(event) if kind else None)
    return None if payload is None and problem is None else OpenCondition(event, payload, problem)


def _keep_packed(event: PackedEvent, kind: catalog.Kind[Any]) -> _PackedCondition | None:
    """Check the payload. One that only pydantic takes, such as "8" for 8, is not kept packed."""
    if kind.name not in _DECODERS:
        return _PackedCondition(event, kind.name, None) if kind.read(event.unpack()) else None
    if (fields := checked_fields(event, kind.name)) is None:
        return None
    outline = _outline(fields) if kind is npu.NPU_INVENTORY else None
    return _PackedCondition(event, kind.name, outline)


def checked_fields(event: PackedEvent, kind: str) -> Any:
    """Decode an inventory, an allocation or a binding, or return None if that takes pydantic."""
    try:
        return _DECODERS[kind](event.payload)
    except msgspec.ValidationError:
        return None


_place_of = operator.attrgetter("device", "reset_group", "super_pod")
_all_but_chips = operator.attrgetter(*NodeOutline.__struct_fields__[1:])


def _outline(inventory: npu.Inventory) -> NodeOutline:
    return NodeOutline(_layout(tuple(map(_place_of, inventory.chips))), *_all_but_chips(inventory))


@functools.lru_cache(maxsize=4096)
def _layout(chips: tuple[tuple[int, tuple[int, ...], int | None], ...]) -> ChipLayout:
    groups: dict[int, tuple[int, ...]] = {}
    for device, group, _ in chips:
        groups.setdefault(device, group)
    return ChipLayout(tuple(each[0] for each in chips), groups, chips[0][2] if chips else None)


def _for_msgspec(annotation: Any) -> Any:
    """Translate a payload's type, for msgspec decodes and checks it in a sixth of the time.

    Only the fields' types are carried over, so this is for models with no other constraint.
    """
    if isinstance(annotation, type) and issubclass(annotation, catalog.Payload):
        fields = []
        for name, field in annotation.model_fields.items():
            assert not field.metadata, f"{annotation.__name__}.{name} has a constraint"
            default = msgspec.NODEFAULT if field.is_required() else field.get_default(
                call_default_factory=True
            )  # fmt: skip
            fields.append((name, _for_msgspec(field.annotation), default))
        return msgspec.defstruct(annotation.__name__, fields, kw_only=True, gc=False)
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is types.UnionType:
        return functools.reduce(operator.or_, map(_for_msgspec, parts))
    return origin[tuple(map(_for_msgspec, parts))] if origin in (tuple, dict) else annotation


_DECODERS: dict[str, Callable[[Any], Any]] = {
    kind.name: msgspec.msgpack.Decoder(_for_msgspec(kind.payload)).decode
    for kind in (npu.NPU_INVENTORY, scheduling.CHIPS_ALLOCATED, catalog.ranks.RANK_BOUND)
}
