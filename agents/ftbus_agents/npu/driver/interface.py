"""Defines `Driver`, which the DCMI binding and the simulator both implement, and its values."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypedDict

# The boot status of a chip that is up. The header calls 3 FINISH, but services start after that.
BOOTED = 16
NOT_LISTED = "the driver does not list the chip"  # one reason of a `DriverError`


class DriverError(Exception):
    """A driver call failed. `code` is its return code, if it returned one."""

    def __init__(self, call: str, reason: str, code: int | None = None) -> None:
        super().__init__(call, reason, code)
        self.call, self.reason, self.code = call, reason, code

    def __str__(self) -> str:
        return f"{self.call}: {self.reason}"


class FatalDriverError(DriverError):
    """The library or the hardware is of the wrong kind, so trying again will not help."""


class ChipAddress(NamedTuple):
    """Holds the ids by which DCMI calls name a chip.

    They are valid in one process, and may differ in the next. The rest of ftbus names a chip by its
    physical id, which it calls `device`.
    """

    card: int
    index_in_card: int
    logic_id: int


class ChipInfo(TypedDict, total=False):
    """Holds what a chip says about itself.

    A value of None means that the chip has no such thing. A missing key means that the value could
    not be read, so merging a new reading with `|` keeps what was known before.
    """

    family: str
    model: str
    board_id: int | None
    product: str | None
    die_id: str | None
    ip: str | None
    pci_address: str | None
    super_pod: int | None
    sdid: int | None
    partner_card: int | None
    has_hccs: bool  # an HCCS link joins it to another chip; read only where none is expected
    ub_linked: bool  # every UB port is up; only an Ascend 950 card tells
    cannot_reset: str | None  # why the driver would refuse this process any reset of it
    vnpus: dict[int, str]  # the template of each vNPU, by its id


class HealthStatus(NamedTuple):
    """Holds the result of polling a chip: its health, and its active codes with their texts."""

    health: int
    codes: dict[int, str]
    # This is read last, so that a card swapped during the poll is not taken for a recovered one.
    die_id: str | None
    bonded_ports_down: int | None = None  # as in observations.Reading


class HccsPort(NamedTuple):
    """Holds the state of one of the HCCS ports that join a chip to other chips."""

    port: int
    lanes: int | None  # how many carry data; None while the port changes its width
    crc_errors: int | None  # since the chip's boot; None if the driver does not count them


class ChipAbsent(NamedTuple):
    """The polled chip has dropped off the bus, or has not finished booting."""

    reason: str


@dataclass(slots=True)
class FaultEvent:
    """The driver called back to say that a fault has occurred on a chip, or has recovered."""

    logic_id: int
    code: int
    assertion: int  # as in observations.Assertion, but not yet checked
    severity: int
    description: str
    received: float = field(default_factory=time.time)
    count: int = 1  # how many repeats were merged into this event


class Driver(Protocol):
    """Offers the operations that ftbus needs from an NPU driver, to one caller at a time.

    Any method may raise DriverError, block for ever, or crash the process. A method's name is shown
    to users when it fails before its first DCMI call.
    """

    def open(self) -> list[ChipAddress]:
        """List the chips. Call this once, since only a new process can see a new list."""

    def count(self) -> int | None:
        """Return how many chips the host has now, or None if the driver will not say."""

    def physical_id(self, chip: ChipAddress) -> int: ...

    def describe(self, chip: ChipAddress) -> ChipInfo: ...

    def read(self, chip: ChipAddress) -> HealthStatus | ChipAbsent: ...

    def subscribe(self, handler: Callable[[FaultEvent], None]) -> bool:
        """Have a thread of the driver's call `handler` for each fault event.

        A process can subscribe only once. Returns False if these chips have no callbacks.
        """

    def processes(self, chips: list[ChipAddress]) -> list[list[int] | DriverError]:
        """Return for each chip the host's pids of the processes that use it, or the failure."""

    def boot_status(self, chip: ChipAddress) -> int: ...

    def network_trouble(self, chip: ChipAddress, was_connected: bool) -> str | None:
        """Say what is wrong with the chip's network, or return None if nothing is.

        Having no IP address, or a dead UB port, is only wrong for a chip that `was_connected`
        before its reset.
        """

    def hccs_ports(self, chip: ChipAddress) -> list[HccsPort]:
        """Return the chip's HCCS ports. There are none if the driver does not tell of them."""

    def reset(self, chip: ChipAddress) -> None:
        """Reset the chip's whole reset group in band, which means through the host's driver."""

    def reset_out_of_band(self, chip: ChipAddress) -> None:
        """Reset the chip's whole reset group through the server's BMC."""
