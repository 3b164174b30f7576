"""A fault history as it was recorded, before any assumption fills its gaps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ftbus import catalog


@dataclass(frozen=True, slots=True)
class RecordedFault:
    """One fault, from its start to its end. Times are the history's own, in seconds."""

    node: str
    device: int | None  # None: a switch or another part, and so every chip of the node
    code: str  # the chip's or the switch's; empty if neither has one for it
    start_s: float
    end_s: float  # infinity if the history ends first
    severity: int = 2  # the driver's, which grades a code that a policy does not list
    mended_by_reset: bool | None = None  # None: no reset was tried, or none is recorded
    finding: catalog.node.NodeFault | None = None  # what a source of --health makes of it
    sources: tuple[str, ...] = ("chips",)  # all that would have seen it
    stops_jobs: bool | None = None  # None: as the built-in policy or rule says


@dataclass(frozen=True, slots=True)
class FaultHistory:
    """The faults that a trace or an export recorded, and the nodes' chips if it has them."""

    format: Literal["InfiniteHBD", "ftbus"]
    faults: list[RecordedFault]  # by their start
    start_s: float
    end_s: float
    inventories: Mapping[str, catalog.npu.Inventory] = field(default_factory=dict)
    unlabelled: int = 0  # faults of a trace whose description kinds.py does not know

    @property
    def nodes(self) -> list[str]:
        return sorted({*self.inventories, *(each.node for each in self.faults)})
