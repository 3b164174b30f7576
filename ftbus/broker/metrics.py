"""The broker's metrics for Prometheus, and the fleet's.

The fleet's are counted here because the broker holds every open condition, whoever opened it.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from ftbus.access import role_of
from ftbus.broker.core import Broker
from ftbus.broker.state import State
from ftbus.events.catalog import Kind, bus, npu, outages, repairs, resets, scheduling
from ftbus.events.catalog import node as node_events
from ftbus.events.event import Role
from ftbus.events.raw import RawEvent, to_event
from ftbus.gauges import counter, gauge, gauges
from ftbus.health import Impact, Problem, read_problem

MOST_SUBSCRIBERS = 50
MOST_SERIES = 500  # of a metric that has one for each incident or node
_LEASES = ("scheduler", "reset-controller")
_PAUSES = {"operator": bus.OPERATOR_PAUSE, "breaker": bus.BREAKER_PAUSE}


def read_broker(broker: Broker) -> Iterator[Metric]:
    replica = broker.replica
    state, header = replica.state, replica.state.header
    yield counter("events", "The seq of the log's last event.", header.head)
    yield gauge("clients", "Connections to this broker.", len(broker.sessions))
    yield gauge("store_bytes", "The space in use in the store.", replica.store.used_bytes())
    yield gauge("store_full", "1 while a full disk refuses events.", replica.full is not None)
    live = {key for key, lease in state.leases.items() if lease.expires > broker.now()}
    held = {name: (Role.CONTROLLER, name) in live for name in _LEASES}
    yield gauges("lease_held", "1 while a copy of this controller leads.", "lease", held)
    yield _subscriber_lag(state)
    yield from _read_fleet(each.stored.event for each in state.conditions.values())


def _subscriber_lag(state: State) -> Metric:
    """Report the subscribers that are furthest behind.

    Local users are left out, since anybody on a node could make up names without end.
    """
    what = "Events after a durable subscriber's cursor."
    family = GaugeMetricFamily("ftbus_subscriber_lag_events", what, labels=["scope", "subscriber"])
    cursors = (
        (cursor.seq, scope, name)
        for (scope, name), cursor in state.cursors.items()
        if role_of(scope) != Role.LOCAL
    )
    for seq, scope, name in heapq.nsmallest(MOST_SUBSCRIBERS, cursors):
        family.add_metric([scope, name], state.header.head - seq)
    return family


def _read_fleet(conditions: Iterable[RawEvent]) -> Iterator[Metric]:
    by_name: dict[str, list[RawEvent]] = defaultdict(list)
    for event in conditions:
        by_name[event.name.upper()].append(event)

    def opened(kind: Kind[Any]) -> list[RawEvent]:
        return list(filter(kind.matches, by_name[kind.name]))

    def nodes(kind: Kind[Any]) -> int:
        return len({event.node for event in opened(kind)})

    faults = _faults_by_level(opened(npu.NPU_FAULT))
    yield gauges("open_faults", "Open faults, one for each chip and code.", "level", faults)
    impacts = _faults_by_impact(opened(node_events.NODE_FAULT))
    what = "Open faults of nodes, one for each component and code."
    yield gauges("open_node_faults", what, "impact", impacts)
    what = "Nodes with a source that cannot read."
    yield gauge("nodes_with_failed_source", what, nodes(node_events.SOURCE_FAILED))
    yield gauge("open_outages", "Open outages.", len(opened(outages.OUTAGE_DETECTED)))
    yield gauge("nodes", "Nodes that have reported their chips.", nodes(npu.NPU_INVENTORY))
    yield gauge("held_nodes", "Nodes with any hold.", nodes(scheduling.NODE_HELD))
    serviced = _in_maintenance(opened(scheduling.NODE_HELD))
    rebooting = _rebooting(opened(repairs.REPAIR_ACCEPTED), opened(repairs.POWER_CYCLE_STARTED))
    yield gauge("rebooting_nodes", "Nodes in a reboot or a power cycle of ours.", len(rebooting))
    may_be_off = serviced | rebooting
    lost = [event for event in opened(bus.CLIENT_LOST) if event.node not in may_be_off]
    yield gauge("lost_nodes", "Nodes whose agent is unexpectedly silent.", len(lost))
    by_node = {event.node or "": 1 for event in _newest(lost)}
    yield gauges("node_lost", "1 for each of the lost nodes.", "node", by_node)
    what = "1 for each node in maintenance."
    yield gauges("node_in_maintenance", what, "node", dict.fromkeys(sorted(serviced), 1))
    yield gauge("unreadable_nodes", "Nodes with a failed probe.", nodes(npu.NPU_PROBE_FAILED))
    yield gauge("isolated_chips", "Isolated chips.", len(opened(resets.DEVICE_ISOLATED)))
    yield gauge("open_resets", "Open reset requests.", len(opened(resets.RESET_REQUESTED)))
    what = "Open requests for a reboot, a power cycle or a burn-in."
    yield gauge("open_repairs", what, len(opened(repairs.REPAIR_REQUESTED)))
    yield gauge("open_incidents", "Open calls for an operator.", len(opened(bus.OPERATOR_NEEDED)))
    yield _each_incident(opened(bus.OPERATOR_NEEDED))
    # Further pauses of operators have an id after the name.
    pauses = {"/".join((e.condition or "").split("/")[:2]) for e in opened(bus.AUTOMATION_PAUSED)}
    paused = {by: condition in pauses for by, condition in _PAUSES.items()}
    yield gauges("automation_paused", "1 while automation is paused.", "by", paused)


def _rebooting(accepted: list[RawEvent], power_cycles: list[RawEvent]) -> set[str]:
    read = ((event, repairs.REPAIR_ACCEPTED.read(to_event(event))) for event in accepted)
    reboots = [event for event, progress in read if progress and progress.remedy == "reboot"]
    return {event.node for event in (*reboots, *power_cycles) if event.node}


def _in_maintenance(holds: list[RawEvent]) -> set[str]:
    read = ((event.node, scheduling.NODE_HELD.read(to_event(event))) for event in holds)
    return {node for node, hold in read if node and hold and hold.maintenance}


def _each_incident(pages: list[RawEvent]) -> Metric:
    """Give each page a series, so that a new one alerts while an old one is still open.

    A page is named by its seq, which `ftbus explain` takes. Its condition may hold a job's name.
    """
    what = "1 for each open call for an operator."
    family = GaugeMetricFamily("ftbus_incident", what, labels=["node", "event"])
    for page in _newest(pages):
        family.add_metric([page.node or "", str(page.seq)], 1)
    return family


def _newest(events: list[RawEvent]) -> list[RawEvent]:
    return heapq.nlargest(MOST_SERIES, events, key=lambda event: event.seq)


def _faults_by_level(events: list[RawEvent]) -> dict[str, int]:
    counts = Counter(each.level for each in _distinct_faults(events))
    return {level.value: counts[level] for level in npu.Level}


def _faults_by_impact(events: list[RawEvent]) -> dict[str, int]:
    counts = Counter(each.impact for each in _distinct_faults(events))
    return {impact.value: counts[impact] for impact in Impact}


def _distinct_faults(events: list[RawEvent]) -> Iterable[Problem]:
    """Give the latest report of each fault, which has a condition for each job that it hit."""
    return {
        (event.node, problem.device, problem.component, problem.code): problem
        for event in sorted(events, key=lambda event: event.seq)
        if (problem := read_problem(to_event(event)))
    }.values()
