"""The families of condition names by which a controller tells its own conditions from others'.

Several parties open pages (OPERATOR_NEEDED) and holds (NODE_HELD), and each may close only its
own. The names are stored on the bus, so none of them may change.
"""

import hashlib
from dataclasses import dataclass

from ftbus import Event, catalog
from ftbus.cli.text import escape_controls

_LONGEST_NAME = 1000  # the bus allows 1,024 characters, and a plan puts "plan/" before a name


@dataclass(frozen=True, slots=True)
class ConditionFamily:
    """The conditions whose names begin with `prefix`."""

    prefix: str

    def name(self, *parts: object) -> str:
        """Join the parts into a name that the bus accepts, whatever outside text is in them."""
        suffix = escape_controls("/".join(map(str, parts)))
        if len(self.prefix + suffix) > _LONGEST_NAME:
            suffix = hashlib.sha256(suffix.encode()).hexdigest()
        return self.prefix + suffix

    def has(self, event: Event) -> bool:
        return (event.condition or "").startswith(self.prefix)

    def suffix(self, event: Event) -> str:
        """What follows the prefix in the name of one of this family's conditions."""
        return (event.condition or "").removeprefix(self.prefix)


class OperatorFamily(ConditionFamily):
    """Conditions that operators open side by side, each under `prefix` and its id.

    The first release had only one, named by the prefix without its slash. That one belongs too.
    """

    def has(self, event: Event) -> bool:
        return f"{event.condition}/".startswith(self.prefix)


OPERATOR_HOLDS = OperatorFamily(f"{catalog.scheduling.OPERATOR_HOLD}/")
OPERATOR_PAUSES = OperatorFamily(f"{catalog.bus.OPERATOR_PAUSE}/")
SILENCES = ConditionFamily("silence/")  # then an id
PARDONS = ConditionFamily("pardon/")  # then "chip", "fault" or "repair", and which one

REPAIR_PAGES = ConditionFamily("reset/")  # the repair controller's; then the topic and a chip
FAILED_REPAIR_PAGES = ConditionFamily("repair/")  # the same controller's; then a topic
REPEATS_PAGE = "repeats"  # the same controller's, for a node that it holds for its incidents
UNMOVED_PAGES = ConditionFamily("unmoved/")  # the scheduler's; then a job and its attempt
UNENDED_PAGES = ConditionFamily("unended/")  # the built-in scheduler's; the same
ORPHAN_PAGES = ConditionFamily("orphan/")  # the built-in scheduler's; the same
STRANDED_PAGES = ConditionFamily("stranded/")  # the built-in scheduler's; the same
UNKNOWN_NODE_PAGE = ConditionFamily("unknown-node")  # the scheduler's
UNWRITABLE_PAGE = ConditionFamily("unwritable")  # an agent's, which cannot record its ranks
UNKILLABLE_PAGES = ConditionFamily(catalog.bus.UNKILLABLE_PREFIX)  # an agent's; then a pid
NODE_FAULT_PAGES = ConditionFamily("node-fault/")  # the repair controller's; then a fault's name
OUTAGE_PAGES = ConditionFamily("outage-page/")  # the repair controller's; then an event's seq
SHARED_PAGES = ConditionFamily("many/")  # the repair controller's; then a trouble, and "page"
SHARED_NAME_PAGES = ConditionFamily("many-names/")  # the scheduler's; the same
SHARED_RANK_PAGES = ConditionFamily("many-ranks/")  # the built-in scheduler's; the same
SILENT_AGENT = "agent"  # the trouble of a node whose agent is silent
OUTAGES = ConditionFamily("outage/")  # either controller's; then a cause
FINDINGS = ConditionFamily("fault/")  # an agent's; then a finding's name, and any job and attempt

# The steps of a repair. One kind of event closes several of them, so readers go by these names.
RESET_PLANS = ConditionFamily("plan/")  # then the lowest chip of a group
RESET_REQUESTS = ConditionFamily("request/")  # the same
REPAIR_PLAN = ConditionFamily("repair/plan")  # for a reboot, a power cycle or a burn-in
REPAIR_REQUEST = ConditionFamily("repair/request")  # the same
DRAINED_GROUPS = ConditionFamily("drained/")  # then the chips of a group, or the name of a hold
ISOLATIONS = ConditionFamily("isolated/")  # then a chip
INCIDENT_RECORD = "history/node"  # a group's record has its lowest chip in place of "node"
BLAMES = ConditionFamily("blame/")  # then a code, a time and a job

# The scheduler's warnings. Only the first is about one node.
UNKNOWN_NODE_WARNING = ConditionFamily("warning/unknown-node")
NO_AGENT_WARNING = ConditionFamily("warning/no-agent")
UNREADABLE_WARNING = ConditionFamily("warning/unreadable")

REBOOT_HOLD = ConditionFamily("hold/reboot")  # the scheduler's, while its manager reboots a node

# The holds that the scheduler records, for the reasons that availability.py finds.
FAULT_HOLDS = ConditionFamily("hold/fault/")  # then a chip or "node", any component, and a code
PROBE_HOLDS = ConditionFamily("hold/probe/")  # then a chip, or "driver"
ISOLATION_HOLDS = ConditionFamily("hold/isolated/")  # then a chip
RESET_HOLDS = ConditionFamily("hold/reset/")  # then the chips of a group
REPAIR_HOLDS = ConditionFamily("hold/repair/")  # then a remedy, or what must still follow one
UNKILLABLE_HOLDS = ConditionFamily("hold/stuck/")  # then a pid
REPEATS_HOLD = ConditionFamily("hold/repeats")
UNREADY_HOLD = ConditionFamily("hold/unready")
UNWRITABLE_HOLD = ConditionFamily("hold/unwritable")
SCHEDULER_HOLDS = (
    FAULT_HOLDS, PROBE_HOLDS, ISOLATION_HOLDS, RESET_HOLDS, UNKILLABLE_HOLDS, UNREADY_HOLD,
    UNWRITABLE_HOLD, REPAIR_HOLDS, REPEATS_HOLD,
)  # fmt: skip

# The leases of the two leaders, by which the console tells whether they are running.
RESET_LEASE, SCHEDULER_LEASE = "reset-controller", "scheduler"
