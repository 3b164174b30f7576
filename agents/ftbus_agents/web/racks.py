"""Groups the nodes by rack, for the fleet's map. No I/O."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ftbus.incidents.summary import RACK_LABEL
from ftbus_agents.console.operator.nodes import CHIP_STATES
from ftbus_agents.console.summary import NODE_STATES, NodeOverview

_NODES_PER_GROUP = 64  # of those without the label


@dataclass(frozen=True, slots=True)
class Rack:
    """The nodes that share a `rack` label, or a run of nodes that have none."""

    name: str
    is_labelled: bool
    nodes: list[NodeOverview]

    def troubles(self) -> list[tuple[str, int]]:
        """Count the nodes in each state but "ready", worst first."""
        counts = Counter(each.tally.state for each in self.nodes)
        del counts["ready"]
        return sorted(counts.items(), key=lambda each: NODE_STATES.index(each[0]))

    def faults(self) -> int:
        return sum(row.section == "faults" for each in self.nodes for row in each.items)

    def chips(self) -> tuple[int, int]:
        """Return how many of its chips have a job, and how many it has."""
        counts, used = [each.tally.chips for each in self.nodes], CHIP_STATES.index("used")
        return sum(each[used] for each in counts), sum(map(sum, counts))


@lru_cache(maxsize=2**17)
def natural_order(name: str) -> str:
    """Return a key that sorts n2 before n10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name) + name


def racks_of(views: Iterable[NodeOverview]) -> list[Rack]:
    """Return the racks in the order of their names, so that each keeps its place on the map."""
    by_label: dict[str, list[NodeOverview]] = {}
    for view in sorted(views, key=lambda each: natural_order(each.name)):
        by_label.setdefault(view.labels.get(RACK_LABEL, ""), []).append(view)
    rest = by_label.pop("", [])
    racks = [Rack(name, True, by_label[name]) for name in sorted(by_label, key=natural_order)]
    for start in range(0, len(rest), _NODES_PER_GROUP):
        run = rest[start : start + _NODES_PER_GROUP]
        ends = dict.fromkeys((run[0].name, run[-1].name))
        racks.append(Rack(" to ".join(ends), False, run))
    return racks
