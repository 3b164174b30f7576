"""These events are what schedulers say about jobs and nodes.

An attempt is one run of a job, from a start to an end or a move. Times in payloads are Unix seconds
on the bus.
"""

from typing import Annotated, Literal

from ftbus.events.catalog.bus import Page
from ftbus.events.catalog.kind import (
    AGENTS,
    CONTROLLERS,
    OPERATORS,
    ORDER,
    SCHEDULER_SPACE,
    Kind,
    Note,
    Payload,
)
from ftbus.events.event import Event, Role, Severity
from ftbus.events.models import Field

# Holds that others must know by name. A scheduler names its own as it likes, under "hold/".
OPERATOR_HOLD = "hold/operator"  # an operator's further holds are "hold/operator/ID"
FOREIGN_HOLD = "hold/foreign"  # someone else's drain or cordon, as the back end sees it

_Count = Annotated[int, Field(ge=0, lt=2**40)]


class Hold(Payload):
    """A hold keeps new work off a node, or off some of its chips."""

    reason: str
    devices: tuple[int, ...] | None = None  # None: the whole node
    maintenance: bool = False
    drain: bool | None = None  # True: the jobs that are there must checkpoint and leave
    lasts_s: Annotated[float, Field(gt=0, lt=2**32)] | None = None  # None: until it is released


class Seat(Payload):
    """A seat is one chip that a job was given, with its rank and its vNPU where they are known."""

    device: int
    rank: int | None = None
    vnpu: int | None = None


class Allocation(Payload):
    """An allocation lists the chips that one attempt of a job has on one node."""

    seats: tuple[Seat, ...]


class Evacuation(Payload):
    """This says why a healthy job must checkpoint and leave, and by when."""

    reason: str
    deadline: float  # ranks that are still there by then are ended


class Move(Payload):
    """This says why an attempt is ended so that its job can run again elsewhere."""

    reason: str
    why: Literal["fault", "unreachable", "evacuation", "failure"]  # only "failure" spends a retry
    nodes: tuple[str, ...] = ()  # where the trouble was when the move began; at most 64
    restarts: _Count | None = None  # as in `Wait`; set only if no fault explains this move


class Drained(Payload):
    """This confirms that no job is left on a group of chips, or on a whole node."""

    devices: tuple[int, ...]
    request: str  # the id of the request or the operator's hold that it answers
    whole_node: bool | None = None  # True: not even a job that uses no chip is left


CHIPS_ALLOCATED = Kind(
    SCHEDULER_SPACE, "CHIPS_ALLOCATED", Severity.INFO, Allocation, ORDER,
    "A job attempt has these chips of a node. One condition for each attempt and node.",
)  # fmt: skip
CHIPS_FREED = Kind(
    SCHEDULER_SPACE, "CHIPS_FREED", Severity.INFO, Note, CONTROLLERS,
    "Closes `CHIPS_ALLOCATED`.",
)  # fmt: skip
JOB_EVACUATE = Kind(
    SCHEDULER_SPACE, "JOB_EVACUATE", Severity.WARNING, Evacuation, CONTROLLERS,
    "Asks a healthy attempt to checkpoint and leave by a deadline.",
)  # fmt: skip
JOB_MOVING = Kind(
    SCHEDULER_SPACE, "JOB_MOVING", Severity.INFO, Move, ORDER,
    "The scheduler is about to end this attempt and have the job run again.",
)  # fmt: skip
JOB_RESCHEDULED = Kind(
    SCHEDULER_SPACE, "JOB_RESCHEDULED", Severity.WARNING, Move, CONTROLLERS,
    "This attempt is over, and the job will run again. Closes `JOB_MOVING`.",
)  # fmt: skip
MOVE_PLANNED = Kind(
    SCHEDULER_SPACE, "MOVE_PLANNED", Severity.INFO, Move, CONTROLLERS,
    "The move or evacuation that a scheduler would make with `--act`. It is only a report.",
)  # fmt: skip
JOB_STATE_UNKNOWN = Kind(
    SCHEDULER_SPACE, "JOB_STATE_UNKNOWN", Severity.WARNING, Note, CONTROLLERS,
    "A node of this attempt is silent, so its ranks there may or may not be running.",
    guarded_everywhere=False,
)  # fmt: skip
SCHEDULING_CLOSED = Kind(
    SCHEDULER_SPACE, "SCHEDULING_CLOSED", Severity.INFO, Note, CONTROLLERS | {Role.AGENT},
    "Closes a plan, a warning, an evacuation, a needless move, or an attempt's other records.",
)  # fmt: skip
SCHEDULER_WARNING = Kind(
    SCHEDULER_SPACE, "SCHEDULER_WARNING", Severity.WARNING, Page, CONTROLLERS,
    "The scheduler cannot read its cluster manager, or match its nodes with the agents.",
    guarded_everywhere=False,
)  # fmt: skip
HOLD_PLANNED = Kind(
    SCHEDULER_SPACE, "HOLD_PLANNED", Severity.INFO, Hold, CONTROLLERS,
    "The hold that a scheduler would make with `--act`. It is only a report.",
)  # fmt: skip
NODE_HELD = Kind(
    SCHEDULER_SPACE, "NODE_HELD", Severity.WARNING, Hold, CONTROLLERS,
    "These chips take no new work. Each reason is its own condition, `hold/...`.",
)  # fmt: skip
GROUP_DRAINED = Kind(
    SCHEDULER_SPACE, "GROUP_DRAINED", Severity.INFO, Drained, CONTROLLERS,
    "A reset group or a whole node is held, and no job is on it. Open as long as its request.",
)  # fmt: skip
NODE_RELEASED = Kind(
    SCHEDULER_SPACE, "NODE_RELEASED", Severity.INFO, Note, CONTROLLERS,
    "Closes `NODE_HELD` and `GROUP_DRAINED`.",
)  # fmt: skip


