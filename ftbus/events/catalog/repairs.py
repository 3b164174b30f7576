"""These events are how a whole node is rebooted, power-cycled or burnt in.

They follow a reset's handshake. The reset controller publishes REPAIR_REQUESTED, and the scheduler
answers with GROUP_DRAINED once the node is empty. The controller then publishes REPAIR_ORDERED.
The node's agent answers with REPAIR_REFUSED, or with REPAIR_ACCEPTED and later REPAIR_DONE or
REPAIR_FAILED. RESET_CLOSED ends these conditions too. Times are Unix seconds on the bus.
"""

from typing import Annotated, Literal

from ftbus.events.catalog.kind import (
    AGENTS,
    CONTROLLERS,
    DAEMONS,
    OPERATORS,
    ORDER,
    RESET_SPACE,
    Kind,
    Note,
    Payload,
)
from ftbus.events.catalog.resets import Obstacle
from ftbus.events.event import Severity
from ftbus.events.models import Field

NodeRemedy = Literal["reboot", "power-cycle", "burn-in"]

# Controllers copy these from one event into another, which must stay within an event's size.
LONGEST_TEXT = 500
LONGEST_OUTPUT = 2000
MOST_TARGETS = 8
_Text = Annotated[str, Field(max_length=LONGEST_TEXT)]
_Output = Annotated[str, Field(max_length=LONGEST_OUTPUT)]


class RepairTarget(Payload):
    """This names one fault that a repair is about: a chip's code, or a fault of the node."""

    code: str  # empty for a chip's isolation
    device: int | None = None
    component: str = ""  # only a fault of the node has one


_Targets = Annotated[tuple[RepairTarget, ...], Field(max_length=MOST_TARGETS)]


class RepairAsk(Payload):
    """With this, an operator asks for a remedy that no fault has to call for."""

    remedy: Literal["reset", "reboot", "burn-in"]
    reason: _Text = ""
    devices: tuple[int, ...] = ()  # for a reset: the chips of one reset group
    boot_id: str | None = None  # a node that has booted since then is not rebooted again


class RepairAnswer(Note):
    """This says what came of an operator's request."""

    outcome: Literal["done", "failed", "declined", "withdrawn"]
    output: _Output = ""  # the end of what a failed command printed


class RepairRequest(Payload):
    """This names a remedy for which the whole node must be drained, and says what it is for."""

    remedy: NodeRemedy
    purpose: _Text = ""  # for people, such as "80E18005 on chip 3 outlived its resets"
    faults: _Targets = ()
    evacuate: bool = True  # False: wait until the node is idle
    boot_id: str | None = None  # the boot that it is for
    asked: str | None = None  # the id of the REPAIR_ASKED that it serves
    since: float | None = None  # when the latest of the faults began


class RepairPlan(RepairRequest):
    """A plan is a repair that has not been requested, with what stands in its way."""

    obstacle: Obstacle | None = None  # None: it would be done now, with --act
    reason: str = ""
    until: float | None = None  # when the obstacle ends by itself


class RepairOrder(Payload):
    """An order tells a node's agent which remedy to carry out, in which boot, and by when."""

    remedy: NodeRemedy
    boot_id: str  # the node refuses the order in any other boot
    faults: _Targets = ()
    start_by: float  # nothing is begun after this time
    deadline: float  # the node answers by this time
    request: str  # the id of the REPAIR_REQUESTED, which must still be open
    asked: str | None = None  # as in that request
    since: float | None = None  # the same


class RepairProgress(Payload):
    """This says that an order is about to be carried out."""

    order: str  # the id of the REPAIR_ORDERED
    remedy: NodeRemedy


class RepairResult(Payload):
    """This is the answer to one order. The event's name says how the repair ended."""

    order: str  # the id of the REPAIR_ORDERED
    remedy: NodeRemedy
    reason: _Text = ""
    boot_id: str | None = None  # the node's, as it answers; a new one proves a reboot
    output: _Output = ""  # the end of what a failed command printed
    took_s: float | None = None


