"""What the real binding and the simulator both offer, and the values that leave the worker."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypedDict

BOOTED = 16  # not 3, which the header calls FINISH: the chip's services start after that

# The first reaches the BMC, retries and sleeps for about a minute in all.
RESET_CALLS = ("reset_out_of_band", "reset")
RESET_CALL_LIMIT_S = 120


class DriverError(Exception):
    """A call failed. `code` is its return code, if it returned one."""

    def __init__(self, call: str, reason: str, code: int | None = None) -> None:
        super().__init__(call, reason, code)
        self.call, self.reason, self.code = call, reason, code

    def __str__(self) -> str:
        return f"{self.call}: {self.reason}"


class Unusable(DriverError):
    """The library or the hardware is of the wrong kind. Waiting will not help."""


class Slot(NamedTuple):
    """How the driver addresses a chip. It holds for one process, and may differ in the next."""

    card: int
    index_in_card: int
    logic_id: int


class Facts(TypedDict, total=False):
    """What a chip says of itself. None: it has no such thing. Absent: that could not be read."""

    family: str
    model: str
    board_id: int | None
    product: str | None
    die_id: str | None
    ip: str | None
    super_pod: int | None
    sdid: int | None
    partner_card: int | None
    vnpus: dict[int, str]  # the template of each vNPU, by its id


class Status(NamedTuple):
    health: int
    codes: dict[int, str]
    die_id: str | None  # read last, so that a new card is never taken for a healed one


class Absent(NamedTuple):
    reason: str


# Takes the logic id, code, assertion, severity and description, on a thread of the driver's.
AlarmHandler = Callable[[int, int, int, int, str], None]


class Driver(Protocol):
    """One caller at a time. Any method may raise DriverError, block for ever, or crash."""

    def open(self) -> list[Slot]:
        """List the chips. Call it once: only a new process sees a new list."""

    def count(self) -> int | None:
        """How many chips the host has now, if that can be known."""

    def physical_id(self, slot: Slot) -> int: ...

    def describe(self, slot: Slot) -> Facts: ...

    def read(self, slot: Slot) -> Status | Absent: ...

    def subscribe(self, handler: AlarmHandler) -> bool:
        """Start the callbacks, once in a process. False if these chips have none."""

    def processes(self, slot: Slot) -> list[int]: ...

    def boot_status(self, slot: Slot) -> int: ...

    def network_trouble(self, slot: Slot, had_address: bool) -> str | None:
        """None if the chip's network works, or if it has no address and had none before."""

    def reset(self, slot: Slot) -> None:
        """Reset the chip's whole group, in band."""

    def reset_out_of_band(self, slot: Slot) -> None: ...
