"""These events are what agents say about their chips. Times in payloads are Unix seconds."""

from typing import Literal

from ftbus.events.catalog.kind import AGENTS, ANYONE, NPU_SPACE, OPERATORS, Kind, Note, Payload
from ftbus.events.event import OrderedNames, Role, Severity
from ftbus.events.models import Field

_SWITCH_SPACE = "ftb.switch.ascend"


class Level(OrderedNames):
    """A level says how a fault is to be handled. The names are MindCluster's, mildest first."""

    NOT_HANDLE = "NotHandleFault"
    SUB_HEALTH = "SubHealthFault"
    RESTART_REQUEST = "RestartRequest"
    RESTART_BUSINESS = "RestartBusiness"
    FREE_RESTART_NPU = "FreeRestartNPU"
    RESTART_NPU = "RestartNPU"
    PRE_SEPARATE_NPU = "PreSeparateNPU"
    SEPARATE_NPU = "SeparateNPU"
    MANUALLY_SEPARATE_NPU = "ManuallySeparateNPU"

    @property
    def severity(self) -> Severity:
        """The severity of an NPU_FAULT at this level."""
        if self in (Level.RESTART_NPU, Level.SEPARATE_NPU, Level.MANUALLY_SEPARATE_NPU):
            return Severity.FATAL
        if self is Level.NOT_HANDLE:
            return Severity.INFO
        return Severity.WARNING if self is Level.SUB_HEALTH else Severity.ERROR

    @property
    def aborts_job(self) -> bool:
        """Whether a fault at this level ends the ranks of the job that it hits."""
        return self is Level.RESTART_BUSINESS or self.severity is Severity.FATAL


class VirtualChip(Payload):
    """A virtual chip (vNPU) is a slice of a physical chip, which a container can be given."""

    id: int
    resource: str  # Huawei's resource name, such as Ascend910-5c.1cpu.16g
    name: str  # <resource>-<id>-<physical id>


class Chip(Payload):
    """This describes one physical chip of a node, as its driver reports it."""

    device: int  # the physical id
    logic_id: int
    card: int
    index_in_card: int = 0
    family: str  # 910, 910B, 910A3, 950, 310, 310B or 310P
    model: str = ""  # the chip's own name, such as 910B3
    product: str | None = None
    die_id: str | None = None
    ip: str | None = None
    super_pod: int | None = None
    sdid: int | None = None
    reset_group: tuple[int, ...]  # the physical ids that go down together, this one included
    vnpus: tuple[VirtualChip, ...] = ()
    cannot_reset: str | None = None  # why this agent cannot reset it, so no job is moved to try
    pci_address: str | None = None  # as in sysfs, such as 0000:c1:00.0


class Inventory(Payload):
    """An inventory lists a node's chips and other resources, and says whether it is ready."""

    chips: tuple[Chip, ...]  # a chip that has dropped stays listed, and has a fault
    # Only a "ready" node takes work, and is reset or counted. After maintenance it is
    # "verifying" until every chip has been read again.
    state: Literal["ready", "maintenance", "verifying"] = "ready"
    simulated: bool = False
    labels: dict[str, str] = Field(default_factory=dict)
    cores: int = 0
    memory_mb: int = 0
    runs_jobs_as: str | None = None  # None: this agent starts no commands
    # If it does: the id of the log to which it has given back the orders that it remembers. After a
    # restore this names an earlier log, and the built-in scheduler waits for the node.
    synced_log: str | None = None
    policy: str | None = None  # the hash of its fault policy, as `ftbus policy check` prints it
    version: str | None = None  # of ftbus; absent for 0.1.0
    lists_holders: bool | None = None  # True: it answers a drain with HOLDERS_LISTED
    runs_standbys: bool | None = None  # True: it can start the ranks of `job submit --recover`
    boot_id: str | None = None
    # What this agent can carry out: "reset" with no fault, "reboot", "power-cycle" and "burn-in".
    # No node is drained for a remedy that it does not list.
    remedies: tuple[str, ...] | None = None
    burn_in_s: float | None = None  # the longest that its burn-in may take
    replaced: tuple[int, ...] | None = None  # chips that have just been swapped, and need a burn-in
    at_most: str | None = None  # the worst impact that a NODE_FAULT of this node gets, if limited