# The built-in scheduler.

_Argument = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Variable = Annotated[str, Field(pattern=r"^[^\x00=]+$")]
# A number of chips, or a percentage of the parent's, such as "60%".
_Share = _Count | Annotated[str, Field(pattern=r"^(100|[0-9]{1,2}(\.[0-9]+)?)%$")]

DEFAULT = "default"  # the queue, and the partition of a node with no `partition` label
MOST_SPARES = 1024
LOST_STATUS = -100  # in place of an exit status: never started, or gone with its node


class Resources(Payload):
    """This is an amount of chips, processor cores and memory."""

    chips: _Count = 0
    cores: _Count = 0
    memory_mb: _Count = 0


class Need(Payload):
    """A need asks for `count` ranks of one size, which are placed all together or not at all."""

    count: Annotated[int, Field(ge=1, le=2**17)]
    each: Resources = Resources(chips=1)
    labels: dict[str, str] = Field(default_factory=dict)  # that every node must have
    hosts: tuple[str, ...] = ()  # preferred, then `racks`, then any
    racks: tuple[str, ...] = ()
    strict: bool = False  # nowhere but `hosts` and `racks`
    avoid: tuple[str, ...] = ()  # hosts and racks
    spread: str | None = None  # a label, over whose values the ranks are spread and not packed
    weights: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)  # by value


class Launch(Payload):
    """This is the command that each rank runs, with its working folder and added variables."""

    command: Annotated[tuple[_Argument, ...], Field(min_length=1)]
    folder: _Argument = "/"
    environment: dict[_Variable, _Argument] = Field(default_factory=dict)
    recover: bool | None = None  # True: each rank runs under `ftbus run --recover`


class Origin(Payload):
    """An origin identifies the JOB_SUBMITTED with which a job began, in whichever log."""

    id: str
    seq: int
    user: str
    time: Annotated[float, Field(ge=0, lt=2**37)]


class Submission(Payload):
    """A submission describes a job to the built-in scheduler: its queue, needs and command."""

    queue: str = DEFAULT
    partition: str = DEFAULT
    priority: int = 0  # higher goes first
    retries: _Count = 0
    need: Need | None = None  # with no `need` or `launch`, a client asks for containers as it goes
    launch: Launch | None = None
    coordinator: Resources = Resources()  # what that client itself uses
    origin: Origin | None = None  # set if this stands in for a submission that a restore has lost
    # With `launch.recover`: for how many of the job's reset groups standbys are kept.
    spares: Annotated[int, Field(ge=0, le=MOST_SPARES)] | None = None


def origin_of(submitted: Event, submission: Submission) -> Origin:
    """Return a job's origin. Only a controller is believed about who submitted it."""
    user = submitted.user or ""
    if (origin := submission.origin) is None:
        stored = submitted.stored.timestamp()
        return Origin(id=submitted.id, seq=submitted.seq, user=user, time=stored)
    return origin if submitted.role == Role.CONTROLLER else origin.model_copy(update={"user": user})


