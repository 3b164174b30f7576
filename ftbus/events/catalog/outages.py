"""These events say that many nodes have one fault at once, whose cause lies outside them.

Times in payloads are Unix seconds on the bus.
"""

from ftbus.events.catalog.kind import BUS_SPACE, CONTROLLERS, Kind, Note, Payload
from ftbus.events.event import Severity


class Outage(Payload):
    """This names what has failed for many nodes, and says which of their faults it explains."""

    cause: str  # a fault's `shared`, such as a file server, or the code of a check
    since: float  # a fault with that cause that began earlier is its node's own
    detected: float
    nodes: tuple[str, ...] = ()  # the first few of those that had the fault by then
    subsided: float | None = None  # since when only a few nodes have had it


OUTAGE_DETECTED = Kind(
    BUS_SPACE, "OUTAGE_DETECTED", Severity.ERROR, Outage, CONTROLLERS,
    "A file server or a check fails on many nodes at once, so none is drained, rebooted or paged "
    "for it. Condition `outage/CAUSE`.",
    guarded_everywhere=False,
)  # fmt: skip
OUTAGE_ENDED = Kind(
    BUS_SPACE, "OUTAGE_ENDED", Severity.INFO, Note, CONTROLLERS,
    "Closes `OUTAGE_DETECTED`. A fault that is still open is now handled as a fault of its node.",
    guarded_everywhere=False,
)  # fmt: skip
