"""What a problem is: how far it reaches, what it does to jobs, and what mends it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from ftbus import codes
from ftbus.events.catalog.node import Impact, NodeFault, Remedy
from ftbus.events.catalog.npu import Fault, Level
from ftbus.events.event import Event

_NEVER_A_JOBS_FAULT = frozenset(
    codes.format_code(each)
    for each in (codes.CARD_DROP, codes.UB_PORT_DOWN, codes.UB_CHIP_CUT_OFF, codes.UB_NODE_DEGRADED)
)

_CHECKS = "check/"  # how the codes of a site's check scripts begin

INFERRED = "inferred"  # the payload field that `is_inferred` reads


def is_inferred(event: Event) -> bool:
    """Whether the event's job was read from the environment of a process on the faulty chip.

    Any user can put any name there, and two jobs can share one. So it is for people to read, and
    no job may be ended, moved or blamed because of it.
    """
    return event.payload.get(INFERRED) is True


class Scope(StrEnum):
    """The chips that a problem keeps from new work, if its impact is `hold` or worse."""

    CHIP = "chip"
    GROUP = "group"  # the chip, and the others that are reset together with it
    NODE = "node"


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that is wrong with a node's hardware, as one event reports it.

    The agent publishes a fault once for each job attempt that it hits, so several problems can
    stand for one fault. They have the same `episode`.
    """

    event: Event  # names the node, and the job and ranks that are hit
    # A "fault" is whatever a source has found wrong. After a failed "probe" the chip's health is
    # unknown. An "isolation" is the repair controller's decision to take a chip out of service.
    kind: Literal["fault", "probe", "isolation"]
    scope: Scope
    impact: Impact
    remedy: Remedy
    device: int | None  # None only with the scope "node"
    code: str = ""
    reason: str = ""  # what the source says of it, for people
    level: Level | None = None  # MindCluster's grade, which only a chip's fault has
    # The whole report of a chip's fault. A reset or an isolation needs it, so a payload that
    # could only be read in part leads to neither.
    fault: Fault | None = None
    node_fault: NodeFault | None = None  # the whole report of a fault that is not a chip's code
    # Whether an outage explains it. Only a view of the whole fleet can tell, and that view has then
    # also lowered `impact` and `remedy`.
    in_outage: bool = False
    _since: float | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def shared_cause(self) -> str | None:
        """What may give other nodes this fault too: a file server, say, or a site's check."""
        if self.node_fault is None:
            return None
        return self.node_fault.shared or (self.code if self.code.startswith(_CHECKS) else None)

    @property
    def advice(self) -> str:
        """What the fault's rule tells a person to do. It is empty for a chip's own trouble."""
        return self.node_fault.advice if self.node_fault else ""

    @property
    def component(self) -> str:
        """The part of the node, such as disk/nvme0. It is empty for a chip's own trouble."""
        return self.node_fault.component if self.node_fault else ""

    @property
    def job(self) -> str | None:
        """The job to act on. It is None if the event names no job, or only an inferred one."""
        return None if is_inferred(self.event) else self.event.job

    @property
    def chip(self) -> str:
        """Where the problem is, in words."""
        if self.component not in ("", self.code):  # a check is its own component
            return self.component
        if self.device is not None:
            return f"chip {self.device}"
        return "an unknown chip" if self.level else "the node"

    @property
    def is_of_whole_node(self) -> bool:
        """Whether it reaches every job on the node. A fault on an unknown chip does not."""
        return self.node_fault is not None and self.device is None

    @property
    def is_incomplete(self) -> bool:
        """Whether this is a chip's fault whose report could be read only in part."""
        return self.level is not None and self.fault is None

    @property
    def summary(self) -> str:
        """The problem in a few words, such as "80E18005 (RestartNPU) on chip 3"."""
        if self.kind == "probe":
            return f"{'the driver' if self.device is None else self.chip} cannot be read"
        if self.kind == "isolation":
            return f"{self.chip} is isolated"
        return f"{self.code} ({self.level or self.impact}) on {self.chip}"

    @property
    def located_code(self) -> str:
        """The code and where it is, for a job: "80E18005 on chip 3 of n1"."""
        part = "" if self.chip == "the node" else f"{self.chip} of "
        return f"{self.code} on {part}{self.event.node}"

    @property
    def age_s(self) -> float:
        """How long the problem had lasted when its event was published."""
        first = self.first
        return 0.0 if first is None else max(0.0, self.event.time.timestamp() - first)

    @property
    def first(self) -> float | None:
        """When the fault began by its node's clock, if its report says."""
        report = self.fault or self.node_fault
        return report.first if report else None

    @property
    def since(self) -> float:
        """When the problem began, on the broker's clock.

        The node's clock gives only the age, so an error in that clock cancels out.
        """
        if (since := self._since) is None:  # a controller asks dozens of times for each decision
            since = self.event.stored.timestamp() - self.age_s
            object.__setattr__(self, "_since", since)
        return since

    @property
    def episode(self) -> tuple[object, ...]:
        """A key that stays the same when the agent restates a fault, as with a higher count."""
        where = self.component or self.device
        return self.event.node, self.kind, where, self.code, self.first, self.level or self.impact

    @property
    def job_can_cause(self) -> bool:
        """Whether a job's own bug can raise this. No job drops a card, a link or a switch."""
        on_chip = self.fault is not None and self.fault.track == "chip"
        return on_chip and self.code not in _NEVER_A_JOBS_FAULT
