"""What watching the driver yields. Chips are named by physical id, and codes are unsigned."""

from dataclasses import dataclass
from enum import IntEnum

from ftbus.events.catalog.npu import Chip


class Assertion(IntEnum):
    RECOVER = 0
    OCCUR = 1
    ONCE = 2


@dataclass(frozen=True, slots=True)
class ChipsFound:
    """Every chip that the driver lists now. Comes at the start, and whenever that changes."""

    chips: tuple[Chip, ...]
    # The card, and the index in it, of each other listed chip: its physical id cannot be read.
    unidentified: frozenset[tuple[int, int]] = frozenset()

    def may_hide(self, known: Chip) -> bool:
        """Whether a chip that is not among `chips` may be there all the same."""
        return (known.card, known.index_in_card) in self.unidentified


@dataclass(frozen=True, slots=True)
class Alarm:
    """A fault callback: fast, but it can be lost."""

    device: int
    code: int
    assertion: Assertion
    severity: int  # the driver's: 0 notice, 1 minor, 2 major, 3 critical
    description: str
    received: float  # Unix time at which the callback ran
    count: int = 1  # like callbacks in a row that this one stands for


@dataclass(frozen=True, slots=True)
class Reading:
    """A successful poll of one chip: the truth, as of every observation before it."""

    device: int
    health: int  # the worst active alarm, on the scale of Alarm.severity
    codes: dict[int, str]  # each active code, with the driver's description


@dataclass(frozen=True, slots=True)
class Dropped:
    """The chip answers as absent or not ready."""

    device: int
    reason: str


@dataclass(frozen=True, slots=True)
class ProbeFailed:
    """A call failed, hung or crashed, so health is unknown: nothing clears and nothing opens."""

    device: int | None  # None: the driver as a whole, or its stream of callbacks
    call: str
    reason: str


@dataclass(frozen=True, slots=True)
class DriverRestored:
    """Ends a ProbeFailed of the whole driver. A Reading or Dropped ends that of a chip."""


Observation = ChipsFound | Alarm | Reading | Dropped | ProbeFailed | DriverRestored
