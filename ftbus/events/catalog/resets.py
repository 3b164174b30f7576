"""The reset handshake. Times in payloads are Unix seconds on the bus."""

from ftbus.events.catalog.kind import AGENTS, CONTROLLERS, ORDER, RESET_SPACE, Kind, Note, Payload
from ftbus.events.event import Severity


class Target(Payload):
    """A fault that a reset is to mend."""

    device: int
    code: str
    die_id: str | None = None


class ResetRequest(Payload):
    devices: tuple[int, ...]
    faults: tuple[Target, ...]
    evacuate: bool = True  # False: wait until the group is idle


class ResetOrder(Payload):
    devices: tuple[int, ...]
    faults: tuple[Target, ...]
    start_by: float  # the node refuses the order after this
    deadline: float  # and answers by this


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


class Isolation(Payload):
    device: int
    die_id: str | None = None
    reason: str


RESET_PLANNED = Kind(
    RESET_SPACE, "RESET_PLANNED", Severity.INFO, ResetRequest, CONTROLLERS,
    "The reset that the controller would request with `--act`. Nothing obeys it.",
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
RESET_CLOSED = Kind(
    RESET_SPACE, "RESET_CLOSED", Severity.INFO, Note, CONTROLLERS,
    "Closes a plan, a request, an order or a result.",
)  # fmt: skip
DEVICE_ISOLATED = Kind(
    RESET_SPACE, "DEVICE_ISOLATED", Severity.ERROR, Isolation, CONTROLLERS,
    "No work and no resets for this chip until `ftbus node release`.",
)  # fmt: skip
DEVICE_RELEASED = Kind(
    RESET_SPACE, "DEVICE_RELEASED", Severity.INFO, Note, CONTROLLERS,
    "Closes `DEVICE_ISOLATED`.",
)  # fmt: skip
