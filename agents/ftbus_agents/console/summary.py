"""The fleet, worst first: what `status` prints and `top` keeps up to date. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ftbus import Event, Severity, catalog
from ftbus_agents.console.operator import nodes
from ftbus_agents.console.phrases import phrase
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.state import ConditionSet, Fleet, NodeState, OpenCondition
from ftbus_agents.repair.planner import LEASE as RESET_LEASE
from ftbus_agents.scheduler.driver import LEASE as SCHEDULER_LEASE

bus, npu, resets, scheduling = catalog.bus, catalog.npu, catalog.resets, catalog.scheduling

NODE_STATES = (
    "lost", "unknown", "degraded", "resetting", "held", "maintenance", "verifying", "ready",
)  # fmt: skip
# What is lost without each controller, by the name of its lease.
CONTROLLERS = {RESET_LEASE: "no chip is reset", SCHEDULER_LEASE: "no job is moved"}

_KINDS: dict[str, tuple[catalog.Kind[Any], ...]] = {
    "pages": (bus.OPERATOR_NEEDED,),
    "pauses": (bus.AUTOMATION_PAUSED,),
    "faults": (npu.NPU_FAULT, npu.NPU_PROBE_FAILED),
    "silent": (bus.CLIENT_LOST,),
    "resets": (
        resets.RESET_REQUESTED, resets.RESET_ORDERED, resets.RESET_DONE, resets.RESET_FAILED,
    ),
    "deferred": (
        resets.RESET_DEFERRED, resets.ISOLATION_DEFERRED, resets.RESET_REFUSED, resets.JOB_BLAMED,
    ),
    "planned": (
        resets.RESET_PLANNED, resets.ISOLATION_PLANNED, bus.PAUSE_PLANNED,
        scheduling.HOLD_PLANNED, scheduling.MOVE_PLANNED,
    ),
    "holds": (resets.DEVICE_ISOLATED, scheduling.NODE_HELD),
}  # fmt: skip
_RANKING = {severity: -position for position, severity in enumerate(Severity)}
# A later kind overrules an earlier one.
_JOB_STATES: tuple[tuple[catalog.Kind[Any], str], ...] = (
    (scheduling.JOB_SUBMITTED, "waiting"),
    (scheduling.JOB_STARTED, "running"),
    (scheduling.JOB_WAITING, "waiting"),
    (scheduling.JOB_EVACUATE, "evacuating"),
    (scheduling.JOB_MOVING, "moving"),
    (scheduling.JOB_STOPPING, "stopping"),
)
_JOB_ORDER = ("moving", "evacuating", "waiting", "stopping", "running")


class Subscriber(BaseModel):
    name: str
    scope: str
    filter: str
    lag: int
    connected: bool


class Lease(BaseModel):
    name: str
    scope: str
    holder: str


class Broker(BaseModel):
    """The reply to a `status` request, and who asked it where."""

    url: str
    user: str
    role: str
    first: int
    head: int
    store_bytes: int
    disk_full: bool
    clients: int
    subscribers: list[Subscriber]
    leases: list[Lease]

    @property
    def blind_spot(self) -> str | None:
        if self.role != "local" or self.user == "root":
            return None
        return (
            f"On a node socket, {self.user} sees neither other users' jobs nor their faults. "
            "For the whole fleet, ask as root, or give the broker's --url."
        )

    def controllers(self) -> dict[str, str | None]:
        """Who holds each controller's lease. One of that name in another scope is not it."""
        held = {each.name: each.holder for each in self.leases if each.scope == "controller"}
        return {name: held.get(name) for name in CONTROLLERS}

    def acting(self) -> list[str]:
        """The controllers that run with --act, on all nodes or on some."""
        leases = [each.name for each in self.leases if each.scope == "controller"]
        return [
            name
            for name, holder in self.controllers().items()
            if holder and any(lease.startswith(f"{name}/act/") for lease in leases)
        ]


@dataclass(frozen=True, slots=True)
class Item:
    """An open condition that is worth a line."""

    section: str
    seq: int
    name: str
    severity: Severity
    node: str | None
    job: str | None
    ranks: tuple[int, ...]
    since: float
    text: str
    payload: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Job:
    job: str
    state: str
    nodes: int
    reason: str


@dataclass(frozen=True, slots=True)
class NodeView:
    summary: nodes.NodeSummary
    items: dict[str, list[Item]]
    rank: tuple[int, int, str]  # sorts the worst first