class RepairAttempt(Payload):
    """An attempt records one order that was carried out, or may have been, and how it ended."""

    remedy: NodeRemedy
    at: float  # when it ended
    done: bool
    reason: _Text = ""
    output: _Output = ""
    faults: _Targets = ()
    boot_id: str = ""  # this and the next two are the order's
    asked: str | None = None
    since: float | None = None


class RepairStall(Payload):
    """This records a request that was given up: the node was not drained, or kept refusing."""

    remedy: NodeRemedy
    request: str
    at: float
    reason: _Text


class RepairHistory(Payload):
    """This holds a node's recent repairs, and what it must still go through to take work."""

    attempts: tuple[RepairAttempt, ...] = ()  # the oldest first
    order: str | None = None  # the id of the last order that was counted
    stall: RepairStall | None = None
    # A reboot or power cycle that was begun, and that no new boot has followed. It may yet happen,
    # so the node is held for as long as it has that boot id.
    unfinished: RepairAttempt | None = None
    # Problems that need a person. The node is held for a burn-in as soon as one of them is over.
    awaited: _Targets = ()
    burn_in_due: _Text | None = None  # why; the node is held until then
    burn_in_failed: RepairAttempt | None = None  # the node is held until one passes


REPAIR_ASKED = Kind(
    RESET_SPACE, "REPAIR_ASKED", Severity.INFO, RepairAsk, OPERATORS,
    "An operator asks for a reset, a reboot or a burn-in. Condition `asked/...`.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_ANSWERED = Kind(
    RESET_SPACE, "REPAIR_ANSWERED", Severity.INFO, RepairAnswer, CONTROLLERS,
    "Closes `REPAIR_ASKED`, with its outcome.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_PLANNED = Kind(
    RESET_SPACE, "REPAIR_PLANNED", Severity.INFO, RepairPlan, CONTROLLERS,
    "The repair that the controller would request if it had `--act`, and `--remedies` named the"
    " remedy. It is only a report.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_DEFERRED = Kind(
    RESET_SPACE, "REPAIR_DEFERRED", Severity.INFO, RepairPlan, CONTROLLERS,
    "Why an acting controller has not yet requested a repair. It is only a report.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_REQUESTED = Kind(
    RESET_SPACE, "REPAIR_REQUESTED", Severity.WARNING, RepairRequest, ORDER,
    "Asks the scheduler to hold and drain the whole node. Open until the repair is over.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_ORDERED = Kind(
    RESET_SPACE, "REPAIR_ORDERED", Severity.WARNING, RepairOrder, ORDER,
    "Tells the node to check again and to go through the remedy, once.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_ACCEPTED = Kind(
    RESET_SPACE, "REPAIR_ACCEPTED", Severity.INFO, RepairProgress, AGENTS,
    "The node has checked the order, and has it on disk. After this, a rebooting node's silence "
    "is expected until the order's deadline.",
    guarded_everywhere=False,
)  # fmt: skip
POWER_CYCLE_STARTED = Kind(
    RESET_SPACE, "POWER_CYCLE_STARTED", Severity.WARNING, RepairProgress, ORDER,
    "The controller is about to call the node's BMC. Only the copy that stored this event does.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_DONE = Kind(
    RESET_SPACE, "REPAIR_DONE", Severity.INFO, RepairResult, AGENTS,
    "The node has a new boot id and the order's faults are gone, or its burn-in has passed.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_FAILED = Kind(
    RESET_SPACE, "REPAIR_FAILED", Severity.ERROR, RepairResult, DAEMONS,
    "The remedy was tried, or may have been, and did not mend the node; or its burn-in failed.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_REFUSED = Kind(
    RESET_SPACE, "REPAIR_REFUSED", Severity.WARNING, RepairResult, DAEMONS,
    "A check forbade the remedy, or a burn-in was stopped. It counts against no budget.",
    guarded_everywhere=False,
)  # fmt: skip
REPAIR_RECORDED = Kind(
    RESET_SPACE, "REPAIR_RECORDED", Severity.INFO, RepairHistory, CONTROLLERS,
    "What has been tried on a node, and whether it needs a burn-in. Open until none of that"
    " counts any more.",
    guarded_everywhere=False,
)  # fmt: skip