class Wait(Payload):
    """This says why a job is not placed yet, and what is being reserved for it meanwhile."""

    reason: str
    failures: int = 0  # retries spent
    reserved: Resources = Resources()
    restarts: _Count | None = None  # those that spent no retry, though no fault was on record
    not_before: float | None = None  # the end of its back-off after such a restart
    last_end: str | None = None  # why the job's last attempt ended


class Block(Payload):
    """A block is a part of a placement: hosts on which the ranks have the same chips.

    Ranks are numbered through the blocks, their hosts and their `devices`, in that order.
    """

    hosts: str  # a host list, such as n[001-128]
    devices: tuple[tuple[int, ...], ...]  # the chips of each rank, alike on each of the hosts


class Grant(Payload):
    """A grant says where an attempt's ranks are placed, and at which address they meet."""

    placement: tuple[Block, ...] = ()
    failures: int = 0  # retries spent
    address: str = ""  # MASTER_ADDR
    port: int = 0
    restarts: _Count | None = None  # as in `Wait`
    reason: str | None = None  # why preferred hosts or racks were not used

    @property
    def why_here(self) -> str:
        """The reason, worded for a later reader: it held at the start, and may not hold now."""
        return f'started here because, at the time, "{self.reason}"' if self.reason else ""


class Outcome(Payload):
    """An outcome says how a job ended."""

    state: Literal["succeeded", "failed", "killed"]
    reason: str = ""
    status: int | None = None  # of the rank that failed first
    rank: int | None = None  # that rank


# How an attempt ended: with its job, or alone. For a client's grant, "moved" means taken back.
AttemptEnd = Outcome | Literal["moved"]


class ContainerRequest(Payload):
    """With this, a client that runs its own job asks the scheduler for containers.

    A container is the resources of one rank. The client publishes the request again to activate its
    containers, or to release some of them.
    """

    need: Need
    priority: int = 0
    active: bool = False
    launch: Launch | None = None  # None: once active, the containers are only held
    released: tuple[int, ...] = ()  # by rank
    granted: Grant | None = None  # after a restore: the grant that the client already holds


class JobCopy(Payload):
    """This is all that a scheduler needs to take up an attempt that its store has lost.

    The command is left out, since the order that carries the copy has it already.
    """

    origin: Origin
    submission: Submission
    request: ContainerRequest | None = None  # for a client's grant
    grant: Grant


class RankOrder(Payload):
    """This tells one node's agent which ranks of an attempt to run, and on which chips.

    A number from `world_size` up is a standby's. In orders and reports, a process keeps the number
    that it was started with, whichever rank it takes.
    """

    launch: Launch
    devices: dict[int, tuple[int, ...]]  # by rank
    each: Resources
    world_size: int
    address: str
    port: int
    stop: tuple[int, ...] = ()  # the ranks that must be ended
    log: str | None = None  # ranks are started only while the bus has the log with this id
    job: JobCopy | None = None  # left out if the order would be too large with it
    end: AttemptEnd | None = None  # set once the attempt is over
    orphan: bool | None = None  # no job has these ranks; with no `end`, they are left to run
    replaced: tuple[int, ...] | None = None  # the processes whose ranks standbys have taken


class OrderClosed(Note):
    """This is the payload of a SCHEDULING_CLOSED that closes an order."""

    end: AttemptEnd | None = None


class RememberedOrder(Payload):
    """This is an order as its node last knew it, from an earlier log."""

    order: RankOrder
    running: bool  # some of its ranks


class Takeover(Payload):
    """This says which rank a standby has taken, and when."""

    rank: int
    time: float


class RankReport(Payload):
    """This gives the exit status of each rank that a node was ordered to run."""

    statuses: dict[int, int | None]  # by rank; None while it runs
    finished: tuple[int, ...] = ()  # the ranks that exited with 0 before anything stopped them
    takeovers: dict[int, Takeover] | None = None  # by the standby's number


class LogRequest(Payload):
    """This asks for a rank's output, from an offset onwards."""

    rank: _Count
    offset: int  # in bytes; below 0, from the end


class LogPart(Payload):
    """This is one piece of a rank's output, or the reason why it cannot be read."""

    offset: int
    size: int  # of the whole log
    base64: str = ""
    error: str = ""


class Bounds(Payload):
    """Bounds give the share that a queue is guaranteed, and the most that it may use."""

    guarantee: _Share = 0
    ceiling: _Share = "100%"