class Fault(Payload):
    """This describes a code that is active on a chip, and the level that the policy gave it."""

    device: int
    code: str  # upper-case hex without 0x; a switch fault has MindCluster's bracketed form
    level: Level
    rule: str = ""  # why it has that level, for people
    description: str = ""
    track: Literal["chip", "network", "switch"] = "chip"
    die_id: str | None = None
    count: int = 1  # reports of this code while it has been open
    first: float | None = None  # when it opened: the same in all conditions of one episode
    last: float | None = None
    repeats: int = 1  # episodes within the window of the code's frequency rule
    # Set when a frequency rule asks for ManuallySeparateNPU. The agent leaves `level` alone: the
    # reset controller sees all nodes, and decides whether the chip or the job is to blame.
    isolate: bool = False
    isolate_for_s: float | None = None  # None: until a person releases it
    # True if the event's job and ranks come from the environment of a process that is not guarded.
    inferred: bool | None = None


class Recovery(Payload):
    """This says which code has gone from which chip, and why."""

    device: int
    code: str
    reason: Literal["cleared", "reset", "replaced", "forgotten"] = "cleared"


class ProbeFailure(Payload):
    """This says which chip the agent cannot read, and which driver call failed."""

    device: int | None = None  # None: the driver as a whole
    call: str = ""
    reason: str


class SwitchAlarm(Payload):
    """This holds the code of an alarm that a node's switch has raised."""

    code: str


class Injection(Payload):
    """An injection tells an agent to raise or clear a code on one of its simulated chips."""

    device: int
    code: str
    action: Literal["raise", "clear"] = "raise"
    survives: Literal["reset", "reboot", "power-cycle"] | None = None  # and every milder remedy


class MachineInjection(Payload):
    """This tells the agent of a simulated node what is to happen to its machine."""

    reboot: bool = False  # now, as if by hand
    next_reboot: Literal["works", "hangs", "is-ignored"] | None = None
    swap: int | None = None  # the chip that is replaced by a healthy one


NPU_INVENTORY = Kind(
    NPU_SPACE, "NPU_INVENTORY", Severity.INFO, Inventory, AGENTS,
    "A node's chips. Condition `inventory`.",
)  # fmt: skip
NPU_FAULT = Kind(
    NPU_SPACE, "NPU_FAULT", Severity.FATAL, Fault, AGENTS,
    "A code is active on a chip, and its level sets the severity. There is one condition for each "
    "chip, code and attempt that is hit. An idle chip's condition names no job.",
)  # fmt: skip
NPU_RECOVERED = Kind(
    NPU_SPACE, "NPU_RECOVERED", Severity.INFO, Recovery, AGENTS,
    "The code is gone. Closes each of its `NPU_FAULT` conditions.",
)  # fmt: skip
NPU_FAULT_SUPERSEDED = Kind(
    NPU_SPACE, "NPU_FAULT_SUPERSEDED", Severity.INFO, Note, AGENTS,
    "Closes the `NPU_FAULT` of an ended attempt or an idle chip. The fault is not over: another"
    " `NPU_FAULT` now reports it.",
)  # fmt: skip
NPU_PROBE_FAILED = Kind(
    NPU_SPACE, "NPU_PROBE_FAILED", Severity.WARNING, ProbeFailure, AGENTS,
    "A chip, or the driver, cannot be read: its health is unknown. Condition `probe/...`.",
)  # fmt: skip
NPU_PROBE_RESTORED = Kind(
    NPU_SPACE, "NPU_PROBE_RESTORED", Severity.INFO, Note, AGENTS,
    "Closes `NPU_PROBE_FAILED`.",
)  # fmt: skip
NPU_INJECT = Kind(
    NPU_SPACE, "NPU_INJECT", Severity.INFO, Injection, OPERATORS,
    "Raises or clears a code on a simulated chip. An agent with real chips ignores it.",
)  # fmt: skip
MACHINE_INJECT = Kind(
    NPU_SPACE, "MACHINE_INJECT", Severity.INFO, MachineInjection, OPERATORS,
    "Reboots a simulated node, or swaps one of its cards. An agent with real chips ignores it.",
    guarded_everywhere=False,
)  # fmt: skip
SWITCH_FAULT = Kind(
    _SWITCH_SPACE, "SWITCH_FAULT", Severity.WARNING, SwitchAlarm, ANYONE - {Role.LOCAL},
    "A site's collector opens this for a node. The agent then treats it as a fault of each chip.",
)  # fmt: skip
