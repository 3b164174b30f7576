"""The catalog defines the built-in events and their payloads, as in `catalog.npu.NPU_FAULT`.

kind.py        `Kind`, which describes one built-in event, and drafts and reads it
npu.py         what agents say about their chips
node.py        what agents say about the rest of their node
ranks.py       what a job's ranks say, and what their agents say for them
recovery.py    what the wrappers of a job say to each other while it recovers
stragglers.py  what ranks say to find one that keeps the others waiting
scheduling.py  what schedulers say about jobs and nodes
resets.py      what the reset controller and the agents say to each other
repairs.py     the same, for a reboot, a power cycle or a burn-in of a whole node
bus.py         what the bus says about itself, and what it asks of people
operators.py   what goes with an operator's silences, narrow releases and drains
outages.py     what controllers say about a fault that many nodes share

Every name here is public and released: add to them, and never rename one. To add an event, define a
`Kind` in its space's module. `KINDS` finds it, and `make docs` adds it to docs/reference/events.md.
"""

from typing import Any

from ftbus.events.catalog import (
    bus,
    node,
    npu,
    operators,
    outages,
    ranks,
    recovery,
    repairs,
    resets,
    scheduling,
    stragglers,
)
from ftbus.events.catalog.kind import Kind, Note, Payload

_MODULES = (
    npu, node, ranks, recovery, stragglers, scheduling, resets, repairs, bus, operators, outages,
)  # fmt: skip
KINDS: dict[str, Kind[Any]] = {
    kind.name: kind
    for module in _MODULES
    for kind in vars(module).values()
    if isinstance(kind, Kind)
}

__all__ = [
    "KINDS",
    "Kind",
    "Note",
    "Payload",
    "bus",
    "node",
    "npu",
    "operators",
    "outages",
    "ranks",
    "recovery",
    "repairs",
    "resets",
    "scheduling",
    "stragglers",
]
