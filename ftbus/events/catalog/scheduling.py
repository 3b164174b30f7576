"""What schedulers say about jobs and nodes. Times in payloads are Unix seconds on the bus."""

from typing import Literal

from ftbus.events.catalog.kind import CONTROLLERS, ORDER, SCHEDULER_SPACE, Kind, Note, Payload
from ftbus.events.event import Role, Severity

# Holds that others must know by name. A scheduler names its own as it likes, under "hold/".
OPERATOR_HOLD = "hold/operator"
FOREIGN_HOLD = "hold/foreign"  # someone else's drain or cordon, as the back end sees it


class Hold(Payload):
    reason: str
    devices: tuple[int, ...] | None = None  # None: the whole node
    maintenance: bool = False


class Seat(Payload):
    device: int
    rank: int | None = None
    vnpu: int | None = None


class Allocation(Payload):
    seats: tuple[Seat, ...]


class Evacuation(Payload):
    reason: str
    deadline: float  # ranks that are still there by then are ended


class Move(Payload):
    reason: str
    why: Literal["fault", "unreachable", "evacuation", "failure"]  # only "failure" spends a retry
    nodes: tuple[str, ...] = ()  # where the trouble was when the move began; at most 64


class Drained(Payload):
    devices: tuple[int, ...]
    request: str  # the id of the RESET_REQUESTED that it answers


CHIPS_ALLOCATED = Kind(
    SCHEDULER_SPACE, "CHIPS_ALLOCATED", Severity.INFO, Allocation, ORDER,
    "A job attempt has these chips of a node. One condition for each job and node.",
)  # fmt: skip
CHIPS_FREED = Kind(
    SCHEDULER_SPACE, "CHIPS_FREED", Severity.INFO, Note, CONTROLLERS,
    "Closes `CHIPS_ALLOCATED`.",
)  # fmt: skip
JOB_EVACUATE = Kind(
    SCHEDULER_SPACE, "JOB_EVACUATE", Severity.WARNING, Evacuation, CONTROLLERS,
    "Asks a healthy attempt to checkpoint and leave by a deadline. Condition `evacuate/JOB`.",
)  # fmt: skip
JOB_MOVING = Kind(
    SCHEDULER_SPACE, "JOB_MOVING", Severity.INFO, Move, ORDER,
    "The scheduler is about to end this attempt and have the job run again. Condition `move/JOB`.",
)  # fmt: skip
JOB_RESCHEDULED = Kind(
    SCHEDULER_SPACE, "JOB_RESCHEDULED", Severity.WARNING, Move, CONTROLLERS,
    "This attempt is over, and the job will run again. Closes `JOB_MOVING`.",
)  # fmt: skip
MOVE_PLANNED = Kind(
    SCHEDULER_SPACE, "MOVE_PLANNED", Severity.INFO, Move, CONTROLLERS,
    "The move or evacuation that a scheduler would make with `--act`. Nothing obeys it.",
)  # fmt: skip
SCHEDULING_CLOSED = Kind(
    SCHEDULER_SPACE, "SCHEDULING_CLOSED", Severity.INFO, Note, CONTROLLERS | {Role.AGENT},
    "Closes a plan, an evacuation, a move that is not needed, or an attempt's other records.",
)  # fmt: skip
HOLD_PLANNED = Kind(
    SCHEDULER_SPACE, "HOLD_PLANNED", Severity.INFO, Hold, CONTROLLERS,
    "The hold that a scheduler would make with `--act`. Nothing obeys it.",
)  # fmt: skip
NODE_HELD = Kind(
    SCHEDULER_SPACE, "NODE_HELD", Severity.WARNING, Hold, CONTROLLERS,
    "No new work on these chips. Each reason is its own condition, `hold/...`.",
)  # fmt: skip
GROUP_DRAINED = Kind(
    SCHEDULER_SPACE, "GROUP_DRAINED", Severity.INFO, Drained, CONTROLLERS,
    "A reset group is held, and no job is on it. Open for as long as its request.",
)  # fmt: skip
NODE_RELEASED = Kind(
    SCHEDULER_SPACE, "NODE_RELEASED", Severity.INFO, Note, CONTROLLERS,
    "Closes `NODE_HELD` and `GROUP_DRAINED`.",
)  # fmt: skip
