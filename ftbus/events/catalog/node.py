"""These events are what agents say about the rest of their node, such as its fans, NICs and disks.

Times in payloads are Unix seconds.
"""

from enum import StrEnum
from typing import Literal

from ftbus.events.catalog.kind import AGENTS, NODE_SPACE, OPERATORS, Kind, Note, Payload
from ftbus.events.event import OrderedNames, Severity


class Impact(OrderedNames):
    """What a problem means for jobs, mildest first: `problem.impact >= Impact.HOLD`."""

    NOTE = "note"  # it is only recorded
    AVOID = "avoid"  # other chips are preferred
    HOLD = "hold"  # no new work starts, and running jobs stay
    DRAIN = "drain"  # no new work starts, and running jobs checkpoint and leave
    ABORT = "abort"  # no new work starts, and running jobs are ended now

    @property
    def severity(self) -> Severity:
        """The severity of a NODE_FAULT with this impact."""
        if self in (Impact.HOLD, Impact.DRAIN):
            return Severity.ERROR
        if self is Impact.ABORT:
            return Severity.FATAL
        return Severity.WARNING if self is Impact.AVOID else Severity.INFO


class Remedy(StrEnum):
    """What mends a problem that does not go away by itself."""

    NONE = "none"
    RESET = "reset"  # a hot reset of the chip's reset group
    REBOOT = "reboot"
    REPAIR = "repair"  # a person


# How a fault closes: a probe finds its cause gone, it is not seen again for a time, the node boots
# anew, or a person says that it is mended.
ClosesBy = Literal["probe", "quiet", "reboot", "person"]


class NodeFault(Payload):
    """This says what a source has found wrong with one part of a node, and how a rule grades it."""

    source: str  # such as kernel, sysfs or bmc
    component: str  # such as disk/nvme0
    code: str  # a stable word for the kind of trouble
    impact: Impact
    remedy: Remedy = Remedy.NONE
    description: str = ""  # what was seen
    advice: str = ""  # what a person should do
    closes_by: ClosesBy = "probe"
    device: int | None = None  # the one chip that it concerns; None: the whole node
    shared: str | None = None  # something outside the node that may be the cause: a file server
    count: int = 1  # how often it has been seen while it has been open
    first: float | None = None  # when it opened: the same in all conditions of one episode
    # True if the event's job and ranks come from the environment of a process that is not guarded.
    inferred: bool | None = None


class NodeRecovery(Payload):
    """This says which fault has gone from which part of a node, and why."""

    source: str
    component: str
    code: str
    reason: str = ""


class SourceFailure(Payload):
    """This says which source cannot read, and why."""

    source: str
    reason: str


class NodeInjection(Payload):
    """This tells the agent of a simulated node to raise or clear a fault of one of its parts."""

    component: str
    code: str
    action: Literal["raise", "clear"] = "raise"
    impact: Impact | None = None  # None for either of these: as the code's rule says
    remedy: Remedy | None = None
    device: int | None = None
    shared: str | None = None
    survives: Literal["reboot", "power-cycle"] | None = None  # and every milder remedy


NODE_FAULT = Kind(
    NODE_SPACE, "NODE_FAULT", Severity.ERROR, NodeFault, AGENTS,
    "Something other than a chip's code is wrong with a node, and its impact sets the severity. "
    "There is one condition for each component, code and attempt that is hit.",
    guarded_everywhere=False,
)  # fmt: skip
NODE_RECOVERED = Kind(
    NODE_SPACE, "NODE_RECOVERED", Severity.INFO, NodeRecovery, AGENTS,
    "The fault is over. Closes each of its `NODE_FAULT` conditions.",
    guarded_everywhere=False,
)  # fmt: skip
NODE_FAULT_SUPERSEDED = Kind(
    NODE_SPACE, "NODE_FAULT_SUPERSEDED", Severity.INFO, Note, AGENTS,
    "Closes the `NODE_FAULT` of an ended attempt or an idle node. The fault is not over: another"
    " `NODE_FAULT` now reports it.",
    guarded_everywhere=False,
)  # fmt: skip
NODE_INJECT = Kind(
    NODE_SPACE, "NODE_INJECT", Severity.INFO, NodeInjection, OPERATORS,
    "Raises or clears a `NODE_FAULT` on a simulated node. An agent with real chips ignores it.",
    guarded_everywhere=False,
)  # fmt: skip
SOURCE_FAILED = Kind(
    NODE_SPACE, "SOURCE_FAILED", Severity.WARNING, SourceFailure, AGENTS,
    "A source, such as the BMC, cannot be read, so the health of what it watches is unknown. No"
    " node is held for this.",
    guarded_everywhere=False,
)  # fmt: skip
SOURCE_RESTORED = Kind(
    NODE_SPACE, "SOURCE_RESTORED", Severity.INFO, Note, AGENTS,
    "Closes `SOURCE_FAILED`.",
    guarded_everywhere=False,
)  # fmt: skip
