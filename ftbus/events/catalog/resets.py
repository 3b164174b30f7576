"""These events are how a chip gets reset or isolated. Times are Unix seconds on the bus.

The reset controller publishes RESET_REQUESTED, and the scheduler answers with GROUP_DRAINED. The
controller then publishes RESET_ORDERED, and the node's agent answers with RESET_DONE, RESET_FAILED
or RESET_REFUSED. A group is the set of chips that the hardware resets together.
"""

from typing import Annotated, Literal

from ftbus.events.catalog.kind import (
    AGENTS,
    CONTROLLERS,
    OPERATORS,
    ORDER,
    RESET_SPACE,
    Kind,
    Note,
    Payload,
)
from ftbus.events.event import Severity
from ftbus.events.models import Field

# Why a fault that calls for a reset or an isolation is not acted on. docs/resets.md has each.
Obstacle = Literal[
    "maintenance",
    "unknown",
    "healing",
    "busy",
    "budget",
    "repeats",
    "blame",
    "held",
    "paused",
    "breaker",
    "cool-down",
    "stalled",
    "capacity",
    "off",  # only in the plan of a repair
]


class Target(Payload):
    """A target is one fault that a reset is meant to mend."""

    device: int
    code: str
    die_id: str | None = None
    job: str | None = None  # the job that may have caused it
    since: float = 0.0  # when it began


class ResetRequest(Payload):
    """This names the group of chips that must be drained, and the faults that call for it."""

    devices: tuple[int, ...]
    faults: tuple[Target, ...]
    evacuate: bool = True  # False: wait until the group is idle
    asked: str | None = None  # the id of an operator's REPAIR_ASKED, which needs no fault


class ResetPlan(ResetRequest):
    """A plan is a reset that has not been requested, with what stands in its way."""

    obstacle: Obstacle | None = None  # None: it would be done now, with --act
    reason: str = ""
    until: float | None = None  # when the obstacle ends by itself
    idle_since: float | None = None  # when a RestartBusiness fault's processes had ended


class ResetOrder(Payload):
    """An order tells a node's agent which chips to reset, for which faults, and by when."""

    devices: tuple[int, ...]
    faults: tuple[Target, ...]
    start_by: float  # the node refuses the order after this time
    deadline: float  # the node answers by this time
    request: str = ""  # the id of the RESET_REQUESTED, which must still be open
    asked: str | None = None  # as in that request


class Holder(Payload):
    """A holder is a process that has a chip open, and so prevents its reset."""

    device: int
    pid: int | None = None
    command: str = ""


class ResetResult(Payload):
    """This is the answer to one order. The event's name says how the reset ended."""

    order: str  # the id of the RESET_ORDERED
    devices: tuple[int, ...]
    reason: str = ""
    holders: tuple[Holder, ...] = ()
    took_s: float | None = None


class Charge(Payload):
    """A charge records one reset, as it counts against the budget of one chip."""

    fault: Target
    at: float
    mended: bool
    spared: bool = False  # the fault was its job's, so it does not count


class Stall(Payload):
    """A stall records a request that was given up.

    Either the group was not drained in time, or the node kept refusing the order.
    """

    request: str
    at: float
    reason: str
    faults: tuple[Target, ...]


_Seconds = Annotated[float, Field(ge=0, lt=2**40)]


class IncidentFault(Payload):
    """This is one fault of a node's incident: a chip's code, or a fault of the node."""

    code: str
    device: int | None = None
    component: str = ""  # only a fault of the node has one
    die_id: str | None = None
    job: str | None = None  # the job that may have caused it
    shared: str | None = None  # something outside the node that may have caused it
    since: _Seconds


class NodeIncident(Payload):
    """An incident is one spell of trouble on a node, however many faults it had."""

    faults: Annotated[tuple[IncidentFault, ...], Field(min_length=1)]  # its first few
    last: _Seconds  # when a fault of it last began, or it last ceased to keep work away
    is_open: bool = False  # a fault of it still keeps work away


class IncidentRecord(Payload):
    """This holds a node's recent incidents, and says what has become of the node for them."""

    incidents: tuple[NodeIncident, ...] = ()  # the oldest first
    window_s: _Seconds = 0.0  # for how long each counts
    status: Literal["flagged", "avoided", "held"] | None = None
    planned: Literal["avoided", "held"] | None = None  # what it would be, but for `obstacle`
    obstacle: str | None = None
    counts_from: _Seconds | None = None  # open faults that began before this do not count
    released: str | None = None  # an operator's reason for emptying the record with this event


class ResetHistory(Payload):
    """This holds a group's recent resets, so that its limits outlast a controller's restart.

    The one with no devices holds the incidents of the whole node instead.
    """

    devices: tuple[int, ...]
    charges: tuple[Charge, ...] = ()
    order: str | None = None  # the id of the last order that was counted
    ended: float | None = None  # when that reset ended, and the cool-down began
    stall: Stall | None = None
    node: IncidentRecord | None = None


