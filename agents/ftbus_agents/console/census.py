"""Reads the fleet once for `status`, which only counts the nodes that have nothing wrong.

Those are nearly all nodes, and counting them from their packed events takes about half as long as
putting them into a `Fleet`. A node about which there is any doubt goes into the `Fleet` after all.
"""

from collections import Counter
from collections.abc import Mapping

import ftbus
from ftbus import ConditionKey, PackedEvent, catalog
from ftbus_agents.console.operator.nodes import NodeTally, ready_tally
from ftbus_agents.fleet.conditions import ROUTINE_KINDS, checked_fields
from ftbus_agents.fleet.state import Fleet

_INVENTORY = catalog.npu.NPU_INVENTORY.name
_ALLOCATED = catalog.scheduling.CHIPS_ALLOCATED.name
_BOUND = catalog.ranks.RANK_BOUND.name
_ROUTINE_SPACES = {kind.name: kind.space for kind in ROUTINE_KINDS}


async def take_census(bus: ftbus.Bus) -> tuple[Fleet, Counter[NodeTally]]:
    async with bus.watch_packed() as watch:
        await watch.changes()
        while not watch.current:
            await watch.changes()
        return split_untroubled(watch.open)


def split_untroubled(
    opened: Mapping[ConditionKey, PackedEvent],
) -> tuple[Fleet, Counter[NodeTally]]:
    """Return the fleet without its untroubled nodes, and how many of those have each tally."""
    by_node: dict[str | None, list[PackedEvent]] = {}
    for event in opened.values():
        by_node.setdefault(event.node, []).append(event)
    tallies = {node: _tally(events) for node, events in by_node.items() if node is not None}
    fleet = Fleet()
    fleet.apply_all({key: (e, False) for key, e in opened.items() if not tallies.get(key[1] or "")})
    return fleet, Counter(filter(None, tallies.values()))


def _tally(events: list[PackedEvent]) -> NodeTally | None:
    """Count a node that is plainly untroubled, as `nodes.tally` would. Otherwise return None."""
    for event in events:
        if _ROUTINE_SPACES.get(event.name) != event.space:
            return None
    inventory = None
    used: list[int] = []
    jobs: list[str | None] = []
    for event in events:
        if (name := event.name) not in (_INVENTORY, _ALLOCATED, _BOUND):
            continue
        if (fields := checked_fields(event, name)) is None:
            return None
        if name == _BOUND:
            used += fields.devices
            jobs.append(event.job)
        elif name == _ALLOCATED:
            used += [seat.device for seat in fields.seats]
            jobs += [event.job] * bool(fields.seats)
        elif inventory is None and fields.state == "ready" and not fields.replaced:
            inventory = fields
        else:
            return None
    if inventory is None:
        return None
    if not jobs:
        return ready_tally(len(inventory.chips))
    in_use = sum(chip.device in used for chip in inventory.chips)
    return ready_tally(len(inventory.chips), in_use, tuple(sorted({*filter(None, jobs)})))
