"""The reset handshake. Times in payloads are Unix seconds on the bus."""

from typing import Literal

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
]


class Target(Payload):
    """A fault that a reset is to mend."""

    device: int
    code: str
    die_id: str | None = None
    job: str | None = None  # the job that may have caused it
    since: float = 0.0  # when it began


class ResetRequest(Payload):
    devices: tuple[int, ...]
    faults: tuple[Target, ...]
    evacuate: bool = True  # False: wait until the group is idle


class ResetPlan(ResetRequest):
    obstacle: Obstacle | None = None  # None: nothing but the lack of --act
    reason: str = ""
    until: float | None = None  # when the obstacle ends by itself
    idle_since: float | None = None  # when a RestartBusiness fault's processes had ended


class ResetOrder(Payload):
    devices: tuple[int, ...]
    faults: tuple[Target, ...]
    start_by: float  # the node refuses the order after this
    deadline: float  # and answers by this
    request: str = ""  # the id of the RESET_REQUESTED, which must still be open


class Holder(Payload):
    device: int
    pid: int | None = None
    command: str = ""


class ResetResult(Payload):
    order: str  # the id of the RESET_ORDERED
    devices: tuple[int, ...]
    reason: str = ""
    holders: tuple[Holder, ...] = ()
    took_s: float | None = None


class Charge(Payload):
    """One reset, as it counts against the budget of one chip."""

    fault: Target
    at: float
    mended: bool
    spared: bool = False  # the fault was its job's, so it does not count


class Stall(Payload):
    """A request that ended because the group was not drained, or the node kept refusing."""

    request: str
    at: float
    reason: str
    faults: tuple[Target, ...]


class ResetHistory(Payload):
    devices: tuple[int, ...]
    charges: tuple[Charge, ...] = ()
    order: str | None = None  # the last one that was counted
    ended: float | None = None  # and when; the cool-down runs from here
    stall: Stall | None = None


class Isolation(Payload):
    device: int
    die_id: str | None = None
    reason: str
    # "kept" is --keep-held: the chip takes no work, but is still reset.
    rule: Literal["repeats", "budget", "kept"] = "repeats"
    fault: Target | None = None
    lasts_s: float | None = None  # None: until a person releases it


class IsolationPlan(Isolation):
    obstacle: Obstacle | None = None  # None: nothing but the lack of --act


class Blame(Payload):
    """It covers this code's faults that began from `since` to `until`, in the job or in none."""

    code: str
    chips: int  # as many as had been seen when the job was blamed
    nodes: int
    since: float
    until: float


RESET_PLANNED = Kind(
    RESET_SPACE, "RESET_PLANNED", Severity.INFO, ResetPlan, CONTROLLERS,
    "The reset that the controller would request with `--act`: now, or once its `obstacle` is "
    "gone. Nothing obeys it.",
)  # fmt: skip
RESET_DEFERRED = Kind(
    RESET_SPACE, "RESET_DEFERRED", Severity.INFO, ResetPlan, CONTROLLERS,
    "Why an acting controller has not requested a reset that a fault calls for. Nothing obeys it.",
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
    "What counts against a group's budgets and cool-down. Open until all of it has lapsed.",
)  # fmt: skip
RESET_CLOSED = Kind(
    RESET_SPACE, "RESET_CLOSED", Severity.INFO, Note, CONTROLLERS,
    "Closes any condition of this space but `DEVICE_ISOLATED`.",
)  # fmt: skip
ISOLATION_PLANNED = Kind(
    RESET_SPACE, "ISOLATION_PLANNED", Severity.INFO, IsolationPlan, CONTROLLERS,
    "The chip that the controller would isolate with `--act`. Nothing obeys it.",
)  # fmt: skip
ISOLATION_DEFERRED = Kind(
    RESET_SPACE, "ISOLATION_DEFERRED", Severity.INFO, IsolationPlan, CONTROLLERS,
    "Why an acting controller has not yet isolated a chip. Nothing obeys it.",
)  # fmt: skip
DEVICE_ISOLATED = Kind(
    RESET_SPACE, "DEVICE_ISOLATED", Severity.ERROR, Isolation, CONTROLLERS,
    "No work for this chip, and no reset for its faults, until `ftbus node release`.",
)  # fmt: skip
DEVICE_RELEASED = Kind(
    RESET_SPACE, "DEVICE_RELEASED", Severity.INFO, Note, CONTROLLERS,
    "Closes `DEVICE_ISOLATED`.",
)  # fmt: skip
JOB_BLAMED = Kind(
    RESET_SPACE, "JOB_BLAMED", Severity.WARNING, Blame, CONTROLLERS,
    "One code hit many chips of this job at once, so it counts against no chip and no breaker.",
)  # fmt: skip
NODE_PARDONED = Kind(
    RESET_SPACE, "NODE_PARDONED", Severity.INFO, Note, OPERATORS,
    "An operator released the node, so its earlier repeats no longer count. Condition `pardon`.",
)  # fmt: skip