class Isolation(Payload):
    """This says which chip is taken out of service, under which rule, and for how long."""

    device: int
    die_id: str | None = None
    reason: str
    # "kept" is --keep-held: the chip takes no work, but is still reset.
    rule: Literal["repeats", "budget", "kept"] = "repeats"
    fault: Target | None = None
    lasts_s: float | None = None  # None: until a person releases it


class IsolationPlan(Isolation):
    """This is an isolation that has not been made, with what stands in its way."""

    obstacle: Obstacle | None = None  # None: it would be done now, with --act


class Blame(Payload):
    """This says that a job is taken for the cause of a fault code, and its chips are not.

    It covers the faults with that code that began between `since` and `until`, whether they hit
    this job or no job.
    """

    code: str
    chips: int  # as many as had been seen when the job was blamed
    nodes: int
    since: float
    until: float


RESET_PLANNED = Kind(
    RESET_SPACE, "RESET_PLANNED", Severity.INFO, ResetPlan, CONTROLLERS,
    "The reset that the controller would request with `--act`: now, or once its `obstacle` is"
    " gone. It is only a report.",
)  # fmt: skip
RESET_DEFERRED = Kind(
    RESET_SPACE, "RESET_DEFERRED", Severity.INFO, ResetPlan, CONTROLLERS,
    "Why an acting controller has not requested a reset that a fault calls for. It is only a"
    " report.",
)  # fmt: skip
RESET_REQUESTED = Kind(
    RESET_SPACE, "RESET_REQUESTED", Severity.WARNING, ResetRequest, ORDER,
    "Asks the scheduler to hold and drain a reset group. Open until the reset is over.",
)  # fmt: skip
RESET_ORDERED = Kind(
    RESET_SPACE, "RESET_ORDERED", Severity.WARNING, ResetOrder, ORDER,
    "Tells the node to check again and reset the group, once.",
)  # fmt: skip
RESET_DONE = Kind(
    RESET_SPACE, "RESET_DONE", Severity.INFO, ResetResult, AGENTS,
    "The group has booted, and the faults of the order are gone.",
)  # fmt: skip
RESET_FAILED = Kind(
    RESET_SPACE, "RESET_FAILED", Severity.ERROR, ResetResult, AGENTS | CONTROLLERS,
    "The reset was tried, or may have been, and did not mend the chips.",
)  # fmt: skip
RESET_REFUSED = Kind(
    RESET_SPACE, "RESET_REFUSED", Severity.WARNING, ResetResult, AGENTS,
    "The node's own checks forbade the reset. Nothing was done.",
)  # fmt: skip
RESET_RECORDED = Kind(
    RESET_SPACE, "RESET_RECORDED", Severity.INFO, ResetHistory, CONTROLLERS,
    "A group's recent resets, which count towards its budgets and cool-down. The condition"
    " `history/node` holds a node's recent incidents instead. Open until none of them counts any"
    " more.",
)  # fmt: skip
RESET_CLOSED = Kind(
    RESET_SPACE, "RESET_CLOSED", Severity.INFO, Note, CONTROLLERS,
    "Closes any condition of this space except `DEVICE_ISOLATED` and `REPAIR_ASKED`.",
)  # fmt: skip
ISOLATION_PLANNED = Kind(
    RESET_SPACE, "ISOLATION_PLANNED", Severity.INFO, IsolationPlan, CONTROLLERS,
    "The chip that the controller would isolate with `--act`. It is only a report.",
)  # fmt: skip
ISOLATION_DEFERRED = Kind(
    RESET_SPACE, "ISOLATION_DEFERRED", Severity.INFO, IsolationPlan, CONTROLLERS,
    "Why an acting controller has not yet isolated a chip. It is only a report.",
)  # fmt: skip
DEVICE_ISOLATED = Kind(
    RESET_SPACE, "DEVICE_ISOLATED", Severity.ERROR, Isolation, CONTROLLERS,
    "This chip takes no work, and is not reset for its faults, until `ftbus node release --chip`.",
)  # fmt: skip
DEVICE_RELEASED = Kind(
    RESET_SPACE, "DEVICE_RELEASED", Severity.INFO, Note, CONTROLLERS,
    "Closes `DEVICE_ISOLATED`.",
)  # fmt: skip
JOB_BLAMED = Kind(
    RESET_SPACE, "JOB_BLAMED", Severity.WARNING, Blame, CONTROLLERS,
    "One code hit many chips of this job at once, so the job is taken for the cause. Those faults"
    " isolate no chip, and do not count towards the breaker.",
)  # fmt: skip
NODE_PARDONED = Kind(
    RESET_SPACE, "NODE_PARDONED", Severity.INFO, Note, OPERATORS,
    "An operator has released the node, so its repeated faults are counted from zero again."
    " Condition `pardon`.",
)  # fmt: skip
