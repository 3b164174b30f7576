"""Says which driver a worker loads: the real one or the simulator."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RealChips:
    """Selects the Ascend driver. `library` is libdcmi.so or its folder; None searches for it."""

    library: Path | None = None
    may_claim: bool = False  # open the chips even as an unprivileged container; see environment.py


@dataclass(frozen=True)
class SimulatedChips:
    """Selects simulated chips, whose state is kept in `folder`.

    Any process can inject faults into them, with `simulator.SimulatedHardware(folder)`.
    """

    model: str  # one of families.FAMILIES
    folder: Path
    node: str  # die ids and IP addresses are derived from it
    boot_s: float | None = None  # None: as the folder has it, which at first is one second


DriverConfig = RealChips | SimulatedChips
