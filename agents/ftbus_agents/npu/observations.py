"""Defines the observations that the driver package produces and the health package consumes.

A `device` is always a chip's physical id, and codes are unsigned.
"""

from dataclasses import dataclass
from enum import IntEnum

from ftbus.events.catalog.npu import Chip

NO_LONGER_LISTED = "the driver no longer lists the chip"  # one reason of a `Dropped`


class Assertion(IntEnum):
    """Says whether a fault has recovered, has occurred, or is a one-off. The values are DCMI's."""

    RECOVER = 0
    OCCUR = 1
    ONCE = 2


@dataclass(frozen=True, slots=True)
class ChipsFound:
    """Lists every chip that the driver has now. It comes at the start, and after each change."""

    chips: tuple[Chip, ...]
    # The card, and the index in it, of each listed chip whose physical id cannot be read.
    unidentified: frozenset[tuple[int, int]] = frozenset()

    def may_hide(self, known: Chip) -> bool:
        """Say whether a chip that is not among `chips` may be one of the unidentified ones."""
        return (known.card, known.index_in_card) in self.unidentified


@dataclass(frozen=True, slots=True)
class ChipAlarm:
    """The driver called back about a fault. Callbacks are fast, but they can be lost."""

    device: int
    code: int
    assertion: Assertion
    severity: int  # the driver's: 0 notice, 1 minor, 2 major, 3 critical
    description: str
    received: float  # Unix time at which the callback ran
    count: int = 1  # how many repeats of the callback were merged into this alarm


@dataclass(frozen=True, slots=True)
class Reading:
    """A poll of one chip succeeded. Its result overrules every earlier observation of the chip."""

    device: int
    health: int  # the worst active alarm, on the scale of ChipAlarm.severity
    codes: dict[int, str]  # each active code, with the driver's description
    # How many of an Ascend 950's bonded UBoE ports are down, if a code led to their being counted.
    bonded_ports_down: int | None = None


@dataclass(frozen=True, slots=True)
class Dropped:
    """The driver says that the chip is absent or not ready. MindCluster calls this a card drop."""

    device: int
    reason: str


@dataclass(frozen=True, slots=True)
class ProbeFailed:
    """A call failed, hung or crashed. Health is then unknown, so no fault opens or clears."""

    device: int | None  # None: the driver as a whole, or its stream of callbacks
    call: str
    reason: str


@dataclass(frozen=True, slots=True)
class DriverRestored:
    """The driver as a whole works again, after a ProbeFailed that named no device.

    The failed probe of a single chip is ended by that chip's next Reading or Dropped.
    """


Observation = ChipsFound | ChipAlarm | Reading | Dropped | ProbeFailed | DriverRestored