class Queue(Bounds):
    """This holds the settings of one queue. docs/scheduler.md describes each."""

    partitions: dict[str, Bounds] = Field(default_factory=dict)  # only those that differ
    stopped: bool = False
    coordinator_percent: Annotated[float, Field(ge=0, le=100)] = 10
    minimum_user_percent: Annotated[float, Field(ge=0, le=100)] = 100
    user_limit_factor: Annotated[float, Field(gt=0, le=1e6)] = 1
    user_weights: dict[str, Annotated[float, Field(gt=0, le=1e6)]] = Field(default_factory=dict)


class Queues(Payload):
    """This holds all the queues of the built-in scheduler, by name."""

    queues: dict[str, Queue]  # "a/b" is a child of "a"
    log: str | None = None  # the id of the log that the scheduler works in
    since: float | None = None  # when a scheduler first worked in that log


JOB_SUBMITTED = Kind(
    SCHEDULER_SPACE, "JOB_SUBMITTED", Severity.INFO, Submission, CONTROLLERS,
    "A job for the built-in scheduler. Condition `job/NAME`, open until it finishes.",
)  # fmt: skip
JOB_WAITING = Kind(
    SCHEDULER_SPACE, "JOB_WAITING", Severity.INFO, Wait, ORDER,
    "Why an attempt, or a request for containers, is not placed yet.",
)  # fmt: skip
JOB_STARTED = Kind(
    SCHEDULER_SPACE, "JOB_STARTED", Severity.INFO, Grant, ORDER,
    "An attempt has all its chips, or a client's job is admitted. Condition `attempt/NAME`.",
)  # fmt: skip
JOB_STOPPING = Kind(
    SCHEDULER_SPACE, "JOB_STOPPING", Severity.INFO, Outcome, CONTROLLERS,
    "The job is to finish with this outcome, once its ranks have been ended.",
)  # fmt: skip
JOB_FINISHED = Kind(
    SCHEDULER_SPACE, "JOB_FINISHED", Severity.INFO, Outcome, CONTROLLERS,
    "The job has succeeded, failed or been killed. Closes `JOB_SUBMITTED`.",
)  # fmt: skip
JOB_HEARTBEAT = Kind(
    SCHEDULER_SPACE, "JOB_HEARTBEAT", Severity.INFO, Note, CONTROLLERS,
    "The client that created the job is still there.",
)  # fmt: skip
CONTAINERS_REQUESTED = Kind(
    SCHEDULER_SPACE, "CONTAINERS_REQUESTED", Severity.INFO, ContainerRequest, CONTROLLERS,
    "A client asks for containers. To activate or release them, it publishes the request again.",
)  # fmt: skip
CONTAINERS_GRANTED = Kind(
    SCHEDULER_SPACE, "CONTAINERS_GRANTED", Severity.INFO, Grant, ORDER,
    "All the containers of one request. They are one attempt of the job.",
)  # fmt: skip
CONTAINERS_LOST = Kind(
    SCHEDULER_SPACE, "CONTAINERS_LOST", Severity.ERROR, Note, ORDER,
    "A grant is taken back: after a fault, for a reset, or because it was never activated.",
)  # fmt: skip
RANKS_ORDERED = Kind(
    SCHEDULER_SPACE, "RANKS_ORDERED", Severity.INFO, RankOrder, ORDER,
    "Tells a node to run these ranks of an attempt, once each, or to end them.",
)  # fmt: skip
RANKS_REPORTED = Kind(
    SCHEDULER_SPACE, "RANKS_REPORTED", Severity.INFO, RankReport, AGENTS,
    "Which of the ordered ranks run, and how the others ended.",
)  # fmt: skip
ORDER_REMEMBERED = Kind(
    SCHEDULER_SPACE, "ORDER_REMEMBERED", Severity.INFO, RememberedOrder, AGENTS,
    "After a restore or a wipe, a node gives the scheduler an order that it had been given.",
    guarded_everywhere=False,
)  # fmt: skip
LOG_REQUESTED = Kind(
    SCHEDULER_SPACE, "LOG_REQUESTED", Severity.INFO, LogRequest, OPERATORS,
    "Asks a node for part of a rank's output.",
)  # fmt: skip
LOG_SENT = Kind(
    SCHEDULER_SPACE, "LOG_SENT", Severity.INFO, LogPart, AGENTS,
    "Answers `LOG_REQUESTED`.",
)  # fmt: skip
QUEUES_CONFIGURED = Kind(
    SCHEDULER_SPACE, "QUEUES_CONFIGURED", Severity.INFO, Queues, ORDER,
    "The built-in scheduler's queues. Condition `queues`.",
)  # fmt: skip
