"""Reads a fault trace in the InfiniteHBD format: when each node's faults began and ended."""

import math
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from pathlib import Path

from ftbus.errors import InvalidInput
from ftbus.limits import DATA_FILE_BYTES
from ftbus.textfile import read_json
from ftbus_agents.npu.jsonvalues import fields_of, show

DAY_S = 86400

# The trace is of another kind of hardware, so these stand in for the words in its descriptions.
_CODES = (
    (("ecc",), "80E18402"),  # HBM rows isolated: no reset mends it
    (("link", "cable"), "81078603"),  # network link down
)
_OTHER_CODE = "80E18005"  # HBM controller parity error: a reset mends it


@dataclass(frozen=True, slots=True)
class TraceFault:
    """One fault of the trace. The trace names no chip and no code, so both are invented."""

    node: str
    start_s: float
    end_s: float  # infinity if the trace ends first
    description: str

    @property
    def invented_code(self) -> str:
        text = self.description.lower()
        fitting = (code for words, code in _CODES if any(word in text for word in words))
        return next(fitting, _OTHER_CODE)

    def invented_device(self, chips: int) -> int:
        """Pick a chip, the same for each fault of one kind on a node, as a weak chip would be."""
        return zlib.crc32(f"{self.node}/{self.description}".encode(errors="replace")) % chips


def read_trace(path: Path) -> list[TraceFault]:
    return parse_trace(read_json(path, DATA_FILE_BYTES), str(path))


def parse_trace(document: object, source: str) -> list[TraceFault]:
    """Pair each fault's start with its end, and return the faults in the order of their starts."""
    if not isinstance(document, list) or not document:
        raise InvalidInput(f"{source}: a trace is a JSON array of fault_start and fault_end events")
    entries = [_entry(each, f"{source}, event {at}") for at, each in enumerate(document, 1)]
    faults: list[TraceFault] = []
    unended: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    # The sort is stable, so a fault that lasts no time still starts before it ends.
    for fault, starts, place in sorted(entries, key=lambda entry: entry[0].start_s):
        waiting = unended[fault.node, fault.description]
        if starts:
            waiting.append(len(faults))
            faults.append(fault)
        elif waiting:
            index = waiting.popleft()
            faults[index] = replace(faults[index], end_s=fault.start_s)
        else:
            raise InvalidInput(f"{place}: it ends a fault that has not started")
    return faults


def _entry(entry: object, place: str) -> tuple[TraceFault, bool, str]:
    """Return the fault that an entry names, whether the entry starts it, and the entry's place."""
    fields = fields_of(entry, place)
    node, kind = fields.get("node_id"), str(fields.get("event_type")).strip().lower()
    if not isinstance(node, str | int) or not str(node).strip():
        raise InvalidInput(f"{place}: node_id is missing")
    if kind not in ("fault_start", "fault_end"):
        raise InvalidInput(f"{place}: event_type must be fault_start or fault_end, not {kind!r}")
    try:
        days = float(str(fields.get("event_time")))
    except ValueError:
        days = math.nan
    if not math.isfinite(days):
        given = show(fields.get("event_time"))
        raise InvalidInput(f"{place}: event_time must be a number of days, not {given}")
    described = fields_of(fields.get("fault_type") or {}, f"{place}, fault_type")
    words = (str(described[key]).strip() for key in ("class", "desc") if described.get(key))
    fault = TraceFault(str(node).strip(), days * DAY_S, math.inf, ": ".join(words))
    return fault, kind == "fault_start", place