@dataclass(frozen=True, slots=True)
class Summary:
    time: float
    broker: Broker
    nodes: dict[str, int]  # by state
    chips: dict[str, int]
    items: dict[str, list[Item]]  # by section, each worst first
    jobs: list[Job]
    breaker: str

    @property
    def warnings(self) -> list[str]:
        """What is wrong with the bus or its controllers, or with this view of them."""
        found = list(filter(None, [self.broker.blind_spot]))
        if self.broker.disk_full:
            found.append("The broker's disk is full: it takes no events.")
        found += [
            f"No {name} is running: {CONTROLLERS[name]}, and its plans may be stale."
            for name, holder in self.broker.controllers().items()
            if holder is None
        ]
        return found


class Board:
    """The fleet, with each node summed up again only after it has changed."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.fleet = Fleet(events)
        self._views = NodeIndex(_view)

    def apply(self, event: Event, *, ended: bool = False) -> None:
        self.fleet.apply(event, ended=ended)

    def views(self) -> Mapping[str, NodeView]:
        return self._views.of(self.fleet)

    def summary(self, broker: Broker, now: float) -> Summary:
        views = self.views().values()
        states = Counter(view.summary.state for view in views)
        items: dict[str, list[Item]] = {section: [] for section in _KINDS}
        for found in (_items(self.fleet, None), *(view.items for view in views)):
            for section, some in found.items():
                items[section] += some
        for some in items.values():
            some.sort(key=lambda item: (_RANKING[item.severity], item.since, item.seq))
        return Summary(
            now,
            broker,
            {state: states[state] for state in NODE_STATES if states[state]},
            {each: sum(view.summary.chips[each] for view in views) for each in nodes.CHIP_STATES},
            items,
            self._jobs(),
            self._breaker(broker),
        )

    def _breaker(self, broker: Broker) -> str:
        if self.fleet.get(bus.AUTOMATION_PAUSED, None, bus.BREAKER_PAUSE):
            return "tripped"
        if broker.controllers()[RESET_LEASE] is None:
            return "off"
        return "would trip" if self.fleet.all(bus.PAUSE_PLANNED) else "armed"

    def _jobs(self) -> list[Job]:
        spread = Counter(job for view in self.views().values() for job in view.summary.jobs)
        states = dict.fromkeys(spread, ("running", ""))
        for kind, state in _JOB_STATES:
            for each in self.fleet.all(kind):
                if each.event.job:
                    states[each.event.job] = (state, getattr(each.payload, "reason", ""))
        jobs = [Job(job, state, spread[job], reason) for job, (state, reason) in states.items()]
        return sorted(jobs, key=lambda each: (_JOB_ORDER.index(each.state), each.job))


def _view(node: NodeState) -> NodeView:
    summary, items = nodes.summarize(node), _items(node, node.name)
    worst = min((_RANKING[each.severity] for each in items.get("faults", ())), default=1)
    return NodeView(summary, items, (NODE_STATES.index(summary.state), worst, node.name))


def _items(conditions: ConditionSet, node: str | None) -> dict[str, list[Item]]:
    found = {
        section: [_item(section, each) for each in _open_on(conditions, kinds, node)]
        for section, kinds in _KINDS.items()
    }
    return {section: items for section, items in found.items() if items}


def _open_on(
    conditions: ConditionSet, kinds: Iterable[catalog.Kind[Any]], node: str | None
) -> Iterator[OpenCondition[Any]]:
    for kind in kinds:
        yield from (each for each in conditions.all(kind) if each.event.node == node)


def _item(section: str, opened: OpenCondition[Any]) -> Item:
    event, payload = opened.event, opened.payload
    since, text = event.stored.timestamp(), phrase(event, payload)
    if isinstance(payload, npu.Fault):
        since = min(since, payload.first or since)
    elif isinstance(payload, bus.Silence):
        since -= payload.silent_s
    elif isinstance(payload, bus.Pause):
        who = event.user if event.condition == bus.OPERATOR_PAUSE else "the breaker"
        text = (
            f"paused by {who}: {text}"
            if bus.AUTOMATION_PAUSED.matches(event)
            else (f"trip the breaker: {text}")
        )
    elif event.condition == scheduling.OPERATOR_HOLD:
        text += f" ({event.user})"
    elif isinstance(payload, resets.ResetResult | resets.ResetOrder):
        text = f"{event.name.upper().removeprefix('RESET_').lower()}: {text}"
    return Item(
        section, event.seq, event.name.upper(), event.severity, event.node, event.job,
        event.ranks, since, text, event.payload,
    )  # fmt: skip
