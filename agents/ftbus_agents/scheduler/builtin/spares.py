"""Counts, places and refills the standbys of `job submit --recover --spares N`.

A fault that calls for a reset takes its whole reset group. So one *spare* is as many standbys as
the job has ranks in its fullest group, and a standby does not count for the group that it is in.

A standby is only an entry in its node's order, with a number that the attempt has not used. So
whatever keeps orders, through a failover or a restore, keeps the standbys.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from ftbus import catalog
from ftbus_agents.fleet.indexes import Attempt, attempt_of
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin import orders
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable
from ftbus_agents.scheduler.builtin.layout import Devices, Layout, NodeShare
from ftbus_agents.scheduler.builtin.nodes import SchedulerNode
from ftbus_agents.scheduler.builtin.placement import room_on
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

ResetGroup = tuple[str, Devices]  # a node, and the chips that are reset together

_MOST_ORDERED_CHIPS = 1024  # an order also lists the processes that have ended, and must fit
_LONGEST_PAUSE_S = 300.0


class Cover:
    """How many of a gang's ranks and standbys are in each reset group, and so what it lacks."""

    def __init__(self, fleet: Fleet, gang: Gang, held: Layout) -> None:
        self._gang = gang
        self._ranks: Counter[ResetGroup] = Counter()
        self._standbys: Counter[ResetGroup] = Counter()
        self.standbys = 0
        roster = gang.ranks.roster
        for name, processes in held.nodes.items():
            node = fleet.node(name)
            for number, devices in processes.items():
                touched = {(name, node.reset_group(each)) for each in devices}
                if gang.ranks.rank_of(number) is not None:
                    self._ranks.update(touched)
                elif roster and roster.is_standby(number) and not node.lost:
                    self._standbys.update(touched)
                    self.standbys += 1
        spares = gang.job.spec.spares or 0
        wanted = (spares * count + self._standbys[group] for group, count in self._ranks.items())
        self.missing = max(0, max(wanted, default=0) - self.standbys)

    def place(self, count: int, nodes: Iterable[SchedulerNode]) -> list[NodeShare]:
        """Choose chips for up to `count` standbys.

        Nodes that have none of the job's ranks come first, since a whole node can fail too. Among
        those, the ranks' own super-pods or racks do, and then the nodes that are nearly full.
        """
        need, own = self._gang.need, {node for node, _ in self._ranks}
        with_room = [each for each in nodes if room_on(each, need)]
        pods = {each.spec.pod for each in with_room if each.name in own}
        with_room.sort(
            key=lambda n: (n.name in own, n.spec.pod not in pods, len(n.free), len(n.name), n.name)
        )
        shares = []
        for node in with_room:
            most = min(count, room_on(node, need), self._room_in_order(node.name))
            if devices := tuple(itertools.islice(self._seats_on(node), most)):
                shares.append(NodeShare(node.name, devices))
                if (count := count - len(devices)) == 0:
                    break
        return shares

    def _room_in_order(self, node: str) -> int:
        order = self._gang.ranks.orders.get(node)
        listed = len(order.payload.devices) if order else 0
        return max(0, _MOST_ORDERED_CHIPS // self._gang.need.each.chips - listed)

    def _seats_on(self, node: SchedulerNode) -> Iterator[Devices]:
        """Yield the chips for one standby after another, with at most one spare in a group."""
        each, per_spare = self._gang.need.each.chips, max(self._ranks.values())
        groups: dict[ResetGroup, list[int]] = {}
        for device in sorted(node.free - node.avoided):
            together = node.spec.outline.chips.reset_groups[device]
            groups.setdefault((node.name, together), []).append(device)
        usable: list[int] = []
        for group, devices in groups.items():
            if group not in self._ranks:
                fitting = len(devices) // each * each if each <= len(group[1]) else len(devices)
                usable += devices[: min(fitting, max(0, per_spare - self._standbys[group]) * each)]
        return (tuple(usable[at : at + each]) for at in range(0, len(usable) - each + 1, each))


class Refills:
    """Finds the gangs that are to get more standbys.

    It keeps each gang's `Cover` for as long as its processes and the silent nodes are the same.
    """

    def __init__(self) -> None:
        self._covers: dict[Attempt, tuple[Layout, Cover]] = {}
        self._lost: object = None

    def due(self, run: SchedulerPass, table: JobTable) -> list[Gang]:
        lost = run.fleet.all(catalog.bus.CLIENT_LOST)
        known = self._covers if lost is self._lost else {}
        self._covers, self._lost, short = {}, lost, []
        for gang in table.recovering:
            if gang.job.spec.spares and not gang.ranks.statuses:
                held, cover = known.get(gang.key, (None, None))
                if cover is None or held is not gang.held:
                    cover = Cover(run.fleet, gang, gang.held)
                self._covers[gang.key] = gang.held, cover
                if cover.missing and _has_paused(run, gang, cover):
                    short.append(gang)
        ending = set(map(attempt_of, run.fleet.all(scheduling.JOB_MOVING)))
        ending.update(map(attempt_of, run.fleet.all(scheduling.JOB_EVACUATE)))
        return [gang for gang in short if gang.key not in ending]


def _has_paused(run: SchedulerPass, gang: Gang, cover: Cover) -> bool:
    """Whether the pause after the last standbys that ended unused is over.

    A program whose set-up fails only in a standby would else be started over and over. The pause
    doubles with each spare's worth of them, but the first is refilled at once.
    """
    if (roster := gang.ranks.roster) is None:
        return True
    unused = {number for number in gang.ranks.exits if roster.is_standby(number)}
    if not unused:
        return True
    rounds = (len(unused) - 1) // (cover.standbys + cover.missing)
    pause_s = min(_LONGEST_PAUSE_S, run.settings.backoff_s * (2 ** min(rounds, 16) - 1))
    reports = (
        each for each in gang.ranks.reports.values() if unused & each.payload.statuses.keys()
    )
    return run.reached(max(each.stored_at for each in reports) + pause_s)


def order_standbys(run: SchedulerPass, gang: Gang, shares: list[NodeShare]) -> None:
    """Add standbys to the orders of these nodes, once the ranks have their own orders."""
    if not (shares and gang.all_ordered):
        return
    ordered, log_id = gang.ranks.orders, run.settings.log_id
    used = (number for order in ordered.values() for number in order.payload.devices)
    numbers = itertools.count(max(gang.need.count - 1, *used) + 1)
    copy = orders.copy_of(gang) if log_id else None
    for node, seats in shares:
        standbys = {next(numbers): devices for devices in seats}
        if (order := ordered.get(node)) is None:
            run.publish(orders.start_order(gang, node, (), copy, log_id, standbys))
        elif order.payload.log == log_id or _is_answered(gang, node):
            devices = order.payload.devices | standbys
            run.publish(orders.amended(order, devices=devices, log=log_id))


def _is_answered(gang: Gang, node: str) -> bool:
    """Whether the agent knows all of an earlier log's order, and so will start none of it again."""
    report, order = gang.ranks.reports.get(node), gang.ranks.orders[node]
    return report is not None and report.payload.statuses.keys() >= order.payload.devices.keys()
